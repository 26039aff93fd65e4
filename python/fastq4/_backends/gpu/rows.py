"""Plans softmax, top_k, weighted_sum and concatenate. The arguments must match the shaders."""

from ..._core import primitives as steps
from .elementwise import launch_by_rows, launch_kernel
from .plan import UNUSED, Plan

_FIRST_RUN_WIDTH = 128  # a router's scores usually need just one pass


def softmax(plan: Plan, step: steps.Softmax) -> None:
    shape = step.rows, min(step.cols, 1)  # one work item for each row, unless the rows are empty
    operands = plan.bind(step.x), plan.bind_result(step.y)
    launch_by_rows(plan, "softmax", shape, ("If", step.cols, step.scale), *operands)


def top_k(plan: Plan, step: steps.TopK) -> None:
    """A merge sort that keeps only the first k of each run.

    A run lists the largest elements of `width` columns by their indices, and is stored at the first
    of those columns. The first pass ranks each element by comparing it with all of its run. Each
    later pass merges pairs of runs, with a binary search in the other run. The pass whose runs are
    whole rows writes the results.
    """
    if not (step.rows and step.k):
        return
    x, runs, width = plan.bind(step.x), UNUSED, _FIRST_RUN_WIDTH
    spares = [plan.temporary(step.x.size) for _ in range(2 if step.cols > width else 0)]
    results = plan.bind_result(step.values), plan.bind_result(step.indices)
    plan.note_computed_indices(step.indices, step.cols)
    while True:
        is_last = width >= step.cols
        outputs = (UNUSED, *results) if is_last else (spares[0], UNUSED, UNUSED)
        arguments = "4I", step.cols, step.k, width, runs is UNUSED
        launch_by_rows(plan, "top_k", (step.rows, step.cols), arguments, x, runs, *outputs)
        if is_last:
            return
        runs, spares, width = spares[0].as_input(), spares[::-1], 2 * width


def weighted_sum(plan: Plan, step: steps.WeightedSum) -> None:
    operands = plan.bind(step.x), plan.bind(step.weights), plan.bind_result(step.y)
    arguments = "II", step.terms, step.cols
    launch_by_rows(plan, "weighted_sum", (step.rows, step.cols), arguments, *operands)


def concatenate(plan: Plan, step: steps.Concatenate) -> None:
    """Launches a copy for each input, in pieces if y is too large to bind."""
    y, y_cols, first_col = plan.bind_result(step.y), sum(step.cols), 0
    for operand, cols in zip(step.x, step.cols, strict=True):
        x = plan.bind(operand)
        for row, rows in plan.split_to_fit(step.rows, 4 * y_cols):
            for col, count in plan.split_to_fit(cols, 4):  # more than one only if `rows` is 1
                source = x.slice(4 * (row * cols + col), 4 * rows * count)
                span = 4 * ((rows - 1) * y_cols + count)
                target = y.slice(4 * (row * y_cols + first_col + col), span)
                target = target._replace(moved_bytes=source.moved_bytes)
                launch_kernel(
                    plan, "concatenate", rows * count, ("II", count, y_cols), source, target
                )
        first_col += cols
