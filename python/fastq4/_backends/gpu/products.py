"""Plans the steps that read weights. The argument layouts and tile sizes must match the shaders."""

from collections.abc import Callable
from typing import Any

from ..._core import primitives as steps
from .elementwise import as_floats, launch_geglu, launch_kernel
from .plan import UNUSED, Binding, Plan, ceil_div
from .shaders import Variant
from .weights import MATRIX_FIELDS, Chunk, expert_chunks, matrix_chunks

_PIECE_WEIGHTS = 16  # what one thread decodes at a time
_MATVEC_ROWS, _BATCH_ROWS, _BATCH_VECTORS = 4, 2, 8
_TILE_VECTORS, _TILE_OUTPUTS = 32, 64

# In a batch of up to this many, each vector or query gets the same bits as it would alone. Larger
# batches use the tiled kernels, which sum in another order.
SMALL_BATCH = 8

# A long sum is split until about this many threads have work, within these limits.
_TARGET_THREADS, _MIN_PART_ROWS, _MAX_PARTS = 32768, 64, 64


def reduction_parts(
    plan: Plan, batch: int, threads_for: Callable[[int], int], part_floats: int
) -> int:
    """The number of parts to split a long sum into. It is the same for every small batch.

    For a batch of n, each part occupies `threads_for(n)` threads and writes n * part_floats floats.
    """
    enough = _TARGET_THREADS // max(threads_for(1 if batch <= SMALL_BATCH else batch), 1)
    fitting = plan.max_binding_bytes // (4 * part_floats * max(batch, SMALL_BATCH))
    return max(1, min(enough, fitting, _MAX_PARTS))


def _arguments(
    w: Chunk,
    vectors: int,
    experts: tuple[bool, int, int] = (False, 1, 0),
    vecmat: tuple[bool, int] = (False, 0),
) -> tuple[Any, ...]:
    """The shaders' ProductArguments.

    `experts` is (has_ids, slots_per_vector, expert_step); `vecmat` is (skips_zeros, rows_per_part).
    """
    fields = w.fields if experts[0] else w.fields._replace(first_id=0)
    return (f"I{MATRIX_FIELDS}IIqII", vectors, *fields, *experts, *vecmat)


def _variant(plan: Plan, w: Chunk, x: Binding, *lengths: int) -> Variant:
    """The activations are loaded four at a time if they are aligned and all `lengths` allow it."""
    loads_vec4 = plan.alignment(x) == 16 and not any(n % 4 for n in lengths)
    return w.variant._replace(loads_vec4=loads_vec4)


def _columns(binding: Binding, w: Chunk, vectors: int) -> Binding:
    """The columns for this chunk's rows, out of a float array of shape (vectors, total_rows)."""
    span = 4 * ((vectors - 1) * w.fields.total_rows + w.fields.rows)
    return binding.slice(4 * w.first_row, span)._replace(moved_bytes=4 * vectors * w.fields.rows)


def _matvec_chunk(
    plan: Plan, w: Chunk, vectors: int, may_tile: bool, x: Binding, y: Binding
) -> None:
    rows, variant = w.fields.rows, _variant(plan, w, x, w.fields.cols)
    inputs, y, arguments = (*w.operands(rows), x), _columns(y, w, vectors), _arguments(w, vectors)
    if may_tile and (tiled := plan.shaders.tiled_pipeline("matvec_tiled", variant)):
        tiles = ceil_div(vectors, _TILE_VECTORS) * ceil_div(rows, _TILE_OUTPUTS)
        plan.launch(f"matvec/{w.format}/tiled", tiled, tiles, arguments, (*inputs, y))
        return
    kernel, kind, items = "matvec", "one-vector", ceil_div(rows, _MATVEC_ROWS)
    if vectors > 1:
        kernel, kind = "matvec_batch", "small-batch"
        items = ceil_div(rows, _BATCH_ROWS) * ceil_div(vectors, _BATCH_VECTORS)
    pipeline = plan.shaders.pipeline(kernel, variant)
    plan.launch(f"matvec/{w.format}/{kind}", pipeline, items, arguments, (*inputs, UNUSED, y))


def matvec(plan: Plan, step: steps.Matvec) -> None:
    x, size = as_floats(plan, step.x), step.vectors * step.w[0].rows
    may_tile = step.vectors > SMALL_BATCH  # also for a short remainder of a batch that is split
    outputs = (
        [plan.temporary(size) for _ in step.w] if step.gate else list(map(plan.bind_result, step.y))
    )
    for w, y in zip(step.w, outputs, strict=True):
        for chunk in matrix_chunks(plan, w) if w.rows and step.vectors else ():
            for first, count in plan.split_to_fit(step.vectors, 4 * max(w.rows, w.cols)):
                batch_x = x.slice(4 * first * w.cols, 4 * count * w.cols)
                _matvec_chunk(plan, chunk, count, may_tile, batch_x, y.slice(4 * first * w.rows, 0))
    if step.gate:
        gate, up = (output.as_input() for output in outputs)
        launch_geglu(plan, size, step.gate, gate, up, plan.bind_result(step.y[0]))


