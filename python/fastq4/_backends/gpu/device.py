"""Lists a GPU back end's devices, selects one, and opens it, once for each process."""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..._core.system import register_at_fork
from . import tuning_file
from .forks import is_forked_on_macos
from .memory import Memory
from .properties import DeviceProperties, Unusable
from .shaders import MetalShaders, Shaders, VulkanShaders
from .tuning import DEFAULTS, Tuning

T = TypeVar("T")

_SHADERS: dict[str, type[MetalShaders | VulkanShaders]] = {
    "metal": MetalShaders,
    "vulkan": VulkanShaders,
}
BACKENDS = tuple(_SHADERS)

_FORK_REMEDY = 'start workers with multiprocessing\'s "spawn" method'
_NO_DEVICE_REMEDY = {
    "metal": "run it where the system exposes a GPU",
    "vulkan": "install the Vulkan loader and the GPU's driver; a container needs both too",
}


class Selection(NamedTuple):
    """A back end's extension module, its devices, and the number of the one to use."""

    native: Any
    devices: list[DeviceProperties]
    number: int

    @property
    def properties(self) -> DeviceProperties:
        return self.devices[self.number]


class Device:
    """An open GPU. Hold `lock` to use its memory, shaders or programs."""

    def __init__(self, backend: str, selection: Selection) -> None:
        self.backend, self.native, self.properties = backend, selection.native, selection.properties
        try:
            self.handle = self.native.open(selection.number)
        except (RuntimeError, MemoryError) as error:
            raise Unusable(str(error), "close other GPU work, or restart, and try again") from None
        self.lock = threading.RLock()
        self.memory = Memory(self.native, self.handle, self.properties)
        self.shaders = self.make_shaders(tuning_for(backend))
        # Weights that have to be uploaded anyway can take the layout of split_rows.py.
        self.splits_rows = backend == "vulkan" and not self.properties.page_bytes
        # The IQ formats' tables. Metal's shaders have their own.
        self.grids: dict[str, list[int]] = self.native.grids() if backend == "vulkan" else {}
        self.single_step_programs: dict[Any, Any] = {}  # for direct calls
        self.passed_self_check: bool | None = None

    def make_shaders(self, tuning: Tuning) -> Shaders:
        return _SHADERS[self.backend](self.native, self.handle, self.properties, tuning)

    def retune(self, tuning: Tuning) -> None:
        """Applies to direct calls and new programs. A program that has run keeps its kernels."""
        with self.lock:
            self.shaders = self.make_shaders(tuning)
            self.single_step_programs.clear()

    def allocated_bytes(self) -> int:
        return int(self.native.allocated_bytes(self.handle))


def _load(backend: str) -> Any:
    if backend == "metal" and is_forked_on_macos():
        raise Unusable("this process was forked, and Metal does not work after that", _FORK_REMEDY)
    try:
        return importlib.import_module(f"fastq4._{backend}")
    except ModuleNotFoundError:
        belongs_here = (backend == "metal") == (sys.platform == "darwin")
        remedy = "Metal needs a Mac, and Vulkan needs Linux or Windows"
        raise Unusable(
            f"this build of fastq4 has no {backend.title()} back end",
            "reinstall fastq4" if belongs_here else remedy,
        ) from None
    except ImportError as error:
        raise Unusable(f"its library does not load: {error}", "reinstall fastq4") from None


def _select(backend: str) -> Selection:
    native = _load(backend)
    try:
        devices = [DeviceProperties(**properties) for properties in native.devices()]
    except (RuntimeError, MemoryError) as error:
        raise Unusable(str(error), _NO_DEVICE_REMEDY[backend]) from None

    variable = f"FASTQ4_{backend.upper()}_DEVICE"
    wanted = os.environ.get(variable, "").strip()
    numbers = [n for n in range(len(devices)) if wanted == str(n)] or [
        n for n, properties in enumerate(devices) if wanted.lower() in properties.name.lower()
    ]
    # A single digit always means a device number, even if a name such as "RTX 4090" contains it.
    if not numbers or (len(wanted) == 1 and wanted.isdecimal() and wanted != str(numbers[0])):
        found = "; ".join(f"{n}: {properties.name}" for n, properties in enumerate(devices))
        reason = f"{variable} is {wanted!r}, but the devices are {found}"
        raise Unusable(reason, "set it to a number or to part of a name")

    def rank(number: int) -> tuple[Any, ...]:
        properties = devices[number]
        return (
            not properties.lacks,
            properties.is_discrete,
            properties.is_hardware,
            properties.working_set_bytes,
        )

    selection = Selection(native, devices, max(numbers, key=rank))
    if selection.properties.lacks:
        raise Unusable(
            f"{selection.properties.name} lacks {selection.properties.lacks}", "update its driver"
        )
    return selection


_known: dict[tuple[str, str], Any] = {}  # each back end's "selection" and "device", and the tunings
_opening = threading.RLock()


def _once(key: tuple[str, str], make: Callable[[], T]) -> T:
    """Calls `make` once, and caches its result or the `Unusable` that it raised."""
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


def find_device(backend: str) -> Selection:
    """Selects a device without opening it, so no driver thread or GPU memory is left behind."""
    return _once((backend, "selection"), lambda: _select(backend))


def open_device(backend: str) -> Device:
    return _once((backend, "device"), lambda: Device(backend, find_device(backend)))


def _stored_tunings() -> tuning_file.Tunings:
    return _once(("any", "tunings"), tuning_file.read)


def tuning_for(backend: str) -> Tuning:
    key = backend, find_device(backend).properties.name
    return _stored_tunings().get(key, DEFAULTS[backend])


def least_auto_work() -> int:
    """Below this, "auto" takes no GPU, whichever there is. Finding it loads no driver."""

    def find() -> int:
        tunings = *DEFAULTS.values(), *_stored_tunings().values()
        return min(tuning.auto_multiply_adds for tuning in tunings)

    return _once(("any", "least work"), find)


def _disable_after_fork() -> None:
    """Drivers do not survive a fork, even one that has only listed its devices."""
    global _opening
    reason = "this process was forked after its parent used the GPU's driver"
    fault = Unusable(reason, _FORK_REMEDY)
    was_opening = not _opening.acquire(blocking=False)
    for backend in BACKENDS:
        if isinstance(_known.get((backend, "selection")), Selection) or was_opening:
            _known[backend, "selection"] = _known[backend, "device"] = fault
    _opening = threading.RLock()


register_at_fork(after_in_child=_disable_after_fork)
