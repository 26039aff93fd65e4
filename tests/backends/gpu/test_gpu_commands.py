"""What the host sends to Metal, counted by the double: submissions, state, barriers, residency."""

import gc

import numpy as np
import pytest

import fastq4
from fastq4 import llm
from fastq4._backends.gpu import schedule
from support.metal import rig
from support.tiny_models import tiny


def counted(double, function):
    before = double.counters()
    function()
    return {name: count - before[name] for name, count in double.counters().items()}


def chain(steps):
    """A program in which each launch reads the result of the one before."""

    def function(x):
        for _ in range(steps):
            x = fastq4.scale(x, -1)
        return x

    return fastq4.compile(function, backend="metal")


@pytest.fixture
def model(double, tmp_path):
    with fastq4.options(backend="metal"):
        model = llm.load(tiny("llama").write_folder(tmp_path), format="q4_0")
        model.forward([3, 4])
        yield model


def test_a_token_is_one_submission_and_sets_no_state_twice(model, double):
    counts = counted(double, lambda: model.forward([5]))
    assert counts["command_buffers"] == 1
    assert counts["state_changes"] > counts["dispatches"] and counts["repeated_state"] == 0


def test_each_barrier_of_a_token_is_needed(model, double):
    """Without any one of them, the double gives other logits."""

    def logits(ignored_barrier):
        for token, ignored in ((6, 0), (5, ignored_barrier)):  # the first leaves stale values
            model.reset()
            model.forward([3])
            double.reset()
            double.configure(ignored_barrier=ignored)
            try:
                result = model.forward([token])
            except ValueError:  # a stale value was too large for the cache
                result = None
            barriers = double.counters()["barriers"]
            double.reset()
        return result, barriers

    expected, barriers = logits(0)
    assert barriers > 5 and np.array_equal(logits(0)[0], expected)
    assert [n for n in range(1, barriers + 1) if np.array_equal(logits(n)[0], expected)] == []


def test_independent_launches_have_no_barriers(double):
    compiled = fastq4.compile(lambda x: [fastq4.scale(x, n) for n in range(200)], backend="metal")
    counts = counted(double, lambda: np.testing.assert_equal(compiled([1.0]), np.c_[:200]))
    assert (counts["dispatches"], counts["barriers"], counts["repeated_state"]) == (200, 0, 0)


def test_a_plan_without_its_barriers_gives_wrong_results(double, monkeypatch):
    assert chain(3)([1.0]) == -1
    monkeypatch.setattr(schedule.Schedule, "_is_hazard", lambda *_: False)
    assert chain(3)([2.0]) != -2


@pytest.mark.parametrize(("steps", "submissions"), [(63, 1), (65, 2)])
def test_a_long_program_starts_while_the_rest_is_encoded(steps, submissions, double):
    counts = counted(double, lambda: np.testing.assert_equal(chain(steps)([1.0]), -1))
    assert counts["command_buffers"] == submissions
    assert counts["overlapping_command_buffers"] == submissions - 1


def test_much_work_is_divided_among_submissions(double, monkeypatch):
    monkeypatch.setattr(schedule, "_SUBMISSION_WORK", 3 * 8 * 800)  # three launches of 800 bytes
    counts = counted(double, lambda: np.testing.assert_equal(chain(7)(np.ones(100)), -1))
    assert counts["command_buffers"] == 3


@pytest.mark.parametrize("steps", [1, 65])
@pytest.mark.parametrize(("code", "error"), [(1, RuntimeError), (rig.OUT_OF_MEMORY, MemoryError)])
def test_a_failed_command_buffer_raises_by_its_cause(code, error, steps, double):
    double.configure(fails_commands=code)
    with pytest.raises(error, match="on 'metal', the command buffer failed"):
        chain(steps)([1.0])
    assert double.counters()["unfinished_command_buffers"] == 0


@pytest.mark.parametrize(
    ("settings", "resident"),
    [({}, 1), ({"residency_sets": False}, 0), ({"working_set_bytes": 1 << 14}, 0)],
    ids=str,
)
def test_weights_are_resident_until_they_are_freed(settings, resident, double, normal):
    double.configure(**settings)
    first, *held = [fastq4.quantize(normal(8, 32)) for _ in range(2)]
    with fastq4.options(backend="metal"):
        first @ normal(32)
        gc.collect()
        assert counted(double, lambda: held[0] @ normal(32))["resident_buffers"] == resident
    freed = counted(double, held.clear)
    assert (freed["resident_buffers"], freed["live_buffers"]) == (-resident, -1)
