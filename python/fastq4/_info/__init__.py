"""What this installation can do: `info()`, the GPU self-check, and the C library's paths."""
