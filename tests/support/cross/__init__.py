"""Runs the kernels of instruction sets that this CPU lacks."""
