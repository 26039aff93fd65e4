"""Sixteen threads mix every kind of call with changes of settings, profiles, first traces and
forks. Every result must have the bits that one thread gives.

Usage: python -m support.stress.crowd ROUNDS. It prints how many times each thing was done.
"""

import faulthandler
import json
import os
import random
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fastq4
from support.stress.workload import Workload

THREADS = 16
STRATEGIES = [None, "activation-parallel", "weight-parallel", "no-parallel"]
WORDS = [f"word {i}" for i in range(500)]


class Crowd:
    def __init__(self, folder):
        self.work, self.path = Workload(), folder / "model.gguf"
        fastq4.save(self.path, {"w": self.work.w}, {"words": WORDS})
        self.model = fastq4.load(self.path)
        self.start = threading.Barrier(THREADS, timeout=100)
        self.actions = [self.call] * 8 + [self.configure, self.options, self.profile] * 2
        self.actions += [self.retrace, self.read_file, self.new_thread, self.fork]

    def call(self, chance):
        self.work.check(chance.choice(list(self.work.calls)))

    def configure(self, chance):
        threads = chance.choice([None, 1, 2, 3, 16])
        fastq4.configure(threads=threads, strategy=chance.choice(STRATEGIES))

    def options(self, chance):
        threads = chance.randint(1, 16)
        with fastq4.options(threads=threads, strategy=chance.choice(STRATEGIES)):
            self.call(chance)
            assert fastq4._core.settings.current().threads == threads

    def profile(self, chance):
        with fastq4.profile() as measured:
            self.work.check("vector")
            self.work.check("program")
        assert sum(kernel.calls for kernel in measured.kernels) == 4  # and none of another thread

    def retrace(self, chance):
        self.work.retrace()
        self.work.check("program")

    def read_file(self, chance):
        """A shared file makes its tensors and strings on first use."""
        model, self.model = self.model, chance.choice([self.model, fastq4.load(self.path)])
        assert model["w"] is model["w"] and model.metadata["words"] == WORDS
        assert (self.work.x @ model["w"].T).tobytes() == self.work.expected["batch"]

    def new_thread(self, chance):
        with ThreadPoolExecutor(1) as other:
            other.submit(self.call, chance).result()

    def fork(self, chance):
        child = os.fork()
        if child == 0:
            try:
                signal.alarm(60)
                for action in (self.configure, self.call, self.retrace, self.read_file):
                    action(chance)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def take_part(self, seed, rounds):
        chance, done = random.Random(seed), Counter()
        self.start.wait()
        self.work.check("program")  # all trace it at once
        for action in chance.choices(self.actions, k=rounds):
            action(chance)
            done[action.__name__] += 1
        return done


def main(rounds):
    faulthandler.enable()
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    sys.setswitchinterval(1e-5)  # with a GIL, threads then interleave inside the Python layer too
    with tempfile.TemporaryDirectory() as folder:
        crowd = Crowd(Path(folder))
        if "libasan" in os.environ.get("LD_PRELOAD", ""):  # its allocator cannot fork while in use
            crowd.actions.remove(crowd.fork)
        with ThreadPoolExecutor(THREADS) as threads:
            tallies = threads.map(crowd.take_part, range(THREADS), [rounds] * THREADS)
            print(json.dumps(sum(tallies, Counter())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
