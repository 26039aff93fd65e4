"""Float64 NumPy references for every operation, and the cases that tests and benchmarks share.

>>> from fastq4.testing import cases
>>> case = cases("test")[0]
>>> call = case.call()
>>> case.verify(call)
"""

from ._case import Case
from ._reference import Reference, reference
from ._table import cases

__all__ = ["Case", "Reference", "cases", "reference"]
