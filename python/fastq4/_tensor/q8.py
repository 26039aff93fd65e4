"""Q8: activations that have been quantized to int8."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Floats
from .._core.help_text import hide_annotations


class Q8(NamedTuple):
    """Activations in int8: `values` is `(..., cols)`, and `scales` is `(..., cols / 32)`."""

    values: NDArray[np.int8]
    scales: Floats


hide_annotations(Q8.__new__)
