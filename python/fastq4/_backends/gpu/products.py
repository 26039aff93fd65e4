"""Plans the steps that read weights. The argument layouts and tile sizes must match the shaders."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..._core import primitives as steps
from ..fused import GatedExperts, ProductAndAdd
from .elementwise import as_floats, launch_geglu, launch_kernel
from .plan import UNUSED, Binding, Plan, ceil_div, in_sets, split_range
from .shaders import Pipeline, Variant
from .weights import MATRIX_FIELDS, Chunk, expert_chunks, matrix_chunks

_PIECE_WEIGHTS = 16  # what one thread decodes at a time
_BATCH_VECTORS = 8  # in one work item of the small-batch kernel
_FASTEST = 2  # the fq_rounding of precision="fastest"
_MIN_PART_ROWS = 64  # of a split vecmat


def reduction_parts(
    plan: Plan, batch: int, threads_for: Callable[[int], int], part_floats: int
) -> int:
    """The number of parts to split a long sum into. It is the same for every small batch.

    For a batch of n, each part occupies `threads_for(n)` threads and writes n * part_floats floats.
    """
    tuning = plan.shaders.tuning
    is_small = batch <= tuning.max_small_batch
    enough = tuning.target_threads // max(threads_for(1 if is_small else batch), 1)
    fitting = plan.max_binding_bytes // (4 * part_floats * max(batch, tuning.max_small_batch))
    return max(1, min(enough, fitting, tuning.max_parts))


class _Options(NamedTuple):
    """The fields that follow the matrix in the shaders' ProductArguments, which explains them."""

    has_ids: bool = False
    slots_per_vector: int = 1
    expert_step: int = 0
    skips_zeros: bool = False
    rows_per_part: int = 0
    second_rows: int = 0
    third_rows: int = 0
    activation: int = 0
    addend_rows: int = 0


def _arguments(w: Chunk, vectors: int, options: _Options) -> tuple[Any, ...]:
    fields = w.fields if options.has_ids else w.fields._replace(first_id=0)
    return (f"I{MATRIX_FIELDS}IIq6I", vectors, *fields, *options)


class _Kernel(NamedTuple):
    """A kernel for x @ w.T, with the vectors and outputs in one of its work items."""

    kind: str
    pipeline: Pipeline
    vectors: int
    outputs: int


def _choose_kernel(
    plan: Plan, variant: Variant, is_batch: bool, may_tile: bool, rounding: int
) -> _Kernel:
    shaders, tuning = plan.shaders, plan.shaders.tuning
    of_tiles = variant._replace(has_half_tiles=rounding == _FASTEST)
    if may_tile and (tiled := shaders.tiled_pipeline("matvec_tiled", of_tiles)):
        return _Kernel("tiled", tiled, tuning.tile_vectors, tuning.tile_outputs)
    if is_batch:
        pipeline = shaders.pipeline("matvec_batch", variant)
        return _Kernel("small-batch", pipeline, _BATCH_VECTORS, tuning.batch_rows)
    return _Kernel("one-vector", shaders.pipeline("matvec", variant), 1, tuning.matvec_rows)


def _variant(plan: Plan, w: Chunk, x: Binding, *lengths: int) -> Variant:
    """The activations are loaded four at a time if they are aligned and all `lengths` allow it."""
    loads_vec4 = plan.alignment(x) == 16 and not any(n % 4 for n in lengths)
    return w.variant._replace(loads_vec4=loads_vec4)


def _columns(binding: Binding, w: Chunk, vectors: int) -> Binding:
    """The columns for this chunk's rows, out of a float array of shape (vectors, total_rows)."""
    span = 4 * ((vectors - 1) * w.fields.total_rows + w.fields.rows)
    return binding.slice(4 * w.first_row, span)._replace(moved_bytes=4 * vectors * w.fields.rows)


def _least_aligned(chunks: Iterable[Chunk]) -> Chunk:
    return min(chunks, key=lambda chunk: chunk.variant.alignment)


