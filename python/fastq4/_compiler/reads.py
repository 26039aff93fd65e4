"""Works out from a function's bytecode which variables it reads, and which parts of each.

A part is an attribute, or an item with a literal string key. The part `d["key"]` is named "[key".
"""

import dis
import functools
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

Parts = frozenset[str] | None  # None if the value is passed on, so that any part may be read
ITEM = "["
ELEMENT = "[i, j]"  # stands for any index that picks one element of a matrix

_APPENDS = ("add", "append", "extend")
_KINDS = {
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "LOAD_DEREF": "closure",
    "LOAD_GLOBAL": "global",
    "LOAD_ATTR": "part",
    "LOAD_METHOD": "part",
    "LOAD_SUPER_ATTR": "part",
    "STORE_ATTR": "store part",
    "BINARY_SUBSCR": "item",
    "STORE_SUBSCR": "store item",
    "STORE_DEREF": "store",
    "STORE_GLOBAL": "store",
    "BUILD_SLICE": "slice",
    "BUILD_TUPLE": "tuple",
    "COPY": "copy",
    "DUP_TOP": "copy",
    "DUP_TOP_TWO": "copy",
}


class Reads(NamedTuple):
    """What a function's code reads, including the functions and comprehensions inside it."""

    globals: set[str]
    of_variable: dict[str, Parts]
    of_part: dict[str, Parts]
    used: set[str]  # the globals, closure variables and parts that it does more than add to


def union(a: Parts, b: Parts) -> Parts:
    return None if a is None or b is None else a | b


@functools.lru_cache(1024)
def reads_of(code: CodeType) -> Reads:
    reads, uses = Reads(set(), {}, {}, set()), Counter[str]()
    instructions = list(_instructions(code))
    for index, (kind, name) in enumerate(instructions):
        following = instructions[index + 1 : index + 3]
        if kind == "in place" and following[0][0] == "store":  # `n += 1` is not a use of n
            uses[following[0][1]] -= 1
        if kind not in ("local", "closure", "global", "part"):
            continue
        if kind == "global":
            reads.globals.add(name)
        parts = _parts_read_by(*following[0])
        table = reads.of_part if kind == "part" else reads.of_variable
        table[name] = union(table.get(name, parts), parts)
        if kind != "local" and not _only_adds(following):
            uses[name] += 1
    reads.used.update(+uses)
    return reads


def _parts_read_by(kind: str, argument: Any) -> Parts:
    if kind == "store part":
        return frozenset()
    return frozenset([argument]) if kind in ("part", "update part") else None


def _only_adds(following: list[tuple[str, Any]]) -> bool:
    """Whether these instructions, after a load, are those of `.append`, `[i] = ` or `[i] += `."""
    kinds = [kind for kind, _ in following]
    if kinds[0] in ("local", "closure", "global", "constant"):
        return kinds[1] in ("store item", "update item")
    return kinds[0] == "part" and following[0][1] in _APPENDS


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Each instruction as a kind and an argument that do not depend on Python's version."""
    found: list[tuple[str, Any]] = []
    for instruction in dis.get_instructions(code):
        kind, argument = _kind_of(instruction), instruction.argval
        if kind in ("part", "item") and found[-1][0] == "copy":  # as in `a.b += 1`
            while found[-1][0] == "copy":
                found.pop()
            kind = f"update {kind}"
        if kind.endswith("item") and found[-1][0] == "constant" and type(found[-1][1]) is str:
            kind, argument = kind.replace("item", "part"), ITEM + found.pop()[1]
        elif kind == "item" and _picks_element(found):
            kind, argument = "part", ELEMENT
            found.append(("other", None))  # so that it does not count as a part of the index
        if kind == "local" and type(argument) is tuple:  # one instruction names two variables
            found += [(kind, name) for name in argument]
        elif instruction.opname != "EXTENDED_ARG":
            found.append((kind, argument))
    yield from found
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _picks_element(before: list[tuple[str, Any]]) -> bool:
    """Whether the index that these instructions end with is like `[0, 1]`, `[i, j]` or `[i][j]`."""
    kind, index = before[-1]
    if kind == "tuple":
        return all(kind != "slice" for kind, _ in before[-1 - index : -1])
    if kind == "constant" and type(index) is tuple:
        return all(type(number) is int for number in index)
    return kind != "slice" and before[-2][0] == "item"


def _kind_of(instruction: dis.Instruction) -> str:
    name = instruction.opname
    operator = instruction.argrepr if name == "BINARY_OP" else ""
    if name.startswith("INPLACE_") or operator.endswith("="):
        return "in place"
    if operator == "[]":
        return "item"
    return "local" if "LOAD_FAST" in name else _KINDS.get(name, "other")
