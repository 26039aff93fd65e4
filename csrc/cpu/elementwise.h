/* Kernels that stream through their data: activation functions, norms, RoPE and conversions.
 *
 *   for each LANES elements, and then once for the remainder, padded with zeros
 *     y[i : i + n] = f(x[i : i + n])
 *
 * The remainder uses the same instructions, so an element's bits do not depend on its position. */
#pragma once

/* Runs `statement` over `count` elements, one register at a time. The statement sees the first
 * index as `i` and the number of elements as `n`. */
#define FOR_EACH_REGISTER(count, statement)                                                        \
  do {                                                                                             \
    int64_t i = 0;                                                                                 \
    for (const int64_t n = LANES; i + LANES <= (count); i += LANES)                                \
      statement;                                                                                   \
    const int64_t n = (count) - i;                                                                 \
    if (n > 0)                                                                                     \
      statement;                                                                                   \
  } while (0)

/* x * sigmoid(z), computed from exp(-|z|), which cannot overflow. */
INLINE vf times_sigmoid(vf x, vf z) {
  vf decay = exp_nonpositive(-abs_floats(z));
  return blend(z < 0, x * decay, x) / (1 + decay);
}

INLINE vf activate(fq_activation activation, vf x) {
  if (activation == FQ_SILU)
    return times_sigmoid(x, x);
  if (activation == FQ_GELU_TANH) /* (1 + tanh(u)) / 2 = sigmoid(2u) */
    return times_sigmoid(x, x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
  return blend(x < 0, splat(0), x * x);
}

/* A NaN stays a NaN. */
INLINE vf at_most(vf x, float limit) { return blend(x > limit, splat(limit), x); }

INLINE vf gated(fq_activation activation, vf gate, vf up) {
  if (activation != FQ_CLAMPED_SWIGLU)
    return activate(activation, gate) * up;
  gate = at_most(gate, 7);
  return times_sigmoid(gate, gate * 1.702f) * (1 - at_most(-at_most(up, 7), 7));
}

INLINE void gate_with(fq_activation activation, const float *gate, const float *up, float *y,
                      int64_t count) {
  FOR_EACH_REGISTER(
      count, store_part(y + i, gated(activation, load_part(gate + i, n), load_part(up + i, n)), n));
}

static void gate(fq_activation activation, const float *gate, const float *up, float *y,
                 int64_t count) {
  switch (activation) {
  case FQ_SILU: gate_with(FQ_SILU, gate, up, y, count); break;
  case FQ_GELU_TANH: gate_with(FQ_GELU_TANH, gate, up, y, count); break;
  case FQ_CLAMPED_SWIGLU: gate_with(FQ_CLAMPED_SWIGLU, gate, up, y, count); break;
  default: gate_with(FQ_RELU2, gate, up, y, count);
  }
}

static void add(const float *a, const float *b, float *y, int64_t count) {
  FOR_EACH_REGISTER(count, store_part(y + i, load_part(a + i, n) + load_part(b + i, n), n));
}

static void multiply(const float *a, const float *b, float *y, int64_t count) {
  FOR_EACH_REGISTER(count, store_part(y + i, load_part(a + i, n) * load_part(b + i, n), n));
}

static void scale(const float *x, float factor, float *y, int64_t count) {
  FOR_EACH_REGISTER(count, store_part(y + i, load_part(x + i, n) * factor, n));
}

static void rms_norm(const float *x, const float *weight, double eps, float *y, int64_t count) {
  vf squares = {0};
  FOR_EACH_REGISTER(count,
                    squares = multiply_add(load_part(x + i, n), load_part(x + i, n), squares));
  double sum = sum_lanes(squares);
  if (!(sum > 1e-20 && sum < 1e38)) { /* the float32 squares may have underflowed or overflowed */
    sum = 0;
    for (int64_t i = 0; i < count; i++)
      sum += (double)x[i] * x[i];
    double factor = sum == 0 ? 0 : 1 / sqrt(sum / (double)count + eps);
    for (int64_t i = 0; i < count; i++)
      y[i] = (float)(x[i] * factor) * (weight ? weight[i] : 1);
    return;
  }
  float factor = (float)(1 / sqrt(sum / (double)count + eps));
  if (weight)
    FOR_EACH_REGISTER(
        count, store_part(y + i, load_part(x + i, n) * factor * load_part(weight + i, n), n));
  else
    scale(x, factor, y, count);
}

/* `values` in the first `n` lanes, and `padding` in the others. */
INLINE vf pad_lanes(vf values, int64_t n, float padding) {
  return n >= LANES ? values : blend((vi)lane_numbers() < (int32_t)n, values, splat(padding));
}

/* The maximum is subtracted before the factor is applied, so that the product cannot overflow. */
static void softmax(const float *x, float factor, float *y, int64_t count) {
  enum { PIECE = 1024 }; /* the pieces' totals are added in double precision */
  const float sign = factor < 0 ? -1 : 1;
  vf maxima = splat(-INFINITY);
  FOR_EACH_REGISTER(
      count, maxima = max_floats(pad_lanes(load_part(x + i, n) * sign, n, -INFINITY), maxima));
  const float peak = max_of_lanes(maxima) * sign;
  double total = 0;
  for (int64_t first = 0; first < count; first += PIECE) {
    vf totals = {0};
    FOR_EACH_REGISTER(fq_min(PIECE, count - first), {
      const vf exponents = (load_part(x + first + i, n) - peak) * factor;
      const vf weights = exp_nonpositive(pad_lanes(exponents, n, -INFINITY));
      store_part(y + first + i, weights, n);
      totals += weights;
    });
    total += sum_lanes(totals);
  }
  scale(y, (float)(1 / total), y, count);
}

static void weighted_sum(const float *x, int64_t rows, int64_t stride, const float *weights,
                         float *y, int64_t count) {
  FOR_EACH_REGISTER(count, {
    vf sum = {0};
    for (int64_t r = 0; r < rows; r++)
      sum = multiply_add(load_part(x + r * stride + i, n), splat(weights[r]), sum);
    store_part(y + i, sum, n);
  });
}

/* `turns` are angles divided by 2 pi, in [-1/2, 1/2]. The arrays are padded to a multiple of
 * FQ_GROUP. Each angle is reduced to the nearest quarter turn, and the rest uses Taylor series. */
static void cosines_and_sines(const float *turns, float *cosines, float *sines, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES) {
    vf turn = load_part(turns + i, count - i);
    vi quarter = round_to_ints(turn * 4);
    vf a = (turn - to_floats(quarter) * 0.25f) * 6.28318531f, a2 = a * a; /* |a| <= pi / 4 */
    vf sine = a + a * a2 * (-1 / 6.f + a2 * (1 / 120.f + a2 * (-1 / 5040.f + a2 * (1 / 362880.f))));
    vf cosine = 1 + a2 * (-0.5f + a2 * (1 / 24.f + a2 * (-1 / 720.f + a2 * (1 / 40320.f))));
    vi odd = (quarter & 1) != 0, opposite = (quarter & 2) != 0;
    vf c = blend(odd, -sine, cosine), s = blend(odd, cosine, sine);
    store(cosines + i, blend(opposite, -c, c));
    store(sines + i, blend(opposite, -s, s));
  }
}