def _launch_matvec(
    plan: Plan,
    products: Sequence[tuple[Chunk, Binding]],
    x: Binding,
    vectors: int,
    *,
    may_tile: bool = False,
    rounding: int = 0,
    activation: int = 0,
    addend: Binding = UNUSED,
) -> None:
    """Multiplies x by up to three chunks of one layout, each with its y. Tiles take only one."""
    w = _least_aligned(chunk for chunk, _ in products)
    kernel = _choose_kernel(
        plan, _variant(plan, w, x, w.fields.cols), vectors > 1, may_tile, rounding
    )
    w, outputs = products[0][0], kernel.outputs // 2 if activation else kernel.outputs
    rows = [chunk.fields.rows for chunk, _ in products[: 1 if activation else None]]
    items = ceil_div(vectors, kernel.vectors) * sum(ceil_div(n, outputs) for n in rows)
    second_rows, third_rows, *_ = *rows[1:], 0, 0
    options = _Options(
        second_rows=second_rows,
        third_rows=third_rows,
        activation=activation,
        addend_rows=addend.moved_bytes // (4 * w.fields.total_rows),
    )
    sets = [
        [
            *chunk.operands(chunk.fields.rows),
            UNUSED,
            UNUSED,
            _columns(y, chunk, vectors) if y.size else y,
        ]
        for chunk, y in products
    ]
    sets[0][3] = x
    sets[0] += UNUSED, addend
    operation = "gated_matvec" if activation else "matvec_add" if addend.size else "matvec"
    name = f"{operation}/{w.format}/{kernel.kind}"
    work = vectors * w.fields.cols * sum(chunk.fields.rows for chunk, _ in products)
    plan.launch(name, kernel.pipeline, items, _arguments(w, vectors, options), in_sets(*sets), work)


def _layout(w: Chunk) -> object:
    """What the matrices of one launch must have in common."""
    return w.variant._replace(alignment=0), w.fields._replace(rows=0, total_rows=0, id_count=0)


def _whole_matrices(plan: Plan, step: steps.Matvec) -> list[Chunk]:
    """The step's matrices, if its batch is small and nothing has to be split. Otherwise none."""
    is_small = 0 < step.vectors <= plan.shaders.tuning.max_small_batch
    widest = max(max(w.rows, w.cols) for w in step.w)
    if not is_small or len(plan.split_to_fit(step.vectors, 4 * widest)) > 1:
        return []
    chunks = [chunk for w in step.w if w.rows for chunk in matrix_chunks(plan, w)]
    return chunks if [c.fields.rows for c in chunks] == [w.rows for w in step.w] else []


def matvec(plan: Plan, step: steps.Matvec) -> None:
    """For a small batch, matrices of one layout share a launch, with their activation."""
    x, matrices = as_floats(plan, step.x), _whole_matrices(plan, step)
    if step.gate and matrices and _layout(matrices[0]) == _layout(matrices[1]):
        products = [(matrices[0], plan.bind_result(step.y[0])), (matrices[1], UNUSED)]
        _launch_matvec(plan, products, x, step.vectors, activation=step.gate)
        return
    size = step.vectors * step.w[0].rows
    outputs = (
        [plan.temporary(size) for _ in step.w] if step.gate else list(map(plan.bind_result, step.y))
    )
    if matrices:
        by_layout = collections.defaultdict(list)
        for w, y in zip(matrices, outputs, strict=True):
            by_layout[_layout(w)].append((w, y))
        for alike in by_layout.values():
            for first, count in split_range(len(alike), 3):
                _launch_matvec(plan, alike[first : first + count], x, step.vectors)
    else:
        for matrix, y in zip(step.w, outputs, strict=True):
            _matvec_in_parts(plan, matrix, x, y, step.vectors, step.rounding)
    if step.gate:
        gate, up = (output.as_input() for output in outputs)
        launch_geglu(plan, size, step.gate, gate, up, plan.bind_result(step.y[0]))


def product_and_add(plan: Plan, step: ProductAndAdd) -> bool:
    if not (matrices := _whole_matrices(plan, step.product)):
        return False
    x, addend = as_floats(plan, step.product.x), plan.bind(step.addend)
    products = [(matrices[0], plan.bind_result(step.y))]
    _launch_matvec(plan, products, x, step.product.vectors, addend=addend)
    return True


def _matvec_in_parts(
    plan: Plan, w: steps.Matrix, x: Binding, y: Binding, vectors: int, rounding: int
) -> None:
    may_tile = vectors > plan.shaders.tuning.max_small_batch  # also for a short last part
    for chunk in matrix_chunks(plan, w) if w.rows and vectors else ():
        for first, count in plan.split_to_fit(vectors, 4 * max(w.rows, w.cols)):
            batch_x = x.slice(4 * first * w.cols, 4 * count * w.cols)
            batch_y = y.slice(4 * first * w.rows, 4 * count * w.rows)
            products = [(chunk, batch_y)]
            _launch_matvec(plan, products, batch_x, count, may_tile=may_tile, rounding=rounding)


