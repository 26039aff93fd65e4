"""NumPy reference implementations of every operation, and the cases for tests and benchmarks.

>>> from fastq4.testing import cases
>>> case = cases("test")[0]
>>> call = case.call()
>>> case.verify(call)
"""

from ._case import Case
from ._reference import Reference, reference
from ._table import cases
from ._weights import weights_like

__all__ = ["Case", "Reference", "cases", "reference", "weights_like"]
