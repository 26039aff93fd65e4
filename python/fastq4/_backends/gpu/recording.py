"""Binds a plan to device buffers, and runs it: copy the inputs in, submit, copy the results out."""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._core.arrays import Array
from ..._tensor.kv_state import DeviceCopy, add_copy, find_copy
from ..profiler import Timing
from .device import Device
from .memory import BufferView, Memory, address_of
from .plan import SCRATCH, Placement, Plan, Resource, Usage
from .split_rows import SplitRows
from .staging import Staging


class _CopiedCache(NamedTuple):
    """A slot whose array is a cache, or a view of one, that the device has its own copy of."""

    slot: int
    copy: DeviceCopy
    is_view: bool
    needed_bytes: int  # how much of the copy must be valid, if the program does not append to it


class Recording:
    """A plan with a buffer for each resource, which can be run any number of times.

    It holds no reference to the caller's arrays, so caching it does not keep them alive.
    """

    def __init__(
        self,
        device: Device,
        plan_for: Callable[[Placement], Plan],
        slots: list[Any],
        is_timed: bool,
        parts: int,
    ) -> None:
        self._is_timed = is_timed
        self._copied_caches: list[_CopiedCache] = []
        views, placement = self._bind_resident(device, plan_for(Placement()), slots)
        plan = plan_for(placement._replace(parts=parts))
        self._launches, self._appends = plan.launches, plan.appends
        self.variants = plan.shaders.keys_of(launch.pipeline for launch in plan.launches)
        self._own_arrays = plan.own_arrays[::-1]  # so that negative slots index them
        staging = Staging(device.memory, plan, views)
        self.scratch_bytes, self._inputs = staging.size, staging.inputs
        self._results = [result for result in staging.results if result.slot > 0]
        addresses = {result.slot: result.host_address for result in reversed(staging.results)}
        self._readbacks = [addresses[append.readback[0]] for append in plan.appends]

        native, (transfers, *more) = device.native, staging.transfers
        commands, buffers = _bind_commands(native, plan, views, staging)
        self._native = native.Recording(commands, buffers, *transfers, is_timed)
        self._more_in, self._more_out = (
            [native.Recording(native.Commands(), [], t[i], None, False) for t in more if t[i]]
            for i in (0, 1)
        )

    def _bind_resident(
        self, device: Device, plan: Plan, slots: list[Any]
    ) -> tuple[dict[Resource, BufferView], Placement]:
        """Gives weights and caches their buffers: the arrays' own pages, or a device copy."""
        arguments = [
            (resource, usage, slots[resource[0]])
            for resource, usage in plan.usages.items()
            if resource[0] > 0
        ]
        caches = [(usage, array) for _, usage, array in arguments if usage.is_appended]
        for usage, storage in caches:
            if not (find_copy(storage, device) or _resident_view(device.memory, storage, usage)):
                add_copy(storage, device, device.memory.allocate(0, storage.nbytes))
        appended = {id(storage) for _, storage in caches}

        views: dict[Resource, BufferView] = {}
        for resource, usage, array in arguments:
            # A view of a cache cannot be staged, since it must show what this program appends.
            if not (usage.is_resident or id(array.base) in appended):
                continue
            storage = array if find_copy(array, device) else array.base
            if isinstance(rows := resource[1], SplitRows):
                upload = functools.partial(_upload_split, device.memory, array, rows)
                views[resource] = device.memory.cached_for(array, rows, upload)
            elif copy := find_copy(storage, device):
                offset = address_of(array) - address_of(storage)
                views[resource] = BufferView(copy.view.buffer, offset, None)
                needed = 0 if usage.is_written else offset + usage.high
                is_view = storage is not array
                self._copied_caches.append(_CopiedCache(resource[0], copy, is_view, needed))
            elif view := _resident_view(device.memory, array, usage):
                views[resource] = view
        return views, Placement(
            misalignments=tuple((r, v.offset % 16) for r, v in views.items() if v.offset % 16),
            reads_back_appends=any(find_copy(storage, device) for _, storage in caches),
            has_aliases=any(id(array.base) in appended for *_, array in arguments),
        )

    def run(self, device: Device, slots: list[Any]) -> list[Timing]:
        """If the device fails, the caller's arrays are unchanged, except a cache's unused rows."""
        slots = slots + self._own_arrays
        start, uploaded = time.perf_counter_ns(), device.memory.uploaded_bytes
        append_offsets = [read_int64(slots, *a.position) * a.row_bytes for a in self._appends]
        valid_after_run = self._upload_stale_rows(device.memory, slots, append_offsets)
        for slot, low, size, address in self._inputs:
            ctypes.memmove(address, address_of(slots[slot]) + low, size)
        for transfer in self._more_in:
            transfer.run(device.handle)
        ns_in = time.perf_counter_ns() - start

        ns = self._native.run(device.handle) if self._launches else [0, 0] * self._is_timed

        start = time.perf_counter_ns()
        for transfer in self._more_out:
            transfer.run(device.handle)
        for slot, low, size, address in self._results:
            ctypes.memmove(address_of(slots[slot]) + low, address, size)
        for append, offset, rows in zip(
            self._appends, append_offsets, self._readbacks, strict=True
        ):
            ctypes.memmove(address_of(slots[append.slot]) + offset, rows, append.size)
        for copy, size in valid_after_run:
            copy.valid_bytes = max(copy.valid_bytes, size)
        if not ns:
            return []
        bytes_in = device.memory.uploaded_bytes - uploaded + sum(s.size for s in self._inputs)
        bytes_out = sum(s.size for s in self._results) + sum(a.size for a in self._appends)
        ns_out = ns[-1] + time.perf_counter_ns() - start
        return [
            ("transfer/in", ns_in + ns[0], bytes_in),
            *((k.name, t, k.moved_bytes) for k, t in zip(self._launches, ns[1:-1], strict=True)),
            ("transfer/out", ns_out, bytes_out),
        ]

    def _upload_stale_rows(
        self, memory: Memory, slots: list[Any], append_offsets: list[int]
    ) -> list[tuple[DeviceCopy, int]]:
        """Uploads the rows that another back end appended to the caches.

        Returns each device copy with the number of its bytes that will be valid after the run.
        """
        written: dict[int, tuple[int, int]] = {}  # by slot, the range that this run appends
        for append, offset in zip(self._appends, append_offsets, strict=True):
            written[append.slot] = written.get(append.slot, (offset,))[0], offset + append.size
        valid_after_run = []
        for slot, copy, is_view, needed in self._copied_caches:
            first, end = written.get(slot, (needed, needed))
            if copy.valid_bytes < first:
                storage = slots[slot].base if is_view else slots[slot]
                memory.upload(copy.view, storage, copy.valid_bytes, first)
            valid_after_run.append((copy, end))
        return valid_after_run


