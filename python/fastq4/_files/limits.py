"""Limits on the sizes in a file's header, so that a damaged file costs little time and memory.

Each limit is several times what the largest published models need.
"""

DIMENSIONS = 8
ELEMENTS = 1 << 40  # in one tensor

GGUF_HEADER_BYTES = 256 << 20
GGUF_TENSORS = 1 << 17
GGUF_VALUES = 1 << 16  # keys, and arrays inside arrays
GGUF_STRINGS = 1 << 22  # in all arrays together
GGUF_NESTING = 8
GGUF_NAME_BYTES = (1 << 16) - 1  # of a key or a tensor

JSON_BYTES = 64 << 20
JSON_PUNCTUATION = 1 << 22  # quotes, brackets and commas
JSON_NESTING = 64
