"""Layer: the weights and settings of one transformer layer, with their shapes checked."""

from dataclasses import dataclass

from .._core import _fastq4
from .._core.arrays import Shape
from .._core.checks import choice, integer, number
from .._core.help_text import hide_annotations
from .._core.primitives import ACTIVATIONS
from .._ops.call import Call, begin
from .._ops.elementwise import ROPE_STYLES
from .._ops.weights import Weight
from .composite import OptionalVector, as_operand, check_shape, matrix_shape
from .moe import Experts

_Groups = list[tuple[str, Shape, str]]  # the names of fields, their shape, and its description


@dataclass(frozen=True, kw_only=True, eq=False)
class Layer:
    """The weights and settings of one transformer layer. `full_layer` shows where each is used.

    Matrices are QTensors or float arrays, and the rest are vectors:

        q                                (heads * head_dim, hidden)
        k, v                             (kv_heads * head_dim, hidden)
        o                                (hidden, heads * head_dim)
        gate, up                         (intermediate, hidden)
        down                             (hidden, intermediate)
        q_bias, k_bias, v_bias, o_bias   one value for each row of its matrix
        attn_norm, post_attn_norm        (hidden,)
        ffn_norm, post_ffn_norm          (hidden,)
        q_norm, k_norm                   (head_dim,)
        attn_sub_norm                    (heads * head_dim,)
        attn_sinks                       (heads,)
        ffn_sub_norm                     (intermediate,)
        rope_factors                     (rope_dim / 2,)

    `experts` is an `Experts`, which takes the place of `gate`, `up` and `down`.
    A norm or bias that is `None` is skipped. Norm weights multiply as given, without adding 1.
    The settings mean what they do in `rms_norm`, `geglu`, `causal_attention` and `rope`.

    RoPE rotates the first `rope_dim` elements of each head: all by default, and none if it is 0.
    It multiplies those by `rope_amplitude`. The query at position `p` is also multiplied by
    `1 + temperature_scale * log(1 + p // temperature_length)`, as in Ministral 3.
    """

    q: Weight
    k: Weight
    v: Weight
    o: Weight
    gate: Weight | None = None
    up: Weight | None = None
    down: Weight | None = None
    experts: Experts | None = None
    heads: int
    kv_heads: int
    q_bias: OptionalVector = None
    k_bias: OptionalVector = None
    v_bias: OptionalVector = None
    o_bias: OptionalVector = None
    attn_norm: OptionalVector = None
    q_norm: OptionalVector = None
    k_norm: OptionalVector = None
    attn_sub_norm: OptionalVector = None
    post_attn_norm: OptionalVector = None
    ffn_norm: OptionalVector = None
    ffn_sub_norm: OptionalVector = None
    post_ffn_norm: OptionalVector = None
    eps: float = 1e-6
    activation: str = "silu"
    attn_scale: float | None = None
    window: int | None = None
    attn_sinks: OptionalVector = None
    rope_base: float = 10000.0
    rope_style: str = "half"
    rope_factors: OptionalVector = None
    rope_dim: int | None = None
    rope_amplitude: float = 1.0
    temperature_scale: float = 0.0
    temperature_length: int = 8192

    def __post_init__(self) -> None:
        call, fields = begin("Layer", None), vars(self)
        for name in ("heads", "kv_heads", "temperature_length"):
            fields[name] = integer("Layer", name, fields[name], 1)
        if self.window is not None:
            fields["window"] = integer("Layer", "window", self.window, 1)
        fields["eps"] = number("Layer", "eps", self.eps, least=0)
        fields["rope_base"] = number("Layer", "rope_base", self.rope_base, least=1)
        if self.attn_scale is not None:
            fields["attn_scale"] = number("Layer", "attn_scale", self.attn_scale)
        if self.rope_dim is not None:
            fields["rope_dim"] = integer("Layer", "rope_dim", self.rope_dim, 0)
        for name in ("rope_amplitude", "temperature_scale"):
            fields[name] = number("Layer", name, fields[name])
        choice("Layer", "activation", self.activation, ACTIVATIONS)
        choice("Layer", "rope_style", self.rope_style, ROPE_STYLES)

        fields["q"] = as_operand(call, "q", self.q)
        for name, (shape, meaning) in self._shapes(call).items():
            if fields[name] is not None or len(shape) == 2:
                fields[name] = as_operand(call, name, fields[name])
                check_shape(call, name, fields[name], shape, meaning)

    def _shapes(self, call: Call) -> dict[str, tuple[Shape, str]]:
        """The shape that each field must have, given `q`, and its description."""
        q_width, hidden = matrix_shape(call, "q", self.q)
        dim, remainder = divmod(q_width, self.heads)
        if remainder or dim % 2 or not dim:
            raise call.error(f"q has {q_width} rows, which are not {self.heads} heads of even size")
        if dim > _fastq4.MAX_HEAD_DIM:
            raise call.error(f"the head size is {dim}, but the most is {_fastq4.MAX_HEAD_DIM}")
        if self.heads % self.kv_heads:
            raise call.error(
                f"heads ({self.heads}) is not a multiple of kv_heads ({self.kv_heads})"
            )
        rope_dim = dim if self.rope_dim is None else self.rope_dim
        if rope_dim % 2 or rope_dim > dim:
            raise call.error(f"rope_dim must be even and at most {dim}, not {rope_dim}")
        kv_width = self.kv_heads * dim
        groups: _Groups = [
            ("k v", (kv_width, hidden), "(kv_heads * head_dim, hidden)"),
            ("o", (hidden, q_width), "(hidden, heads * head_dim)"),
            *self._ffn_shapes(call, hidden),
            ("q_bias attn_sub_norm", (q_width,), "(heads * head_dim,)"),
            ("k_bias v_bias", (kv_width,), "(kv_heads * head_dim,)"),
            ("o_bias attn_norm post_attn_norm ffn_norm post_ffn_norm", (hidden,), "(hidden,)"),
            ("q_norm k_norm", (dim,), "(head_dim,)"),
            ("attn_sinks", (self.heads,), "(heads,)"),
            ("rope_factors", (rope_dim // 2,), "(rope_dim / 2,)"),
        ]
        return {name: (shape, why) for names, shape, why in groups for name in names.split()}

    def _ffn_shapes(self, call: Call, hidden: int) -> _Groups:
        """Also checks that there is one kind of feed-forward network."""
        fields, matrices = vars(self), ("gate", "up", "down")
        if self.experts is None:
            if missing := [name for name in matrices if fields[name] is None]:
                raise TypeError(
                    f"Layer: {missing[0]} is missing; give gate, up and down, or experts"
                )
            fields["gate"] = as_operand(call, "gate", self.gate)
            inner = matrix_shape(call, "gate", self.gate)[0]
            return [
                ("gate up", (inner, hidden), "(intermediate, hidden)"),
                ("down", (hidden, inner), "(hidden, intermediate)"),
                ("ffn_sub_norm", (inner,), "(intermediate,)"),
            ]
        if not isinstance(self.experts, Experts):
            kind = type(self.experts).__name__
            raise TypeError(f"Layer: experts must be a fastq4.Experts, not {kind}")
        if given := [name for name in (*matrices, "ffn_sub_norm") if fields[name] is not None]:
            raise TypeError(f"Layer: {given[0]} cannot be given together with experts")
        if self.activation not in (Layer.activation, self.experts.activation):
            raise call.error(
                f"activation is {self.activation!r}, but experts has {self.experts.activation!r}"
            )
        if (width := matrix_shape(call, "experts.router", self.experts.router)[1]) != hidden:
            raise call.error(f"experts has a hidden size of {width}, but q has {hidden} columns")
        return []


hide_annotations(Layer.__init__)
