"""The threads suite: what it costs to ask for more threads than there are cores."""

from checking import Checker
from fastq4.testing import cases
from plan import Plan, describe_weights
from report import cores
from timing import Contestant, race, under


def threads_suite(plan: Plan) -> None:
    plan.report.note(f"The slowdown is against {cores()} threads, one for each core, on the CPU.")
    variants = [variant for case in cases("main") for variant in case.variants(["q4_0"], [False])]
    for case in plan.each(variants):
        call = case.call()
        checker, contestants = Checker(case, call), {}
        for threads in (cores(), *plan.threads):
            checker.run(call, backend="cpu", threads=threads)
            contestants[str(threads)] = under(Contestant(call), backend="cpu", threads=threads)
        times = race(contestants, 15)
        for threads in plan.threads:
            seconds, spread = times[str(threads)]
            plan.report.add({
                "case": case.name,
                "weights": describe_weights(case) or "-",
                "threads": threads,
                "ms": seconds * 1e3,
                "spread": spread,
                "slowdown": seconds / times[str(cores())].seconds,
            })  # fmt: skip
