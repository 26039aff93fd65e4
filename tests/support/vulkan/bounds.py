"""Shows the validation layer each read or write beyond an operand.

Lavapipe returns zeros for such a read. The layer's GPU-assisted mode reports it, but only beyond a
whole buffer. So here each launch runs alone, on copies of its operands in buffers of their size.
"""

import ctypes

import numpy as np

ENVIRONMENT = {"VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_GPU_ASSISTED_EXT"}


def _bytes_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Isolating:
    """Stands in for the module fastq4._vulkan, on a device whose memory the CPU can map."""

    class Commands(list):
        def add(self, *launch):
            self.append(launch)

    def __init__(self, native):
        self._native, self._addresses = native, {}

    def __getattr__(self, name):
        return getattr(self._native, name)

    def release(self):
        self._addresses.clear()

    def allocate(self, *arguments):
        buffer, self._addresses[buffer] = self._native.allocate(*arguments)
        return buffer, self._addresses[buffer]

    def wrap(self, device, pages, size):
        buffer = self._native.wrap(device, pages, size)
        self._addresses[buffer] = pages
        return buffer

    def Recording(self, commands, views, transfer_in, transfer_out, is_timed):
        assert transfer_in is None and transfer_out is None
        return _Recording(
            self._native, commands, [self._addresses[b] + at for b, at in views], is_timed
        )


class _Recording:
    def __init__(self, native, commands, addresses, is_timed):
        self._native, self._commands, self._addresses = native, commands, addresses
        self._times = [1] * (len(commands) + 2) * is_timed

    def run(self, device):
        for *launch, ranges in self._commands:
            views, copies = [], []
            for index, offset, size in ranges:
                address = self._addresses[index] + offset
                buffer, contents = self._native.allocate(device, address % 16 + max(size, 1), False)
                views.append((buffer, address % 16))
                original, copy = _bytes_at(address, size), _bytes_at(contents + address % 16, size)
                copy[:] = original
                copies.append((original, original.copy(), copy))
            alone = self._native.Commands()
            alone.add(*launch, [(i, 0, size) for i, (*_, size) in enumerate(ranges)])
            self._native.Recording(alone, views, None, None, False).run(device)
            for original, before, copy in copies:
                original[copy != before] = copy[copy != before]
        return self._times
