"""The bottom layer: arrays, argument checks, the format table, primitive steps and settings."""
