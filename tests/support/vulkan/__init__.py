"""Runs the Vulkan back end under Khronos's validation layer, and on simulated devices.

rig.py sets up the layer and the drivers. stand_in.c is a driver that does its work on lavapipe, but
reports other properties, counts calls and injects faults.
"""
