"""The launches of the steps that read weights. The structs and tile sizes are the shaders' own."""

from typing import Any

from ..._core import primitives as steps
from .elementwise import as_floats, geglu, simple
from .plan import UNUSED, Plan, Ref, ceil_div
from .shaders import Variant
from .weights import MATRIX_FIELDS, Chunk, expert_chunks, row_chunks

_PIECE = 16
_MATVEC_ROWS, _BATCH_ROWS, _BATCH_VECTORS = 4, 2, 8
_TILE_VECTORS, _TILE_OUTPUTS = 32, 64

# A reduction is split until about this many threads have work, into parts no shorter than this.
_BUSY_THREADS, _LEAST_PART, _MOST_PARTS = 32768, 64, 64


def reduction_parts(length: int, threads: int) -> int:
    return max(1, min(length // _LEAST_PART, _BUSY_THREADS // max(threads, 1), _MOST_PARTS))


def _arguments(
    w: Chunk,
    vectors: int,
    experts: tuple[bool, int, int] = (False, 1, 0),
    vecmat: tuple[bool, int] = (False, 0),
) -> tuple[Any, ...]:
    fields = w.fields if experts[0] else w.fields._replace(first_id=0)
    return (f"I{MATRIX_FIELDS}IIqII", vectors, *fields, *experts, *vecmat)


def _variant(plan: Plan, w: Chunk, x: Ref, *lengths: int) -> Variant:
    return w.variant._replace(is_wide=plan.alignment(x) == 16 and not any(n % 4 for n in lengths))


def _columns(ref: Ref, w: Chunk, vectors: int) -> Ref:
    """Of floats with a column for each row of the matrix, those for this chunk."""
    span = 4 * ((vectors - 1) * w.fields.all_rows + w.fields.rows)
    return ref.cut(4 * w.first_row, span)._replace(nbytes=4 * vectors * w.fields.rows)


def _product(plan: Plan, w: Chunk, vectors: int, x: Ref, y: Ref) -> None:
    rows, variant = w.fields.rows, _variant(plan, w, x, w.fields.cols)
    inputs, y, arguments = (*w.reading(rows), x), _columns(y, w, vectors), _arguments(w, vectors)
    if vectors > _BATCH_VECTORS and (tiled := plan.shaders.if_possible("matvec_tiled", variant)):
        tiles = ceil_div(vectors, _TILE_VECTORS) * ceil_div(rows, _TILE_OUTPUTS)
        plan.launch(f"matvec/{w.format}/tiled", tiled, tiles, arguments, (*inputs, y))
        return
    kernel, kind, teams = "matvec", "one-vector", ceil_div(rows, _MATVEC_ROWS)
    if vectors > 1:
        kernel, kind = "matvec_batch", "small-batch"
        teams = ceil_div(rows, _BATCH_ROWS) * ceil_div(vectors, _BATCH_VECTORS)
    pipeline = plan.shaders.pipeline(kernel, variant)
    plan.launch(f"matvec/{w.format}/{kind}", pipeline, teams, arguments, (*inputs, UNUSED, y))


def matvec(plan: Plan, step: steps.Matvec) -> None:
    x, size = as_floats(plan, step.x), step.vectors * step.w[0].rows
    outputs = (
        [plan.temporary(size) for _ in step.w] if step.gate else list(map(plan.result, step.y))
    )
    for w, y in zip(step.w, outputs, strict=True):
        for chunk in row_chunks(plan, w) if w.rows and step.vectors else ():
            for first, count in plan.fitting(step.vectors, 4 * max(w.rows, w.cols)):
                some_x = x.cut(4 * first * w.cols, 4 * count * w.cols)
                _product(plan, chunk, count, some_x, y.cut(4 * first * w.rows, 0))
    if step.gate:
        gate, up = (output.as_input() for output in outputs)
        geglu(plan, size, step.gate, gate, up, plan.result(step.y[0]))


def expert_matvec(plan: Plan, step: steps.ExpertMatvec) -> None:
    ids = plan.indices("experts", step.ids, step.experts)
    if not (step.experts and step.slots and step.w.rows):
        return
    x, y = as_floats(plan, step.x), plan.result(step.y)
    for w in expert_chunks(plan, step.w, step.experts, step.expert_step):
        plan.launch(
            f"expert_matvec/{w.format}",
            plan.shaders.pipeline("matvec", _variant(plan, w, x, step.w.cols)),
            step.slots * ceil_div(w.fields.rows, _MATVEC_ROWS),
            _arguments(w, step.slots, (True, step.slots_per_vector, step.expert_step)),
            (*w.reading(step.slots * w.fields.rows), x, ids, _columns(y, w, step.slots)),
        )


def _vecmat_run(plan: Plan, chunks: list[Chunk], vectors: int, skips: bool, a: Ref, y: Ref) -> None:
    """Each chunk gives some parts of the sum."""
    shape = chunks[0].fields
    size, threads = vectors * shape.cols, vectors * ceil_div(shape.cols, _PIECE)
    can_tile = vectors > _BATCH_VECTORS and plan.shaders.if_possible(
        "vecmat_tiled", _variant(plan, chunks[0], a, shape.rows, shape.all_rows)
    )
    room = max(1, plan.operand_bytes // (4 * size * len(chunks)))
    parts = 1 if can_tile else min(reduction_parts(shape.rows, threads), room)
    all_parts = parts * len(chunks)
    sums = y if all_parts == 1 else plan.temporary(all_parts * size)
    for index, w in enumerate(chunks):
        rows, own_a = w.fields.rows, _columns(a, w, vectors)
        if can_tile:
            variant = _variant(plan, w, own_a, rows, shape.all_rows)
            kind, pipeline = "tiled", plan.shaders.pipeline("vecmat_tiled", variant)
            items = ceil_div(vectors, _TILE_VECTORS) * ceil_div(shape.cols, _TILE_OUTPUTS)
        else:
            kind, pipeline = "split", plan.shaders.pipeline("vecmat", w.variant)
            items = parts * threads
        arguments = _arguments(w, vectors, vecmat=(skips, ceil_div(rows, parts)))
        operands = *w.reading(rows), own_a, sums.cut(4 * index * parts * size, 4 * parts * size)
        plan.launch(f"vecmat/{w.format}/{kind}", pipeline, items, arguments, operands)
    if all_parts > 1:
        simple(plan, "sum_parts", size, ("I", all_parts), sums.as_input(), y)


def vecmat(plan: Plan, step: steps.Vecmat) -> None:
    rows, cols = step.w.rows, step.w.cols
    if not (step.vectors and cols):
        return
    chunks, a, y = row_chunks(plan, step.w), plan.refer(step.a), plan.result(step.y)
    for first, count in plan.fitting(step.vectors, 4 * max(rows, cols * len(chunks))):
        some_a, some_y = a.cut(4 * first * rows, 0), y.cut(4 * first * cols, 4 * count * cols)
        _vecmat_run(plan, chunks, count, step.skip_zeros, some_a, some_y)


def dequantize(plan: Plan, step: steps.Dequantize) -> None:
    ids, y = plan.indices("rows", step.rows, step.w.rows), plan.result(step.y)
    has_ids, row_bytes = step.rows is not None, 4 * step.w.cols
    name = "dequantize" if step.scale == 1 else "scaled_dequantize"
    for w in row_chunks(plan, step.w):
        for first, count in plan.fitting(step.row_count if has_ids else w.fields.rows, row_bytes):
            fields, row = (w.fields, first) if has_ids else (w.from_row(first), w.first_row + first)
            some_ids = ids.cut(8 * first, 8 * count * has_ids)
            plan.launch(
                f"{name}/{w.format}",
                plan.shaders.pipeline("dequantize", w.variant),
                count * ceil_div(step.w.cols, _PIECE),
                (f"I{MATRIX_FIELDS}ff", has_ids, *fields, step.scale, 0),
                (*w.reading(count), some_ids, y.cut(row * row_bytes, count * row_bytes)),
            )
