// Measures a row for RMS norm. The including file defines `input_at`, which reads the row.

const uint NO_NORM = 0, PLAIN_NORM = 1, WEIGHTED_NORM = 2;

float input_at(uint i);

// Returns two factors, for `normed_at`. The first scales the largest magnitude to about 1, so that
// the squares can neither overflow nor all underflow. Every thread must call it.
vec2 measure(uint norm, uint cols, float sqrt_eps) {
  if (norm == NO_NORM)
    return vec2(1);
  float max_abs = sqrt_eps;
  for (uint i = TID; i < cols; i += WORKGROUP_SIZE)
    max_abs = max(max_abs, abs(input_at(i)));
  const uint exponent = floatBitsToUint(workgroup_max(vec4(max_abs)).x) >> 23 & 255;
  const float prescale = uintBitsToFloat(254 - min(exponent, 253) << 23); // 2^-exponent: exact

  precise float squares = 0;
  for (uint i = TID; i < cols; i += WORKGROUP_SIZE) {
    const float value = input_at(i) * prescale;
    squares += value * value;
  }
  const float scaled_eps = sqrt_eps * prescale;
  precise const float mean = workgroup_sum(vec4(squares)).x / float(cols) + scaled_eps * scaled_eps;
  return vec2(prescale, mean == 0 ? 0 : inversesqrt(mean));
}

float normed_at(uint i, uint norm, vec2 factors, float weight) {
  precise const float value = input_at(i), normed = value * factors.x * factors.y * weight;
  return norm == NO_NORM ? value : normed;
}
