"""Plans attention. The argument layouts and the tile size must match the shaders."""

from ..._core.primitives import F16, F32, Q8_HEAD, Attention
from .plan import Plan, ceil_div
from .products import reduction_parts
from .shaders import MAX_TILED_DIM, Variant

_TILE_ROWS = 32
_VEC4_BYTES = {F32: 16, F16: 8, Q8_HEAD: 4}  # of four keys or values


def attention(plan: Plan, step: Attention) -> None:
    """A prompt runs in tiles. A few queries split many keys into parts, which are then merged."""
    if not step.queries:
        return
    k, v = (plan.bind(array, in_place=True) for array in (step.k, step.v))
    inputs, y = (plan.bind(step.q), k, v, plan.bind(step.position)), plan.bind_result(step.y)
    sinks, has_sinks = plan.bind(step.sinks), step.sinks is not None
    window = min(step.window, step.k.shape[0])  # in a program, k is the whole cache
    kv_type, heads_per_kv = step.kv_type, step.heads // step.kv_heads
    sizes = step.queries, step.heads, step.kv_heads, step.dim, window, step.keys
    fields = *sizes, step.position is not None, kv_type, k.start, v.start
    is_aligned = min(plan.alignment(k), plan.alignment(v)) >= _VEC4_BYTES[kv_type]
    dim, shaders = ceil_div(step.dim, 32) * 32, plan.shaders
    variant = Variant(loads_vec4=is_aligned and step.dim % 4 == 0, dim=dim, kv_type=kv_type)

    rows, work = step.queries * heads_per_kv, 2 * step.y.size * window
    may_tile = (
        step.queries > shaders.tuning.max_small_batch
        and rows >= _TILE_ROWS
        and dim <= MAX_TILED_DIM
    )
    if may_tile and (tiled := shaders.tiled_pipeline("attention_tiled", variant)):
        tiles = step.kv_heads * ceil_div(rows, _TILE_ROWS)
        arguments = "11IfI", *fields, 1, step.scale, has_sinks
        plan.launch("attention/tiled", tiled, tiles, arguments, (*inputs, y, sinks), work)
        return
    pipeline = shaders.pipeline("attention", variant)

    def items_for(queries: int) -> int:
        rows_per_item = shaders.attention_rows(pipeline, dim)
        return step.kv_heads * ceil_div(queries * heads_per_kv, rows_per_item)

    part_floats = step.heads * (step.dim + 2)  # for each query
    parts = reduction_parts(
        plan,
        step.queries,
        lambda queries: items_for(queries) * pipeline.threads_per_item,
        part_floats,
    )
    parts = plan.parts_for_keys(step.position, step.keys, shaders.span_keys(pipeline), parts)
    sums = y if parts == 1 else plan.temporary(step.queries * parts * part_floats)
    arguments = "11IfI", *fields, parts, step.scale, has_sinks
    plan.launch(
        "attention/split",
        pipeline,
        items_for(step.queries) * parts,
        arguments,
        (*inputs, sums, sinks),
        work,
    )
    if parts > 1:
        merge = shaders.pipeline("merge_attention", Variant(dim=dim))
        of_merge = "4I", step.dim, parts, step.heads, has_sinks
        operands = sums.as_input(), y, sinks
        plan.launch("attention/merge", merge, step.y.size, of_merge, operands)
