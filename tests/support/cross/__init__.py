"""Runs the kernels of instruction sets that this CPU lacks: Arm under qemu, VNNI through SIMDe."""
