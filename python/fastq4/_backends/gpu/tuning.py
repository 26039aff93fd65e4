"""The shapes of the GPU kernels, and the thresholds between them, as data."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tuning:
    """The defaults follow the Metal kernels of ggml and MLX. None was measured on a GPU."""

    # A simdgroup (Metal) or workgroup (Vulkan) computes this many rows for one vector, or for a
    # small batch. Both are even, so that a row of `gate` and a row of `up` can go together.
    matvec_rows: int = 4
    batch_rows: int = 2
    matvec_simdgroups: int = 2  # in a workgroup of either kernel

    # In a batch of up to this many, each vector or query gets the same bits as it would alone.
    # Larger batches use the tiled kernels, which sum in another order.
    max_small_batch: int = 8
    min_tiled_expert_tokens: int = 32  # the same threshold, for products with experts
    tile_vectors: int = 32
    tile_outputs: int = 64

    attention_threads: int = 256  # in a workgroup while decoding, and the keys in one of its spans
    max_norm_threads: int = 1024  # for a row that is longer than any head
    # A long sum is split until about `target_threads` have work, into at most `max_parts` parts.
    target_threads: int = 32768
    max_parts: int = 64

    auto_multiply_adds: int = 2**29  # the least work for which "auto" takes the GPU


DEFAULTS = {
    "metal": Tuning(),
    "vulkan": replace(Tuning(), matvec_simdgroups=1, attention_threads=128, max_norm_threads=512),
}

_SHARED_CANDIDATES: dict[str, tuple[int, ...]] = {
    "batch_rows": (2, 4),
    "max_small_batch": (8, 16, 24),
    "min_tiled_expert_tokens": (16, 32),
    "tile_vectors": (16, 32, 64),
    "max_norm_threads": (256, 512, 1024),
    "target_threads": (8192, 32768, 131072),
    "max_parts": (16, 32, 64),
    "auto_multiply_adds": tuple(2**n for n in range(23, 34, 2)),
}

# The values that each field may take. The shaders work with every combination of them.
CANDIDATES = {
    "metal": _SHARED_CANDIDATES
    | {
        "matvec_rows": (2, 4, 8),
        "matvec_simdgroups": (1, 2, 4, 8),
        "tile_outputs": (32, 64, 128),
        "attention_threads": (128, 256),
    },
    "vulkan": _SHARED_CANDIDATES
    | {
        "matvec_rows": (2, 4),
        "matvec_simdgroups": (1, 2, 4),
        "tile_outputs": (32, 64),
        "attention_threads": (64, 128),
    },
}
