"""Slow targets get a seeded sample of the tests, unless FASTQ4_TEST_ALL is 1."""

import os
import random
import sys
import zlib

EVERYTHING = sys.platform == "darwin" or os.environ.get("FASTQ4_TEST_ALL") == "1"


def sample(items, count):
    items = list(items)
    return items if EVERYTHING else random.Random(0).sample(items, min(count, len(items)))


def is_in_sample(name, one_in):
    return EVERYTHING or zlib.crc32(name.encode()) % one_in == 0
