"""Finds what a function captures: its closure, globals and defaults, and what those refer to.

The search reads bytecode and dictionaries, so it runs none of the user's code. It follows only
attributes that the code names, and stops at the functions and modules of libraries.
"""

import dataclasses
import dis
import functools
import itertools
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._tensor.matrix import PLANES
from .._tensor.qtensor import QTensor

Read = Callable[[], Any]
_Attributes = frozenset[str] | None  # those that the code reads from a value; None if unknown

_LIBRARIES = sys.stdlib_module_names | {"fastq4", "numpy", "torch"}
# Attributes that Python, or a PyTorch module, reads without the code naming them.
_IMPLICIT = frozenset(["__call__", "__getitem__", "forward", "_buffers", "_modules", "_parameters"])
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_MISSING = object()


class Variable(NamedTuple):
    """A captured variable, attribute or container: how to read it, and what it held."""

    read: Read
    value: Any


class Captures:
    """What one function can reach at this moment."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.names = set(_IMPLICIT)  # the attributes and built-in functions that the code names
        known_names = 0
        while known_names < len(self.names):  # a new name may lead to more code, with more names
            known_names = len(self.names)
            self.variables: dict[tuple[int, str], Variable] = {}
            self.containers: dict[int, Variable] = {}  # each value is a tuple of the items
            self.arrays: dict[int, Any] = {}  # NumPy arrays, and other libraries' tensors
            self.constants: list[Any] = []  # NumPy scalars, and the arrays inside QTensors
            self.read_counts: Counter[str] = Counter()
            self._search(function)

    def _search(self, function: Callable[..., Any]) -> None:
        self._pending: list[tuple[Any, _Attributes]] = [(function, None)]
        seen: dict[tuple[object, _Attributes], Any] = {}  # keeps each value, so its id is unique
        while self._pending:
            value, attributes = self._pending.pop()
            is_method = type(value) is MethodType  # each look-up makes a new one
            identity = (id(value.__func__), id(value.__self__)) if is_method else id(value)
            if (identity, attributes) not in seen:
                seen[identity, attributes] = value
                self._visit(value, attributes)

    def _visit(self, value: Any, attributes: _Attributes) -> None:
        kind = type(value)
        if kind in (int, float, bool, str, bytes, type(None)):
            return
        if issubclass(kind, np.generic):
            self.constants.append(value)
        elif hasattr(kind, "__dlpack__"):
            self.arrays[id(value)] = value
        elif kind is QTensor:
            self.constants += [getattr(value._matrix, plane) for plane in PLANES]
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is MethodType:
            self._visit_method(value)
        elif kind is functools.partial:
            self._follow([value.func, *value.args, value.keywords])
        else:
            if issubclass(kind, list | dict | set | deque):
                read = functools.partial(_items_of, value)
                self.containers[id(value)] = container = Variable(read, read())
                self._follow(container.value)
            elif issubclass(kind, tuple):
                self._follow(value)
            self._visit_object(value, attributes)

    def _visit_function(self, function: FunctionType) -> None:
        if "__wrapped__" in vars(function):  # a decorated function, such as a compiled one
            self._follow([vars(function)["__wrapped__"]])
        if _is_library(function.__globals__.get("__name__")):
            return
        code = function.__code__
        reads = _reads_of(code)
        self.names |= reads.attributes | (reads.globals - function.__globals__.keys())
        self.read_counts.update(reads.counts)
        self._follow([function.__defaults__, function.__kwdefaults__])
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(cell, name, functools.partial(_read_cell, cell), reads.by_variable.get(name))
        for name in reads.globals & function.__globals__.keys():
            read = functools.partial(function.__globals__.get, name, _MISSING)
            self._add(function.__globals__, name, read, reads.by_variable[name])

    def _visit_method(self, method: MethodType) -> None:
        function = method.__func__
        self._follow([function])
        if type(function) is FunctionType and function.__code__.co_argcount:
            code = function.__code__
            attributes = _reads_of(code).by_variable.get(code.co_varnames[0], frozenset())
            self._pending.append((method.__self__, attributes))
        else:
            self._follow([method.__self__])

    def _visit_object(self, value: Any, attributes: _Attributes) -> None:
        kind = type(value)
        if issubclass(kind, ModuleType) and _is_library(vars(value).get("__name__")):
            return
        if dataclasses.is_dataclass(kind) and kind.__module__.startswith("fastq4"):
            self._follow(vars(value).values())  # such as a Layer, which is frozen
            return
        is_class = issubclass(kind, type)
        classes = [
            c for c in (value if is_class else kind).__mro__ if not _is_library(c.__module__)
        ]
        owners = [value, *classes] if kind.__dictoffset__ and not is_class else classes
        wanted = self.names if attributes is None else attributes | _IMPLICIT
        for name in {name for owner in owners for name in list(vars(owner)) if name in wanted}:
            for owner in owners:  # also where it is absent, since a new entry may shadow the old
                self._add(owner, name, functools.partial(vars(owner).get, name, _MISSING), None)
            for owner in classes:
                self._visit_member(value, name, vars(owner).get(name))

    def _visit_member(self, instance: Any, name: str, member: Any) -> None:
        if isinstance(member, staticmethod | classmethod):
            self._follow([member.__func__])
        elif type(member) is MemberDescriptorType:  # one of __slots__
            self._add(instance, name, functools.partial(getattr, instance, name, _MISSING), None)
        elif callable(method := member.fget if type(member) is property else member):
            self._follow([MethodType(method, instance)])

    def _add(self, owner: object, name: str, read: Read, attributes: _Attributes) -> None:
        self.variables[id(owner), name] = variable = Variable(read, read())
        self._pending.append((variable.value, attributes))

    def _follow(self, values: Iterable[Any]) -> None:
        self._pending += [(value, None) for value in values]


class _Reads(NamedTuple):
    """What a function's code reads, including the functions and comprehensions inside it."""

    globals: set[str]
    attributes: set[str]
    by_variable: dict[str, _Attributes]
    counts: Counter[str]  # how many instructions read each variable or attribute


@functools.lru_cache(1024)
def _reads_of(code: CodeType) -> _Reads:
    reads = _Reads(set(), set(), {}, Counter())
    for current, following in itertools.pairwise(_instructions(code)):
        if current.opname in _ATTRIBUTE_LOADS:
            reads.attributes.add(current.argval)
            reads.counts[current.argval] += 1
        elif any(f"LOAD_{place}" in current.opname for place in ("FAST", "DEREF", "GLOBAL")):
            # From Python 3.13, one instruction may load two variables.
            *others, name = current.argval if type(current.argval) is tuple else [current.argval]
            reads.counts[name] += 1
            reads.by_variable.update(dict.fromkeys(others))
            if current.opname == "LOAD_GLOBAL":
                reads.globals.add(name)
            so_far = reads.by_variable.get(name, frozenset())
            if so_far is not None and following.opname in _ATTRIBUTE_LOADS:
                reads.by_variable[name] = so_far | {following.argval}
            else:  # the value is passed on, so any code may read any attribute
                reads.by_variable[name] = None
    return reads


def _instructions(code: CodeType) -> Iterable[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _items_of(container: Any) -> tuple[Any, ...]:
    if isinstance(container, dict):
        return (*dict.keys(container), *dict.values(container))
    return tuple(container)


def _read_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is unassigned
        return _MISSING