INLINE void rotate_halves(const float *x, vf cosine, vf sine, float *y, int64_t pairs, int64_t n) {
  vf first = load_part(x, n), second = load_part(x + pairs, n);
  store_part(y, first * cosine - second * sine, n);
  store_part(y + pairs, second * cosine + first * sine, n);
}

/* Rotates pairs of adjacent lanes. The caller has negated `sine` in the first lane of each pair. */
INLINE vf rotate_neighbours(vf x, vf cosine, vf sine) {
  return x * cosine + (vf)swap_lanes((vi)x, 1) * sine;
}

INLINE vf duplicate_each(const float *values) {
  vf twice = {0};
  EACH(lane, LANES) {
    twice[lane] = values[lane / 2];
  }
  return twice;
}

static void rotate(const float *x, const float *cosines, const float *sines, bool interleaved,
                   float *y, int64_t heads, int64_t pairs) {
  const int64_t dim = 2 * pairs;
  if (!interleaved) {
    for (int64_t at = 0; at < heads * dim; at += dim)
      FOR_EACH_REGISTER(pairs, rotate_halves(x + at + i, load(cosines + i), load(sines + i),
                                             y + at + i, pairs, n));
    return;
  }
  const vf signs = to_floats((vi)lane_numbers() % 2 * 2 - 1);
  for (int64_t i = 0; i < dim; i += LANES) {
    vf cosine = duplicate_each(cosines + i / 2), sine = duplicate_each(sines + i / 2) * signs;
    for (int64_t at = i; at < heads * dim; at += dim)
      store_part(y + at, rotate_neighbours(load_part(x + at, dim - i), cosine, sine), dim - i);
  }
}

INLINE void convert_as(const uint8_t *x, fq_type from, uint8_t *y, fq_type to, int64_t count) {
  FOR_EACH_REGISTER(count, store_part_as(to, y + i * fq_type_size(to),
                                         load_part_as(from, x + i * fq_type_size(from), n), n));
}

/* `from` and `to` are each FQ_F32 or FQ_F16. */
static void convert(const void *x, fq_type from, void *y, fq_type to, int64_t count) {
  if (from == to)
    memcpy(y, x, (size_t)count * (size_t)fq_type_size(to));
  else if (from == FQ_F32)
    convert_as(x, FQ_F32, y, FQ_F16, count);
  else
    convert_as(x, FQ_F16, y, FQ_F32, count);
}

static void quantize_q8(const float *x, int8_t *values, float *scales, int64_t groups) {
  for (int64_t g = 0; g < groups; g++) {
    vi ints[GROUP_REGISTERS];
    scales[g] = round_group(x + g * FQ_GROUP, ints);
    store_group_bytes(values + g * FQ_GROUP, ints);
  }
}

static void dequantize_q8(const int8_t *values, const float *scales, float *y, int64_t groups) {
  for (int64_t g = 0; g < groups; g++, values += FQ_GROUP, y += FQ_GROUP) {
    float scale = scales[g];
    for (int i = 0; i < FQ_GROUP; i++)
      y[i] = values[i] * scale;
  }
}
