"""Sums over the calibration tokens for the matrices of one stage.

X are a matrix's inputs in the model that is quantized so far, and H = X.T @ X. Before the matrix W
is rounded, it is replaced by the one that best gives some targets Y from X:

    W + (Y - X @ W.T).T @ X @ inverse(H + ridge)
"""

import functools

import numpy as np

from ..._calibration.linalg import add_gram, mirror, times
from ..._calibration.statistics import DAMPING, Hessian
from ..._core.arrays import Floats
from .stages import flat

# The fewer tokens there are for each column, the more of the sums is chance. These multiples of
# columns / tokens guard against that. They gave the least error on text that was held out.
_SHRINKAGE = 1.0
_RIDGE = 2.0
_RIDGE_FOR_TARGETS = 8.0  # these hold the errors of all earlier layers, which are mostly noise


class Inputs:
    """Give it every batch by one of the `add` methods. `ridge` scales the usual ridge."""

    def __init__(self, cols: int, ridge: float = 1.0, damping: float = DAMPING) -> None:
        self._gram, self._tokens = np.zeros((cols, cols), np.float32), 0
        self._cross: Floats | None = None
        self._has_targets, self._ridge, self._damping = False, ridge, damping

    def add(self, x: Floats) -> None:
        """Without targets, the matrix is only rounded."""
        add_gram(self._gram, flat(x))
        self._tokens += len(flat(x))

    def add_with_float_inputs(self, x: Floats, float_x: Floats) -> None:
        """The targets are the float model's outputs, so one sum serves all the matrices."""
        self._add_cross(flat(float_x - x), flat(x))

    def add_with_targets(self, x: Floats, targets: Floats) -> None:
        self._has_targets = True
        self._add_cross(flat(targets), flat(x))

    def is_finite(self) -> bool:
        sums = (self._gram.diagonal(), 0 if self._cross is None else self._cross)
        return all(np.isfinite(each).all() for each in sums)

    @functools.cached_property
    def hessian(self) -> Hessian:
        return Hessian(mirror(self._gram), self._damping, _SHRINKAGE * self._columns_per_token())

    def corrected(self, w: Floats, first: int) -> Floats:
        """`w` are some rows of the matrix, from row `first`."""
        if self._cross is None:
            return w
        if not self._has_targets:
            return w + times(w, self._change)
        return w + self._ridged.solve(self._cross[first : first + len(w)] - times(w, self._gram))

    @functools.cached_property
    def _change(self) -> Floats:
        assert self._cross is not None
        return self._ridged.solve(self._cross)

    @functools.cached_property
    def _ridged(self) -> Hessian:
        ridge = (_RIDGE_FOR_TARGETS if self._has_targets else _RIDGE) * self._ridge
        return Hessian(mirror(self._gram), max(ridge * self._columns_per_token(), DAMPING))

    def _columns_per_token(self) -> float:
        return len(self._gram) / self._tokens

    def _add_cross(self, y: Floats, x: Floats) -> None:
        self.add(x)
        product = times(np.ascontiguousarray(y.T), x)
        self._cross = product if self._cross is None else np.add(self._cross, product, product)