def expert_matvec(plan: Plan, step: steps.ExpertMatvec) -> None:
    ids = plan.bind_indices("experts", step.ids, step.experts)
    if not (step.experts and step.slots and step.w.rows):
        return
    x, y = as_floats(plan, step.x), plan.bind_result(step.y)
    for w in expert_chunks(plan, step.w, step.experts, step.expert_step):
        plan.launch(
            f"expert_matvec/{w.format}",
            plan.shaders.pipeline("matvec", _variant(plan, w, x, step.w.cols)),
            step.slots * ceil_div(w.fields.rows, _MATVEC_ROWS),
            _arguments(w, step.slots, (True, step.slots_per_vector, step.expert_step)),
            (*w.operands(step.slots * w.fields.rows), x, ids, _columns(y, w, step.slots)),
        )


def _vecmat_batch(
    plan: Plan, step: steps.Vecmat, chunks: list[Chunk], vectors: int, a: Binding, y: Binding
) -> None:
    """Each chunk of rows writes one or more partial sums, and `sum_parts` adds them all up."""
    shape = chunks[0].fields
    size, pieces = vectors * shape.cols, ceil_div(shape.cols, _PIECE_WEIGHTS)
    can_tile = step.vectors > SMALL_BATCH and plan.shaders.tiled_pipeline(
        "vecmat_tiled", _variant(plan, chunks[0], a, shape.rows, shape.total_rows)
    )
    parts = reduction_parts(plan, step.vectors, lambda n: n * pieces, shape.cols * len(chunks))
    parts = 1 if can_tile else min(parts, max(shape.rows // _MIN_PART_ROWS, 1))
    all_parts = parts * len(chunks)
    sums = y if all_parts == 1 else plan.temporary(all_parts * size)
    for index, w in enumerate(chunks):
        rows, chunk_a = w.fields.rows, _columns(a, w, vectors)
        if can_tile:
            variant = _variant(plan, w, chunk_a, rows, shape.total_rows)
            kind, pipeline = "tiled", plan.shaders.pipeline("vecmat_tiled", variant)
            items = ceil_div(vectors, _TILE_VECTORS) * ceil_div(shape.cols, _TILE_OUTPUTS)
        else:
            kind, pipeline = "split", plan.shaders.pipeline("vecmat", w.variant)
            items = parts * vectors * pieces
        arguments = _arguments(w, vectors, vecmat=(step.skip_zeros, ceil_div(rows, parts)))
        chunk_sums = sums.slice(4 * index * parts * size, 4 * parts * size)
        operands = *w.operands(rows), chunk_a, chunk_sums
        plan.launch(f"vecmat/{w.format}/{kind}", pipeline, items, arguments, operands)
    if all_parts > 1:
        launch_kernel(plan, "sum_parts", size, ("I", all_parts), sums.as_input(), y)


def vecmat(plan: Plan, step: steps.Vecmat) -> None:
    rows, cols = step.w.rows, step.w.cols
    if not (step.vectors and cols):
        return
    chunks, a, y = matrix_chunks(plan, step.w), plan.bind(step.a), plan.bind_result(step.y)
    for first, count in plan.split_to_fit(step.vectors, 4 * max(rows, cols * len(chunks))):
        batch_a, batch_y = a.slice(4 * first * rows, 0), y.slice(4 * first * cols, 4 * count * cols)
        _vecmat_batch(plan, step, chunks, count, batch_a, batch_y)


def dequantize(plan: Plan, step: steps.Dequantize) -> None:
    ids, y = plan.bind_indices("rows", step.rows, step.w.rows), plan.bind_result(step.y)
    has_ids, row_bytes = step.rows is not None, 4 * step.w.cols
    name = "dequantize" if step.scale == 1 else "scaled_dequantize"
    for w in matrix_chunks(plan, step.w):
        rows = step.row_count if has_ids else w.fields.rows
        for first, count in plan.split_to_fit(rows, row_bytes):
            fields, row = (w.fields, first) if has_ids else (w.from_row(first), w.first_row + first)
            batch_ids = ids.slice(8 * first, 8 * count * has_ids)
            plan.launch(
                f"{name}/{w.format}",
                plan.shaders.pipeline("dequantize", w.variant),
                count * ceil_div(step.w.cols, _PIECE_WEIGHTS),
                (f"I{MATRIX_FIELDS}ff", has_ids, *fields, step.scale, 0),
                (*w.operands(count), batch_ids, y.slice(row * row_bytes, count * row_bytes)),
            )