def _sort_slots(
    plan: Plan, step: steps.ExpertMatvec, ids: Binding, run: int
) -> tuple[Binding, int]:
    """Sorts the slots into runs of `run` that have one expert. Returns them, and their number."""
    runs = min(step.experts + step.slots // run, step.slots)
    order, arguments = plan.temporary(runs * run), ("3I", step.slots, run, runs == step.slots)
    launch_kernel(plan, "sort_slots", step.experts, arguments, ids, order)
    return order.as_input(), runs


def _tokens(step: steps.ExpertMatvec) -> int:
    return int(step.slots // step.ids.shape[-1])


def _launch_experts(
    plan: Plan,
    step: steps.ExpertMatvec,
    ids: Binding,
    launches: Iterable[Sequence[Chunk]],
    y: Binding,
    activation: int = 0,
) -> None:
    """A batch is sorted by expert, so that tokens which chose the same one share its loads.

    Each launch has one chunk, or with an activation, one of `gate` and one of `up`.
    """
    x, is_batch = as_floats(plan, step.x), _tokens(step) > 1
    may_tile = _tokens(step) >= plan.shaders.tuning.min_tiled_expert_tokens
    options = _Options(True, step.slots_per_vector, step.expert_step, activation=activation)
    orders: dict[int, tuple[Binding, int]] = {1: (UNUSED, step.slots)}  # by the length of a run
    for chunks in launches:
        variant = _variant(plan, _least_aligned(chunks), x, step.w.cols)
        kernel, w = _choose_kernel(plan, variant, is_batch, may_tile, step.rounding), chunks[0]
        if kernel.vectors not in orders:
            orders[kernel.vectors] = _sort_slots(plan, step, ids, kernel.vectors)
        (order, runs), rows = orders[kernel.vectors], w.fields.rows
        weights, *up = (chunk.operands(runs * rows) for chunk in chunks)
        name = f"{'gated_' * bool(activation)}expert_matvec/{w.format}"
        plan.launch(
            name + f"/{kernel.kind}" * is_batch,
            kernel.pipeline,
            runs * ceil_div(rows, kernel.outputs // len(chunks)),
            _arguments(w, step.slots, options),
            in_sets((*weights, x, ids, _columns(y, w, step.slots), order), *up),
            work=len(chunks) * step.slots * rows * step.w.cols,
        )


def expert_matvec(plan: Plan, step: steps.ExpertMatvec) -> None:
    ids = plan.bind_indices("experts", step.ids, step.experts)
    if step.experts and step.slots and step.w.rows:
        chunks = expert_chunks(plan, step.w, step.experts, step.expert_step)
        _launch_experts(plan, step, ids, zip(chunks), plan.bind_result(step.y))


def gated_experts(plan: Plan, fused: GatedExperts) -> bool:
    step, tuning = fused.gate, plan.shaders.tuning
    fits = plan.fits(step.slots * max(step.w.rows, step.w.cols))
    if not (step.experts and fits) or _tokens(step) >= tuning.min_tiled_expert_tokens:
        return False
    gate, up = (expert_chunks(plan, s.w, s.experts, s.expert_step) for s in (step, fused.up))
    if [(_layout(w), w.fields) for w in gate] != [(_layout(w), w.fields) for w in up]:
        return False
    ids, y = plan.bind_indices("experts", step.ids, step.experts), plan.bind_result(fused.geglu.y)
    _launch_experts(plan, step, ids, zip(gate, up, strict=True), y, fused.geglu.activation)
    return True


def _vecmat_batch(
    plan: Plan, step: steps.Vecmat, chunks: list[Chunk], vectors: int, a: Binding, y: Binding
) -> None:
    """Each chunk of rows writes one or more partial sums, and `sum_parts` adds them all up."""
    shape, tuning = chunks[0].fields, plan.shaders.tuning
    size, pieces = vectors * shape.cols, ceil_div(shape.cols, _PIECE_WEIGHTS)
    can_tile = step.vectors > tuning.max_small_batch and plan.shaders.tiled_pipeline(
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
            items = ceil_div(vectors, tuning.tile_vectors) * ceil_div(
                shape.cols, tuning.tile_outputs
            )
        else:
            kind, pipeline = "split", plan.shaders.pipeline("vecmat", w.variant)
            items = parts * vectors * pieces
        options = _Options(skips_zeros=step.skip_zeros, rows_per_part=ceil_div(rows, parts))
        chunk_sums = sums.slice(4 * index * parts * size, 4 * parts * size)
        operands = *w.operands(rows), chunk_a, UNUSED, chunk_sums, UNUSED
        arguments, work = _arguments(w, vectors, options), size * rows
        plan.launch(f"vecmat/{w.format}/{kind}", pipeline, items, arguments, operands, work)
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
                count * 4 * ceil_div(step.w.cols, _PIECE_WEIGHTS),  # a thread for each quarter
                (f"I{MATRIX_FIELDS}ff", has_ids, *fields, step.scale, 0),
                (*w.operands(count), batch_ids, y.slice(row * row_bytes, count * row_bytes)),
            )
