"""Runs the Metal back end on Linux: the real host code and shaders, on a test double of Metal.

    rig.py       builds and loads everything, and configures the double
    compiler.py  the compiler and its sanitizer flags
    shaders.py   compiles Metal source for this CPU
    api.py       compares the stand-in headers with those that Apple publishes
    include/     stand-in headers for <metal_stdlib>, Foundation and Metal
    emulator/    runs a kernel's threads on the CPU
    double/      Metal's Objective-C classes, and a minimal runtime for them

This checks logic only. It says nothing about speed, or about Apple's compiler and driver.
"""
