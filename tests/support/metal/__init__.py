"""Runs the Metal back end on Linux: its real host and shaders, on a double of Apple's libraries.

    rig.py       builds and loads it all, and controls the double
    shaders.py   compiles Metal source for this CPU
    api.py       compares the stand-ins with what Apple publishes
    include/     stand-ins for <metal_stdlib>, Foundation and Metal
    emulator/    runs a kernel's threads
    double/      the Objective-C classes, and a runtime for them

This proves logic, never speed, and it is neither Apple's compiler nor its driver.
"""
