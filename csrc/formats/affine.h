/* The code that MLX's affine formats share: weight = scale * code + bias, with one scale and
 * bias for each 32, 64 or 128 weights. Codes fill uint32 words from the lowest bits up. The
 * scales and biases are stored in two separate arrays. */
#include "formats/rounding.h"

typedef struct {
  uint32_t words[CODE_BITS];
} block;
_Static_assert(sizeof(block) * 8 == FQ_GROUP * CODE_BITS, "a block is 32 codes and nothing else");

#define GGML_TYPE FQ_NOT_IN_GGUF
#define SCALING FQ_GROUP_SCALES
#define FIELDS {{CODE_BITS, 4}}
enum { BLOCK_GROUPS = 1 };

INLINE int zero_point(int group) { return 0; }

INLINE scaling decode_scaling(cursor at, int group) { return read_group_scaling(at); }

/* MLX's rule: the bias is the minimum or the maximum, whichever is farther from zero, and the
 * scale is then adjusted so that zero is represented exactly. */
INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  const float top_code = (1 << CODE_BITS) - 1;
  if (!isfinite(max_abs(x, w->group_size)))
    return false;
  range ends = find_range(x, w->group_size);
  float high = ends.high, low = ends.low;

  bool from_low = fabsf(low) > fabsf(high);
  float step = (high - low) / top_code > 1e-7f ? (high - low) / top_code : 1e-7f;
  float scale = from_low ? step : -step, bias = from_low ? low : high;
  float zero_code = rintf(bias / scale);
  if (zero_code != 0)
    scale = bias / zero_code;
  else
    bias = 0;
  if (!isfinite(scale))
    return false;

  for (int first = 0; first < w->group_size; first += FQ_GROUP) {
    vi code[GROUP_REGISTERS];
    for (int i = 0; i < GROUP_REGISTERS; i++) {
      vf steps = (load(x + first + i * LANES) - bias) / scale;
      code[i] = round_to_ints(min_floats(max_floats(steps, splat(0)), splat(top_code)));
    }
    byte_pairs pairs;
    store_group_bytes(&pairs, code);
    if (CODE_BITS == 8)
      memcpy(to.data + first, &pairs, sizeof pairs);
    else
      store_low_bytes(to.data + first / 2, pairs | pairs >> 4);
  }
  store_part_as(w->scale_type, to.scale, splat(scale), 1);
  store_part_as(w->scale_type, to.bias, splat(bias), 1);
  return true;
}
