"""Runs steps on the CPU or a GPU, and times them."""
