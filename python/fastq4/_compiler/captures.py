"""Finds what a function captures: its closure, globals and defaults, and what those refer to.

The search reads bytecode and dictionaries, so it runs none of the user's code. It follows only
the attributes and keys that the code names, and stops at the functions and modules of libraries.
"""

import dataclasses
import functools
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from .._tensor.matrix import PLANES
from .._tensor.qtensor import QTensor, Transposed
from .reads import ITEM, Parts, reads_of, union

Read = Callable[[], Any]

_LIBRARIES = sys.stdlib_module_names | {"fastq4", "numpy", "torch"}
# Attributes that Python, a PyTorch module or fastq4's Linear reads without the code naming them.
_OPERATORS = "call getattr getitem iter len bool float index add radd mul rmul matmul rmatmul"
_IMPLICIT = frozenset(
    [f"__{name}__" for name in _OPERATORS.split()]
    + ["forward", "_buffers", "_modules", "_parameters", "_weights"]
)
# Types are compared by id, since a metaclass may define `==`.
_ATOMS = frozenset(map(id, (int, float, bool, str, bytes, type(None))))
_PLAIN_DICTS = frozenset(map(id, (dict, OrderedDict, defaultdict)))
_MISSING = object()


class Variable(NamedTuple):
    """A captured variable, attribute or container: how to read it, and what it held."""

    read: Read
    value: Any


