"""Spends a number of bytes on the matrices whose errors cost most."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")
Choice = TypeVar("Choice")

_UNITS = 1 << 16  # the spare bytes are counted in at most this many units


def allocate(
    options: Mapping[Item, Mapping[Choice, tuple[int, float]]], budget: int
) -> dict[Item, Choice]:
    """Chooses one (size, cost) for each item, with the least total cost that fits the budget.

    It is the multiple-choice knapsack problem, solved by dynamic programming. The smallest choices
    must fit.
    """
    least = {item: min(size for size, _ in each.values()) for item, each in options.items()}
    spare = budget - sum(least.values())
    unit = spare // _UNITS + 1
    room = spare // unit
    costs, steps = np.zeros(room + 1), []  # the least cost so far within each number of units
    for item, choices in options.items():
        units = [-(-(size - least[item]) // unit) for size, _ in choices.values()]
        table = np.full((len(choices), room + 1), np.inf)
        for row, used, (_, cost) in zip(table, units, choices.values(), strict=True):
            row[used:] = costs[: max(room + 1 - used, 0)] + cost
        costs = table.min(axis=0)
        steps.append((item, units, table.argmin(axis=0).astype(np.uint8)))

    chosen = {}
    for item, units, best in reversed(steps):
        chosen[item] = list(options[item])[best[room]]
        room -= units[best[room]]
    return chosen
