"""Many threads at once: from Python, with or without a GIL, and from C under ThreadSanitizer."""

import json
import sysconfig

import pytest

import fastq4
from support.sampling import EVERYTHING
from support.stress import native, run
from support.stress.workload import Workload
from support.systems import needs_fork


def test_sixteen_threads_mix_calls_settings_and_forks():
    done = json.loads(run.module("crowd", 1000 if EVERYTHING else 30).stdout)
    assert done.keys() >= {"call", "configure", "options", "profile", "retrace", "read_file"}


def test_importing_leaves_the_gil_as_it_was(run_python):
    printed = run_python("import sys; print(getattr(sys, '_is_gil_enabled', lambda: True)())")
    assert printed == str(not sysconfig.get_config_var("Py_GIL_DISABLED"))


@pytest.mark.parametrize("threads", [2, 16, 100])
def test_more_workers_than_cores(threads):
    work = Workload(width=1024 if EVERYTHING else 512)
    with fastq4.options(threads=threads):
        for name in work.calls:
            for _ in range(5):
                work.check(name)


@needs_fork
def test_a_fork_while_another_thread_decodes_a_vocabulary(run_python):
    script = """
        import os, signal, threading
        from fastq4._files import gguf_values as values
        fastq4.save("m.gguf", {}, {"words": ["a", "b"]})
        words, decode = fastq4.load("m.gguf").metadata["words"], values.decode_text
        inside, forked = threading.Event(), threading.Event()
        values.decode_text = lambda raw: (inside.set(), forked.wait(), decode(raw))[-1]
        threading.Thread(target=list, args=[words]).start()
        inside.wait()
        values.decode_text = decode
        if os.fork() == 0:
            signal.alarm(10)
            os._exit(words != ["a", "b"])
        forked.set()
        print(os.wait()[1])
    """
    assert run_python(script) == "0"


@needs_fork
@pytest.mark.parametrize(
    "use",
    [
        "fastq4.load",
        "fastq4.info()",
        "fastq4._backends.dispatch.device_for('', 'auto', 2**60)",
    ],
)
def test_a_fork_during_an_import_on_first_use(use, run_python):
    script = f"""
        import os, pickle, signal, sys, threading, time
        w, importing = fastq4.quantize(np.ones((1, 32))), threading.Event()
        def delay(event, arguments):
            if event == "exec" and threading.current_thread() is other and not importing.is_set():
                importing.set(), time.sleep(0.1)
        other = threading.Thread(target=lambda: {use})
        sys.addaudithook(delay)
        other.start()
        assert importing.wait(30)
        if os.fork() == 0:
            signal.alarm(10)
            {use}
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_python(script) == "0"


@pytest.mark.slow
def test_thread_sanitizer_finds_no_race():
    done = run.program(native.sanitized("races"), 2000 if EVERYTHING else 40)
    assert int(done.stdout) > 100, "the workers ran too few chunks to expose a race"


@pytest.mark.slow
@pytest.mark.parametrize("place", ["scratch", "output"])
def test_thread_sanitizer_finds_a_planted_race(place):
    done = run.program(native.sanitized("races"), 40, place, check=False)
    assert "ThreadSanitizer: data race" in done.stderr