def _bind_commands(
    native: Any, plan: Plan, resident: dict[Resource, BufferView], staging: Staging
) -> tuple[Any, list[tuple[Any, int]]]:
    """The plan's launches, and the buffer and offset for each index that their operands use."""

    def place_of(resource: Resource, offset: int = 0) -> tuple[Any, int]:
        return (resident.get(resource) or staging.view_of(resource, offset))[:2]

    if not staging.is_cut:
        return plan.commands, [place_of(resource) for resource in plan.resources]
    commands, places = native.Commands(), [place_of(SCRATCH)]
    for launch in plan.launches:  # A resource is in several buffers, so each operand gets an index.
        ranges = [
            (len(places) + i, b.offset, b.size) if b.size else (0, 0, 0)
            for i, b in enumerate(launch.operands)
        ]
        places += [place_of(b.resource, b.offset) for b in launch.operands]
        launch.add_to(commands, ranges)
    return commands, places


def read_int64(slots: list[Any], slot: int, offset: int) -> int:
    return ctypes.c_int64.from_address(address_of(slots[slot]) + offset).value


def _resident_view(memory: Memory, array: Array, usage: Usage) -> BufferView | None:
    """None if the device cannot wrap the array, and the array may change between runs."""
    key = usage.low, usage.high, usage.is_constant
    return memory.cached_for(array, key, functools.partial(_wrap_or_upload, memory, array, usage))


def _wrap_or_upload(memory: Memory, array: Array, usage: Usage) -> BufferView | None:
    start = time.perf_counter_ns()
    view = memory.wrap(array, usage.low, usage.high)
    if usage.is_constant:
        if view is None:
            view = memory.allocate(usage.low, usage.high)
            memory.upload(view, array, usage.low, usage.high)
        memory.upload_ns += time.perf_counter_ns() - start
    return view


def _upload_split(memory: Memory, array: Array, rows: SplitRows) -> BufferView:
    start = time.perf_counter_ns()
    view = rows.upload(memory, array)
    memory.upload_ns += time.perf_counter_ns() - start
    return view
