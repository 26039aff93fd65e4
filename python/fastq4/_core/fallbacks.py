"""Which format a matrix of a model gets when the one asked for does not suit it."""

FLOAT_FORMATS = ("f32", "f16", "bf16")

# The closest format with blocks of 32, for a width that is not a multiple of the block size.
FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
    "i2_s": "q8_0",
    "nvfp4": "iq4_nl",
    "tq1_0": "q4_0",
    "tq2_0": "q4_0",
}


def head_format(format: str | None) -> str | None:
    """The output head's format: at least 8 bits, since its errors go straight into the logits."""
    return format if format in (None, "affine8", "mxfp8", *FLOAT_FORMATS) else "q8_0"
