"""The table of cases covers every operation, and its checks can fail."""

import numpy as np
import pytest

import fastq4
from fastq4.testing import cases

CASES = cases("test")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_check_notices_one_wrong_element(case):
    call = case.call()
    result = call()
    wrong = result[0] if isinstance(result, tuple) else result
    if wrong.size == 0:
        result = np.zeros(1, np.float32), np.zeros(1, np.float32)
        result = result if case.operation == "quantize_q8" else result[0]
    else:
        flat = wrong.reshape(-1)
        flat[-1] = 1 if abs(flat[-1]) > 2 else -5
    with pytest.raises(AssertionError):
        case.check(result, case.expected(call))


def test_every_operation_has_test_and_benchmark_cases():
    others = {"compile", "configure", "formats", "info", "options", "profile", "quantize"}
    others |= {"get_cmake_dir", "get_include", "load", "save"}
    operations = {name for name in fastq4.__all__ if name.islower()} - others
    assert {case.operation for case in CASES} == operations
    assert {case.operation for case in cases("ops")} == operations
