"""What is known about a matrix's inputs, in the form that the rounding uses."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Array, Floats
from .linalg import factor_inverse, times, times_transposed

DAMPING = 0.01  # this share of the mean of a Hessian's diagonal is added to the diagonal
_LEAST_IMPORTANCE = 1e-6  # relative to the mean, so that an unused input is still rounded well


class Weighting(NamedTuple):
    """The order in which columns are rounded, and the rest in that order."""

    order: NDArray[np.intp]
    importance: Floats  # what each column's squared error costs
    feedback: Floats | None = None  # row i: the share of column i's error for each later column


class Importance:
    """The mean square of each input."""

    def __init__(self, squares: Array) -> None:
        relative = squares.astype(np.float64) / (squares.max(initial=0) or 1)
        floor = _LEAST_IMPORTANCE * relative.mean() or 1
        self._importance = (relative + floor).astype(np.float32)

    def weighting(self, group: int) -> Weighting:
        return Weighting(np.arange(len(self._importance)), self._importance)


class Hessian:
    """`x.T @ x` of the inputs `x`. `shrinkage` adds that share of its own diagonal to it."""

    def __init__(self, matrix: Array, damping: float = DAMPING, shrinkage: float = 0) -> None:
        self._matrix, self._damping, self._shrinkage = matrix, damping, shrinkage
        diagonal = matrix.diagonal().astype(np.float64)
        self._mean = float((diagonal / len(diagonal)).sum()) or 1.0
        self._diagonal = diagonal / self._mean
        self._weightings: dict[int, Weighting] = {}

    def weighting(self, group: int) -> Weighting:
        """The largest inputs go first, while many columns remain to take their errors.

        The columns of a group stay together, so that its scale is chosen once the errors of the
        earlier groups have reached it.
        """
        if group not in self._weightings:
            groups = self._diagonal.reshape(-1, group)
            within = np.argsort(-groups, kind="stable") + group * np.arange(len(groups))[:, None]
            order = within[np.argsort(-groups.sum(axis=1), kind="stable")].ravel()
            factor = self._factor(order)
            pivots = factor.diagonal().copy()
            factor /= pivots[:, None]
            self._weightings[group] = Weighting(order, pivots**-2, factor)
        return self._weightings[group]

    def solve(self, b: Floats) -> Floats:
        """`b @ inverse(damped Hessian)`"""
        order, importance, feedback = self.weighting(1)
        assert feedback is not None
        half = times_transposed(b.take(order, axis=1) / np.float32(self._mean), feedback)
        return times(half / importance, feedback).take(np.argsort(order), axis=1)

    def _factor(self, order: NDArray[np.intp]) -> Floats:
        """Rounding errors can leave a Hessian indefinite. More damping repairs that."""
        size, damping = len(order), self._damping
        factor = np.empty((size, size), np.float32)
        while damping <= max(self._damping, 1):
            for row, source in zip(factor, order, strict=True):
                row[:] = self._matrix[source].take(order) / np.float64(self._mean)
            factor.flat[:: size + 1] += damping + self._shrinkage * self._diagonal[order]
            try:
                with np.errstate(all="ignore"):
                    factor_inverse(factor)
                if np.isfinite(factor).all():
                    return factor
            except np.linalg.LinAlgError:
                pass
            damping *= 10
        raise ValueError("quantize: hessian is far from positive semidefinite; it must be x.T @ x")


Statistics = Importance | Hessian
