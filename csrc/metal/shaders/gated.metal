// The gated activations, for `geglu` and for a matvec that is fused with it.

// x * sigmoid(z). The exponent is never positive, so it cannot overflow.
inline float times_sigmoid(float x, float z) {
  float decay = exp(-fabs(z));
  return (z < 0 ? x * decay : x) / (1 + decay);
}

inline float activate(uint activation, float x) {
  if (activation == 1) // silu
    return times_sigmoid(x, x);
  if (activation == 2) // gelu_tanh: (1 + tanh(u)) / 2 = sigmoid(2u)
    return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
  return x < 0 ? 0 : x * x; // relu2
}

inline float gated(uint activation, float gate, float up) {
  if (activation != 4)
    return activate(activation, gate) * up;
  gate = gate > 7 ? 7 : gate; // clamped_swiglu. Unlike min and max, the comparisons keep a NaN.
  return times_sigmoid(gate, gate * 1.702f) * ((up > 7 ? 7 : up < -7 ? -7 : up) + 1);
}
