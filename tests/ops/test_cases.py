"""Every case of the shared table, over instruction sets, formats, layouts and activation types."""

import pytest

import fastq4
from fastq4.testing import cases
from fastq4.testing._case import ACTIVATION_DTYPES

CASES = cases("test")
VARIANTS = [variant for case in CASES for variant in case.variants()]
CONVERTED = [v for case in CASES for v in case.variants(["q4_0"], [False], ACTIVATION_DTYPES[1:])]


def same_bits(a, b):
    if isinstance(a, tuple):
        return all(map(same_bits, a, b))
    return a.shape == b.shape and a.tobytes() == b.tobytes()


@pytest.mark.parametrize("case", VARIANTS, ids=str)
def test_case_is_right_with_the_same_bits_for_any_threads_and_when_compiled(case, isa):
    call = case.call()
    with fastq4.options(threads=1):
        result = call()
    case.check(result, case.expected(call))
    with fastq4.options(threads=5):
        assert same_bits(call(), result)
    assert same_bits(fastq4.compile(lambda: call())(), result)


@pytest.mark.parametrize("case", CONVERTED, ids=str)
def test_other_activation_types_are_converted(case):
    call = case.call()
    case.verify(call)


@pytest.mark.parametrize("case", [v for c in CASES for v in c.variants(["affine4"])], ids=str)
def test_case_is_right_with_its_arguments_as_run_time_inputs(case):
    call = case.call(seed=1)
    compiled = fastq4.compile(lambda *args: call.func(*args, **call.keywords))
    compiled(*case.call(seed=2).args)
    case.check(compiled(*call.args), case.expected(call))
