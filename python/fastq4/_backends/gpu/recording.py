"""A plan with a place on the device for each array: one command buffer, to run again and again."""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._core.arrays import Array
from ..._tensor.kv_state import DeviceCopy, add_copy, find_copy
from ..profiler import Timing
from .device import Device
from .memory import Memory, Place, address_of
from .plan import SCRATCH, Layout, Part, Plan, Use, aligned


class _Staged(NamedTuple):
    """Bytes of an array that are copied on each run, to or from `address`."""

    slot: int
    low: int
    size: int
    address: int


class _Mirrored(NamedTuple):
    """An array that is in the device's copy of a cache, and how much of the cache it needs."""

    slot: int
    copy: DeviceCopy
    is_view: bool
    needed_bytes: int


class Recording:
    """It refers to none of the caller's arrays, so that it can go when they do."""

    def __init__(
        self, device: Device, plan_for: Callable[[Layout], Plan], slots: list[Any], is_timed: bool
    ) -> None:
        self._is_timed = is_timed
        self._mirrored: list[_Mirrored] = []
        places, layout = self._place_lasting(device, plan_for(Layout()), slots)
        plan = plan_for(layout)
        self._launches, self._appends, self._own = plan.launches, plan.appends, plan.own[::-1]
        transfers = self._place_the_rest(device.memory, plan, places)
        bound = [places[part][:2] for part in plan.parts]
        self._native = device.native.Recording(plan.commands, bound, *transfers, is_timed)

    def _place_lasting(
        self, device: Device, plan: Plan, slots: list[Any]
    ) -> tuple[dict[Part, Place], Layout]:
        """Weights and caches, which are bound where they are, or else uploaded once."""
        given = [(part, use, slots[part[0]]) for part, use in plan.uses.items() if part[0] > 0]
        caches = [(use, array) for _, use, array in given if use.is_appended]
        for use, storage in caches:
            if not (find_copy(storage, device) or _lasting(device.memory, storage, use)):
                add_copy(storage, device, device.memory.allocate(0, storage.nbytes))
        appended = {id(storage) for _, storage in caches}

        places: dict[Part, Place] = {}
        for part, use, array in given:
            # A copy of a cache's rows would miss what the program appends.
            if not (use.is_lasting or id(array.base) in appended):
                continue
            storage = array if find_copy(array, device) else array.base
            if copy := find_copy(storage, device):
                offset = address_of(array) - address_of(storage)
                places[part] = Place(copy.place.buffer, offset, None)
                needed = 0 if use.is_written else offset + use.high
                self._mirrored.append(_Mirrored(part[0], copy, storage is not array, needed))
            elif place := _lasting(device.memory, array, use):
                places[part] = place
        shifts = tuple((part, p.offset % 16) for part, p in places.items() if p.offset % 16)
        copies_caches = any(find_copy(storage, device) for _, storage in caches)
        has_aliases = any(id(array.base) in appended for *_, array in given)
        return places, Layout(shifts, copies_caches, has_aliases)

    def _place_the_rest(self, memory: Memory, plan: Plan, places: dict[Part, Place]) -> list[Any]:
        """In scratch: inputs, then results, so that each transfer is one range. Returns those."""
        rest = [(part, use) for part, use in plan.uses.items() if part not in places]
        rest.sort(key=lambda item: (item[1].is_written, not item[1].needs_contents))
        offsets, size = {}, plan.scratch_bytes
        for part, use in rest:
            offsets[part] = aligned(size - use.low)
            size = offsets[part] + use.high
        self.scratch_bytes = size
        scratch = places[SCRATCH] = window = memory.scratch(size)
        if scratch.address is None:
            staging, skipped = memory.staging(size - plan.scratch_bytes + 1), plan.scratch_bytes
            window = Place(staging.buffer, -skipped, (staging.address or 0) - skipped)
        base = window.address or 0

        self._inputs: list[_Staged] = []
        self._results: list[_Staged] = []
        for part, use in rest:
            places[part] = Place(scratch.buffer, offsets[part], None)
            staged = _Staged(part[0], use.low, use.high - use.low, base + offsets[part] + use.low)
            self._inputs += [staged] * use.needs_contents
            self._results += [staged] * use.is_written

        def transfer(staged: list[_Staged], source: Place, to: Place) -> Any:
            if window is scratch or not staged:
                return None
            first, end = staged[0].address - base, staged[-1].address + staged[-1].size - base
            return (
                (source.buffer, source.offset + first),
                (to.buffer, to.offset + first),
                end - first,
            )

        results = self._results
        self._results = [staged for staged in results if staged.slot > 0]
        self._echoes = [base + offsets[append.echo] for append in plan.appends]
        return [transfer(self._inputs, window, scratch), transfer(results, scratch, window)]

    def run(self, device: Device, slots: list[Any]) -> list[Timing]:
        """Nothing of the caller's is written unless it succeeds, but for a cache's unused rows."""
        slots = slots + self._own
        start, uploaded = time.perf_counter_ns(), device.memory.uploaded_bytes
        rows_at = [_read_integer(slots, *a.position) * a.row_bytes for a in self._appends]
        current = self._update_caches(device.memory, slots, rows_at)
        for slot, low, size, address in self._inputs:
            ctypes.memmove(address, address_of(slots[slot]) + low, size)
        ns_in = time.perf_counter_ns() - start

        ns = self._native.run(device.handle) if self._launches else [0, 0] * self._is_timed

        start = time.perf_counter_ns()
        for slot, low, size, address in self._results:
            ctypes.memmove(address_of(slots[slot]) + low, address, size)
        for append, at, echo in zip(self._appends, rows_at, self._echoes, strict=True):
            ctypes.memmove(address_of(slots[append.slot]) + at, echo, append.size)
        for copy, size in current:
            copy.valid_bytes = max(copy.valid_bytes, size)
        if not ns:
            return []
        bytes_in = device.memory.uploaded_bytes - uploaded + sum(s.size for s in self._inputs)
        bytes_out = sum(s.size for s in self._results) + sum(a.size for a in self._appends)
        ns_out = ns[-1] + time.perf_counter_ns() - start
        return [
            ("transfer/in", ns_in + ns[0], bytes_in),
            *((name, t, size) for (name, size), t in zip(self._launches, ns[1:-1], strict=True)),
            ("transfer/out", ns_out, bytes_out),
        ]

    def _update_caches(
        self, memory: Memory, slots: list[Any], rows_at: list[int]
    ) -> list[tuple[DeviceCopy, int]]:
        """Uploads what was appended elsewhere. Returns what will be current after the run."""
        written: dict[int, tuple[int, int]] = {}
        for append, at in zip(self._appends, rows_at, strict=True):
            written[append.slot] = written.get(append.slot, (at,))[0], at + append.size
        current = []
        for slot, copy, is_view, needed in self._mirrored:
            first, end = written.get(slot, (needed, needed))
            if copy.valid_bytes < first:
                storage = slots[slot].base if is_view else slots[slot]
                memory.upload(copy.place, storage, copy.valid_bytes, first)
            current.append((copy, end))
        return current


def _read_integer(slots: list[Any], slot: int, offset: int) -> int:
    return ctypes.c_int64.from_address(address_of(slots[slot]) + offset).value


def _lasting(memory: Memory, array: Array, use: Use) -> Place | None:
    key = use.low, use.high, use.is_constant
    return memory.kept_with(array, key, functools.partial(_place, memory, array, use))


def _place(memory: Memory, array: Array, use: Use) -> Place | None:
    start = time.perf_counter_ns()
    place = memory.wrap(array, use.low, use.high)
    if place is None and use.is_constant:
        place = memory.allocate(use.low, use.high)
        memory.upload(place, array, use.low, use.high)
    memory.upload_ns += (time.perf_counter_ns() - start) * use.is_constant
    return place
