"""Sixteen threads mix every kind of call with changes of settings, profiles, first traces and
forks. Every result must be bit-identical to that of a single thread.

Usage: python -m support.stress.crowd ROUNDS. It prints how often each action ran.
"""

import faulthandler
import json
import os
import random
import signal
import sys
import sysconfig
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

    def call(self, rng):
        self.work.check(rng.choice(list(self.work.calls)))

    def configure(self, rng):
        threads = rng.choice([None, 1, 2, 3, 16])
        fastq4.configure(threads=threads, strategy=rng.choice(STRATEGIES))

    def options(self, rng):
        threads = rng.randint(1, 16)
        with fastq4.options(threads=threads, strategy=rng.choice(STRATEGIES)):
            self.call(rng)
            assert fastq4._core.settings.current().threads == threads

    def profile(self, rng):
        with fastq4.profile() as measured:
            self.work.check("vector")
            self.work.check("program")
        assert sum(kernel.calls for kernel in measured.kernels) == 4  # none from other threads

    def retrace(self, rng):
        self.work.retrace()
        self.work.check("program")

    def read_file(self, rng):
        """A loaded file creates its tensors and strings lazily, so threads race to create them."""
        model, self.model = self.model, rng.choice([self.model, fastq4.load(self.path)])
        assert model["w"] is model["w"] and model.metadata["words"] == WORDS
        assert (self.work.x @ model["w"].T).tobytes() == self.work.expected["batch"]

    def new_thread(self, rng):
        with ThreadPoolExecutor(1) as other:
            other.submit(self.call, rng).result()

    def fork(self, rng):
        child = os.fork()
        if child == 0:
            try:
                for action in (self.configure, self.call, self.retrace, self.read_file):
                    action(rng)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        watchdog = threading.Timer(60, os.kill, (child, signal.SIGKILL))  # it may hang in `fork`
        watchdog.start()
        status = os.waitpid(child, 0)[1]
        watchdog.cancel()
        assert status == 0

    def run_thread(self, seed, rounds):
        rng, done = random.Random(seed), Counter()
        self.start.wait()
        self.work.check("program")  # all the threads race to trace it
        for action in rng.choices(self.actions, k=rounds):
            action(rng)
            done[action.__name__] += 1
        return done


def main(rounds):
    faulthandler.enable()
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    sys.setswitchinterval(1e-5)  # with a GIL, threads then interleave inside the Python layer too
    with tempfile.TemporaryDirectory() as folder:
        crowd = Crowd(Path(folder))
        # ASan's allocator can hang after a fork among busy threads. So can Python without a GIL.
        has_gil = not sysconfig.get_config_var("Py_GIL_DISABLED")
        if not (hasattr(os, "fork") and has_gil) or "libasan" in os.environ.get("LD_PRELOAD", ""):
            crowd.actions.remove(crowd.fork)
        with ThreadPoolExecutor(THREADS) as threads:
            tallies = threads.map(crowd.run_thread, range(THREADS), [rounds] * THREADS)
            print(json.dumps(sum(tallies, Counter())))
        del crowd.model  # Windows cannot delete a mapped file


if __name__ == "__main__":
    main(int(sys.argv[1]))
