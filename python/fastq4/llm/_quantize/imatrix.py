"""Reads llama.cpp's importance matrix: a GGUF file, or the older binary file."""

import struct
from pathlib import Path

import numpy as np

from ... import load
from ..._core.arrays import Array
from ..._files.errors import file_error, quoted
from ..._files.signatures import GGUF_MAGIC
from .source import GGUF_EXPERTS, FloatModel, Slot

_SUMS = ".in_sum2"
_MOST_ENTRIES, _MOST_NAME_BYTES = 1 << 16, 256
_OUTSIDE_LAYERS = ("output.weight", "token_embd.weight")
_POOLED = 0.02  # this share of the median expert's sums steadies an expert that got few tokens


def read_imatrix(path: Path, model: FloatModel) -> dict[Slot, Array]:
    """The squares of each matrix's inputs, as `(experts or 1, cols)`. The head often has none."""
    with path.open("rb") as stream:
        is_gguf = stream.read(len(GGUF_MAGIC)) == GGUF_MAGIC
    sums = _read_gguf(path) if is_gguf else _read_legacy(path)
    slots = {f"{slot.name}.weight": slot for slot in model.slots}

    def mismatch(cause: str) -> ValueError:
        return ValueError(f"{path} is an importance matrix for another model: {cause}")

    for name, values in sums.items():
        if name.endswith(f".{GGUF_EXPERTS.router}.weight") and model.config.mixture:
            continue
        if name not in slots and name not in _OUTSIDE_LAYERS:
            raise mismatch(f"{model.path} has no matrix {quoted(name)}")
        slot = slots.get(name, model.head)
        if values.size != (inputs := slot.cols * (slot.experts or 1)):
            raise mismatch(f"it has {values.size} values for {name}, which has {inputs} inputs")
        if not (np.isfinite(values) & (values >= 0)).all():
            raise file_error(path, f"the values for {name} are not all finite and at least 0")
    for name, slot in slots.items():
        if slot.layer is not None and name not in sums:
            raise mismatch(f"it has nothing for {name}")
    return {slot: _by_expert(slot, sums[name]) for name, slot in slots.items() if name in sums}


def _by_expert(slot: Slot, sums: Array) -> Array:
    sums = sums.reshape(-1, slot.cols)
    return sums + _POOLED * np.median(sums, axis=0) if slot.experts else sums


def _read_gguf(path: Path) -> dict[str, Array]:
    file = load(path)
    found = ((name.removesuffix(_SUMS), file[name]) for name in file if name.endswith(_SUMS))
    sums = {name: values for name, values in found if isinstance(values, np.ndarray)}
    if not sums:
        raise file_error(path, f"not an importance matrix: it has no float tensors named *{_SUMS}")
    return sums


def _read_legacy(path: Path) -> dict[str, Array]:
    """A count, and for each entry: its name's length, its name, two counts and its floats."""
    size, sums = path.stat().st_size, {}
    with path.open("rb") as stream:

        def read(count: int, most: int = size) -> bytes:
            if not 0 < count <= min(most, size - stream.tell()):
                raise file_error(path, "not an importance matrix, or one that is cut off")
            return stream.read(count)

        def integer() -> int:
            return int(struct.unpack("<i", read(4))[0])

        if not 0 < (entries := integer()) <= _MOST_ENTRIES:
            raise file_error(path, "not an importance matrix")
        for _ in range(entries):
            name = read(integer(), _MOST_NAME_BYTES).decode(errors="replace")
            integer()  # how many batches were summed, which only scales the values
            sums[name] = np.frombuffer(read(4 * integer()), "<f4")
    return sums
