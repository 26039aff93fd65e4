// The gated activations, for geglu.comp and for a matvec that is fused with it.

// x * sigmoid(z). The exponent is never positive, so it cannot overflow.
float times_sigmoid(float x, float z) {
  const float decay = exp(-abs(z));
  return (z < 0 ? x * decay : x) / (1 + decay);
}

float activate(float x) {
  if (a.activation == 1) // silu
    return times_sigmoid(x, x);
  if (a.activation == 2) // gelu_tanh: (1 + tanh(u)) / 2 = sigmoid(2u)
    return times_sigmoid(x, x * (1.59576912 + 0.0713548163 * x * x));
  return x < 0 ? 0 : x * x; // relu2
}

float gated(float x, float linear) {
  if (a.activation != 4)
    return activate(x) * linear;
  x = x > 7 ? 7 : x; // clamped_swiglu. Unlike min and max, the comparisons keep a NaN.
  return times_sigmoid(x, x * 1.702) * ((linear > 7 ? 7 : linear < -7 ? -7 : linear) + 1);
}
