"""The steps that a back end runs, as NamedTuples.

csrc/runtime/primitives.def says what each step computes and what its fields mean. Importing this
module checks that every class has the fields of its C struct, in the same order.
"""

from typing import Any, NamedTuple

from . import _fastq4

Operand = Any  # a NumPy array, a traced value, or None

GROUP = 32  # the number of activations that share one int8 scale
F32, F16, BF16, Q8_HEAD = range(4)  # fq_type
ACTIVATIONS = {"silu": 1, "gelu_tanh": 2, "relu2": 3, "clamped_swiglu": 4}  # fq_activation


class Matrix(NamedTuple):
    """The weights of a step: fq_matrix in csrc/formats/format.h."""

    format: int
    packed: bool
    first_row: int
    rows: int
    cols: int
    row_bytes: int
    group_size: int
    scale_type: int
    data: Operand
    scales: Operand = None
    biases: Operand = None


class Activations(NamedTuple):
    """`floats`, or if that is None, int8 `values` with one of `scales` for each group."""

    floats: Operand
    values: Operand = None
    scales: Operand = None


class Matvec(NamedTuple):
    w: tuple[Matrix, ...]
    y: tuple[Operand, ...]
    x: Activations
    vectors: int
    rounding: int
    gate: int = 0


class ExpertMatvec(NamedTuple):
    w: Matrix
    experts: int
    expert_step: int
    ids: Operand
    slots: int
    slots_per_vector: int
    x: Activations
    y: Operand
    rounding: int


class Vecmat(NamedTuple):
    w: Matrix
    a: Operand
    y: Operand
    vectors: int
    skip_zeros: bool


class Dequantize(NamedTuple):
    w: Matrix
    rows: Operand
    row_count: int
    scale: float
    y: Operand


class GatherColumns(NamedTuple):
    x: Operand
    columns: Operand
    y: Operand
    rows: int
    x_cols: int
    y_cols: int


class QuantizeQ8(NamedTuple):
    x: Operand
    values: Operand
    scales: Operand
    groups: int


class Geglu(NamedTuple):
    gate: Operand
    up: Operand
    y: Operand
    size: int
    activation: int


class Combine(NamedTuple):
    a: Operand
    b: Operand
    y: Operand
    multiply: bool
    shape: tuple[int, ...]
    a_is_broadcast: tuple[bool, ...]
    b_is_broadcast: tuple[bool, ...]


class Scale(NamedTuple):
    x: Operand
    factor: float
    y: Operand
    size: int


class RmsNorm(NamedTuple):
    x: Operand
    weight: Operand
    y: Operand
    rows: int
    cols: int
    eps: float


class Softmax(NamedTuple):
    x: Operand
    y: Operand
    rows: int
    cols: int
    scale: float


class TopK(NamedTuple):
    x: Operand
    values: Operand
    indices: Operand
    rows: int
    cols: int
    k: int


class WeightedSum(NamedTuple):
    x: Operand
    weights: Operand
    y: Operand
    rows: int
    terms: int
    cols: int


class Concatenate(NamedTuple):
    x: tuple[Operand, ...]
    cols: tuple[int, ...]
    y: Operand
    rows: int


class Rope(NamedTuple):
    x: Operand
    positions: Operand
    one_for_each_row: bool
    freq_factors: Operand
    y: Operand
    rows: int
    heads: int
    dim: int
    base: float
    interleaved: bool


class Attention(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    kv_type: int
    position: Operand
    keys: int
    y: Operand
    queries: int
    heads: int
    kv_heads: int
    dim: int
    scale: float
    window: int
    sinks: Operand


class Copy(NamedTuple):
    x: Operand
    from_type: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    y: Operand
    to_type: int
    position: Operand = None
    position_stride: int = 0
    overflowed: Operand = None


Step = tuple[Any, ...]


def _class_for(struct: str) -> type:
    """The class above that mirrors a C struct, such as `RmsNorm` for "rms_norm"."""
    name, fields = struct.title().replace("_", ""), _fastq4.FIELDS[struct]
    found = getattr(globals().get(name), "_fields", None)
    if found != fields:
        problem = "there is none" if found is None else f"it has {found}"
        raise ImportError(
            f"{__name__} needs a NamedTuple {name} with the fields {fields} to match the C struct "
            f"fq_{struct}, but {problem}. If the C source has changed, rebuild the extension."
        )
    mirror: type = globals()[name]
    return mirror


_CLASSES = {struct: _class_for(struct) for struct in _fastq4.FIELDS}

# The fq_primitive value of each class of step.
CODES = {_CLASSES[name]: code for code, name in enumerate(_fastq4.PRIMITIVES)}