class Captures:
    """What one function can reach at this moment."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # Each part that the code names, and what it reads from that part.
        self._parts: dict[str, Parts] = dict.fromkeys(_IMPLICIT)
        self.names: set[str] = set()  # the parts, globals and built-ins that the user's code names
        self.used: set[str] = set()  # see Reads.used
        known = None
        while known != (self._parts, self.names):  # new names may lead to more code and names
            known = self._parts.copy(), self.names.copy()
            self.variables: dict[tuple[int, str], Variable] = {}
            self.containers: dict[int, Variable] = {}  # each value is a tuple of the items
            self.arrays: dict[int, Any] = {}  # NumPy arrays, and other libraries' tensors
            self.constants: list[Any] = []  # NumPy scalars, and the arrays inside QTensors
            self._search(function)

    def _search(self, function: Callable[..., Any]) -> None:
        self._pending: list[tuple[Any, Parts]] = [(function, None)]
        seen: dict[tuple[object, Parts], Any] = {}  # keeps each value, so its id is unique
        while self._pending:
            value, parts = self._pending.pop()
            is_method = type(value) is MethodType  # each look-up makes a new one
            identity = (id(value.__func__), id(value.__self__)) if is_method else id(value)
            if (identity, parts) not in seen:
                seen[identity, parts] = value
                self._visit(value, parts)

    def _visit(self, value: Any, parts: Parts) -> None:
        kind = type(value)
        if issubclass(kind, np.generic):
            self.constants.append(value)
        elif any("__dlpack__" in vars(base) for base in kind.__mro__):
            self.arrays[id(value)] = value
        elif kind is QTensor:
            self.constants += [getattr(value._matrix, plane) for plane in PLANES]
            self.constants += value._columns or ()
        elif kind is Transposed:
            self._follow([value.T])
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is MethodType:
            self._visit_method(value)
        elif kind is BuiltinMethodType:
            self._follow([value.__self__])
        elif kind is functools.partial:
            self._follow([value.func, *value.args, value.keywords])
        elif id(kind) in _PLAIN_DICTS and _are_items(parts):
            for part in parts or ():
                self._add(value, part, functools.partial(value.get, part[1:], _MISSING))
        else:
            if issubclass(kind, list | dict | set | deque | MappingProxyType):
                read = functools.partial(_items_of, value)
                self.containers[id(value)] = container = Variable(read, read())
                self._follow(container.value)
            elif issubclass(kind, tuple):
                self._follow(value)
            elif any(base.__module__ == "collections" for base in kind.__mro__):  # such as UserDict
                self._follow([_dict_of(value)])
            self._visit_object(value, parts)

    def _visit_function(self, function: FunctionType) -> None:
        if "__wrapped__" in vars(function):  # a decorated function, such as a compiled one
            self._follow([vars(function)["__wrapped__"]])
        if _is_library(function.__globals__.get("__name__")):
            return
        code, namespace = function.__code__, function.__globals__
        reads = reads_of(code)
        if not _is_helper_package(namespace):
            self.names |= reads.of_part.keys() | reads.globals
            self.used |= reads.used
        for name, parts in reads.of_part.items():
            self._parts[name] = union(self._parts.get(name, parts), parts)
        self._follow([function.__defaults__, function.__kwdefaults__])
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._add(cell, name, functools.partial(_read_cell, cell), reads.of_variable)
        for name in reads.globals & namespace.keys():
            read = functools.partial(namespace.get, name, _MISSING)
            self._add(namespace, name, read, reads.of_variable)

    def _visit_method(self, method: MethodType) -> None:
        function, parts = method.__func__, None
        self._follow([function])
        if type(function) is FunctionType and function.__code__.co_argcount:
            reads = reads_of(function.__code__)
            if "super" not in reads.globals:  # which takes `self` without naming it
                parts = reads.of_variable.get(function.__code__.co_varnames[0], frozenset())
        self._pending.append((method.__self__, parts))

    def _visit_object(self, value: Any, parts: Parts) -> None:
        kind = type(value)
        if issubclass(kind, ModuleType) and _is_library(_dict_of(value).get("__name__")):
            return
        if str(kind.__module__).startswith("fastq4"):
            if dataclasses.is_dataclass(kind):  # such as a Layer, which is frozen
                self._follow(_dict_of(value).values())
                return
            self._follow(w for w in _dict_of(value).values() if type(w) is QTensor)
        is_class = issubclass(kind, type)
        classes = [
            c for c in (value if is_class else kind).__mro__ if not _is_library(c.__module__)
        ]
        owners = [(c, vars(c)) for c in classes]
        if not is_class:
            owners.append((value, _dict_of(value)))
        names = {name for _, entries in owners for name in list(entries) if type(name) is str}
        if parts is None or "__class__" in parts or "__dict__" in parts:
            is_reflected = {"getattr", "vars", "__dict__"} & self.names
            wanted = {n for n in names if n in self._parts or (is_reflected and n[:2] != "__")}
        else:
            wanted = names & parts
        for name in wanted | (names & _IMPLICIT):
            for owner, entries in owners:  # also where absent: a new entry may shadow the old
                if issubclass(type(owner), threading.local):  # each thread has its own entries
                    self._add(owner, name, functools.partial(_read_attribute, owner, name))
                else:
                    self._add(owner, name, functools.partial(entries.get, name, _MISSING))
            for owner in classes:
                self._visit_member(value, name, vars(owner).get(name))
        if is_class:
            self._follow(vars(c).get("__init__") for c in classes)

    def _visit_member(self, instance: Any, name: str, member: Any) -> None:
        kind = type(member)
        if kind is staticmethod:
            self._follow([member.__func__])
        elif kind is MemberDescriptorType:  # one of __slots__
            self._add(instance, name, functools.partial(getattr, instance, name, _MISSING))
        elif kind is classmethod:
            self._follow([MethodType(member.__func__, instance)])
        elif callable(method := member.fget if kind is property else member):
            self._follow([MethodType(method, instance)])

    def _add(
        self, owner: object, name: str, read: Read, parts_of: dict[str, Parts] | None = None
    ) -> None:
        self.variables[id(owner), name] = variable = Variable(read, read())
        parts = (self._parts if parts_of is None else parts_of).get(name)
        self._follow([variable.value], parts)

    def _follow(self, values: Iterable[Any], parts: Parts = None) -> None:
        self._pending += [(value, parts) for value in values if id(type(value)) not in _ATOMS]


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _is_helper_package(namespace: dict[str, Any]) -> bool:
    """Whether a module is installed and does not use fastq4, like a progress bar. The state that
    such code changes, and the numbers that it computes, are its own."""
    return "-packages" in str(namespace.get("__file__")) and not any(
        value is sys.modules["fastq4"]
        or (type(value) is FunctionType and str(value.__module__).startswith("fastq4"))
        for value in list(namespace.values())
    )


def _are_items(parts: Parts) -> bool:
    return parts is not None and all(part.startswith(ITEM) for part in parts)


def _dict_of(value: Any) -> Any:
    """Like `vars`, but without running a proxy's `__getattribute__`."""
    base = threading.local if issubclass(type(value), threading.local) else object
    try:
        return base.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}


def _read_attribute(value: Any, name: str) -> Any:
    return _dict_of(value).get(name, _MISSING)


def _items_of(container: Any) -> tuple[Any, ...]:
    if type(container) is MappingProxyType:
        return (*container, *container.values())
    if isinstance(container, dict):
        return (*dict.keys(container), *dict.values(container))
    return tuple(container)


def _read_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is unassigned
        return _MISSING
