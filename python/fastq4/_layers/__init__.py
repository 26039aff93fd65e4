"""Composite operations: short functions over the public operations, each run as one program."""
