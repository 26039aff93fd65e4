"""Bytecode is read in the same way on every version of Python."""

from fastq4._compiler.reads import reads_of


def test_what_a_function_reads_and_uses():
    a = b = calls = counts = log = passed = position = seen = state = None

    def function(x, key):
        nonlocal calls, position
        calls += 1
        position += 1
        a.steps += 1
        a.last = x
        state["calls"] += 1
        state["last"] = x
        counts[0] += 1
        seen[key] = x
        log.append(x)
        return [len(passed) + b.config.eps * state["factor"] + position for _ in x]

    reads = reads_of(function.__code__)
    assert reads.globals == {"len"}
    assert reads.of_variable["a"] == {"steps"} and reads.of_variable["b"] == {"config"}
    assert reads.of_variable["state"] == {"[calls", "[factor"}
    assert reads.of_variable["passed"] is None
    assert reads.of_part["config"] == {"eps"} and reads.of_part["eps"] is None
    assert reads.used >= {"position", "passed", "[factor", "eps"}
    assert not reads.used & {"calls", "steps", "last", "[calls", "[last", "counts", "seen", "log"}
