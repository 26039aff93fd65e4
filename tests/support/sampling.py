"""Chooses the tests that run on slow targets. With FASTQ4_TEST_ALL=1, all of them do."""

import os
import random
import sys

from fastq4.testing import Case

EVERYTHING = sys.platform == "darwin" or os.environ.get("FASTQ4_TEST_ALL") == "1"
MAIN_FORMATS = ("q4_0", "q4_k", "q6_k", "iq4_xs", "affine4", "f16")


def cover(items, features_of, seed=""):
    """Returns a small subset of the items, in order, that still has every one of their features.

    `features_of(item)` is a set. Different seeds give different combinations of the features.
    """
    items = list(items)
    if EVERYTHING:
        return items
    features = [features_of(item) for item in items]
    order = random.Random(seed).sample(range(len(items)), len(items))
    chosen, covered = set(), set()
    for least_new in range(max(map(len, features), default=0), 0, -1):
        for index in order:
            if len(features[index] - covered) >= least_new:
                chosen.add(index)
                covered |= features[index]
    return [items[index] for index in sorted(chosen)]


def case_features(case):
    """A cover of these has each value of each of an operation's sizes and settings, each operation
    in each format, each format in each layout, and each type of activations."""
    sizes = {(case.operation, name, repr(value)) for name, value in case.size.items()}
    return sizes | {(case.operation, case.format), (case.format, case.packed), case.dtype}


def parameter_features(parameters):
    """A cover of these has each value of each of a test function's parameters."""
    features = set()
    for name, value in parameters.items():
        features |= case_features(value) if isinstance(value, Case) else {(name, repr(value))}
    return features


def is_in_main_format(parameters):
    """Whether a test runs on the fastest instruction set even if the sample leaves it out."""
    case = parameters.get("case")
    format = case.format if case else parameters.get("format", parameters.get("writable_format"))
    return not format or format in MAIN_FORMATS


def is_quick_to_encode(case):
    """Under qemu, the encoders that search for scales take seconds for a large matrix. So the large
    cases run there in q4_0 only. `case` is None for a test that is not from the table."""
    weights = case.size.get("rows", 0) * case.size.get("cols", 0) if case else 0
    return weights < 50_000 or case.format == "q4_0"
