"""Finds each back end's devices, chooses one, and opens it."""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .facts import Facts, Unusable
from .memory import Memory
from .shaders import MetalShaders, VulkanShaders

T = TypeVar("T")

_SHADERS = {"metal": MetalShaders, "vulkan": VulkanShaders}
BACKENDS = tuple(_SHADERS)

_NO_DEVICE = {
    "metal": "run it where the system exposes a GPU",
    "vulkan": "install the Vulkan loader and the GPU's driver; a container needs both too",
}


class Choice(NamedTuple):
    """The device that a back end uses, among those that it found."""

    native: Any
    devices: list[Facts]
    number: int

    @property
    def facts(self) -> Facts:
        return self.devices[self.number]


class Device:
    """Everything but `facts` is for the thread that holds `lock`."""

    def __init__(self, backend: str, choice: Choice) -> None:
        self.backend, self.native, self.facts = backend, choice.native, choice.facts
        try:
            self.handle = self.native.open(choice.number)
        except (RuntimeError, MemoryError) as error:
            raise Unusable(str(error), "close other GPU work, or restart, and try again") from None
        self.lock = threading.RLock()
        self.memory = Memory(self.native, self.handle, self.facts)
        self.shaders = _SHADERS[backend](self.native, self.handle, self.facts)
        self.single_steps: dict[Any, Any] = {}  # the programs of direct calls
        self.passed_self_check: bool | None = None

    def allocated_bytes(self) -> int:
        return int(self.native.allocated_bytes(self.handle))


def _load(backend: str) -> Any:
    try:
        return importlib.import_module(f"fastq4._{backend}")
    except ModuleNotFoundError:
        belongs_here = (backend == "metal") == (sys.platform == "darwin")
        remedy = "Metal needs a Mac, and Vulkan needs Linux"
        raise Unusable(
            f"this build of fastq4 has no {backend.title()} back end",
            "reinstall fastq4" if belongs_here else remedy,
        ) from None
    except ImportError as error:
        raise Unusable(f"its library does not load: {error}", "reinstall fastq4") from None


def _choose(backend: str) -> Choice:
    native = _load(backend)
    try:
        devices = [Facts(**facts) for facts in native.devices()]
    except (RuntimeError, MemoryError) as error:
        raise Unusable(str(error), _NO_DEVICE[backend]) from None

    variable = f"FASTQ4_{backend.upper()}_DEVICE"
    wanted = os.environ.get(variable, "").strip()
    numbers = [n for n in range(len(devices)) if wanted == str(n)] or [
        n for n, facts in enumerate(devices) if wanted.lower() in facts.name.lower()
    ]
    # A single digit is a number, though a name such as "RTX 4090" may hold it too.
    if not numbers or (len(wanted) == 1 and wanted.isdecimal() and wanted != str(numbers[0])):
        found = "; ".join(f"{n}: {facts.name}" for n, facts in enumerate(devices))
        reason = f"{variable} is {wanted!r}, but the devices are {found}"
        raise Unusable(reason, "set it to a number or to part of a name")

    def merit(number: int) -> tuple[Any, ...]:
        facts = devices[number]
        return not facts.lacks, facts.is_discrete, facts.is_hardware, facts.working_set_bytes

    choice = Choice(native, devices, max(numbers, key=merit))
    if choice.facts.lacks:
        raise Unusable(f"{choice.facts.name} lacks {choice.facts.lacks}", "update its driver")
    return choice


_known: dict[tuple[str, str], Any] = {}  # by back end, its "choice" and its "device"
_opening = threading.RLock()


def _once(key: tuple[str, str], make: Callable[[], T]) -> T:
    """The answer is kept, even if it is Unusable."""
    if key not in _known:
        with _opening:
            try:
                if key not in _known:
                    _known[key] = make()
            except Unusable as fault:
                _known[key] = Unusable(fault.reason, fault.remedy)
    found = _known[key]
    if isinstance(found, Unusable):
        raise Unusable(found.reason, found.remedy)
    return found


def find_device(backend: str) -> Choice:
    """Opens nothing, so it leaves no thread or GPU memory behind."""
    return _once((backend, "choice"), lambda: _choose(backend))


def open_device(backend: str) -> Device:
    return _once((backend, "device"), lambda: Device(backend, find_device(backend)))


def _disown_devices() -> None:
    """A driver that only listed its devices may not survive a fork either."""
    global _opening
    reason = "this process was forked after its parent used the GPU's driver"
    fault = Unusable(reason, 'start workers with multiprocessing\'s "spawn" method')
    was_opening = not _opening.acquire(blocking=False)
    for backend in BACKENDS:
        if isinstance(_known.get((backend, "choice")), Choice) or was_opening:
            _known[backend, "choice"] = _known[backend, "device"] = fault
    _opening = threading.RLock()


os.register_at_fork(after_in_child=_disown_devices)
