/* The code that MLX's affine formats share: weight = scale * code + bias, with one scale and
 * bias for each 32, 64 or 128 weights. Codes fill uint32 words from the lowest bits up. The
 * scales and biases are stored in two separate arrays. */
#include "formats/rounding.h"

typedef struct {
  uint32_t words[STORED_BITS];
} block;
_Static_assert(sizeof(block) * 8 == FQ_GROUP * STORED_BITS, "a block is 32 codes and nothing else");

#define GGML_TYPE FQ_NOT_IN_GGUF
#define SCALING FQ_GROUP_SCALES
#define FIELDS {{STORED_BITS, 4}}
enum { BLOCK_GROUPS = 1 };

INLINE int zero_point(int group) { return 0; }

INLINE scaling decode_scaling(cursor at, int group) { return read_group_scaling(at); }

/* Reads codes of any width. Each lane takes the bits of its four codes from the one or two words
 * that hold them, and then moves them apart into bytes. */
INLINE vu read_half_of_stream(cursor at, int half) {
  const int first_word = half * STORED_BITS / 2, words = (STORED_BITS + 1) / 2;
  const uint32_t mask = ((1u << STORED_BITS) - 1) * 0x10001;
  vu word = at.direction == ACROSS_ROWS ? (uint32_t)at.word + (vu){0} : lane_numbers() % 4;
  vu bit = (16 * (uint32_t)half + 4 * word) * STORED_BITS, shift = bit % 32, low = {0}, high = {0};
  EACH(i, words) {
    const uint32_t index = (uint32_t)(first_word + i);
    vu stored = read_integer(at, 4 * (int)index, 4);
    low |= stored & (vu)(bit / 32 == index);
    high |= stored & (vu)((bit / 32 + 1 == index) & (shift + 4 * STORED_BITS > 32));
  }
  vu four = low >> shift | high << (32 - shift) % 32;
  vu pairs = (four & 0xffff) | (four << (16 - 2 * STORED_BITS) & 0xffff0000);
  return (pairs & mask) | (pairs << (8 - STORED_BITS) & mask << 8);
}

INLINE codes read_bit_stream(cursor at) {
  return (codes){read_half_of_stream(at, 0), read_half_of_stream(at, 1)};
}

/* Stores a group's codes. Every 8 of them fill a whole number of bytes. */
INLINE void store_bit_stream(uint8_t *to, byte_pairs bytes) {
  byte_pairs pairs = (bytes & 255) | bytes >> 8 << STORED_BITS;
  if (STORED_BITS == 4) {
    store_low_bytes(to, pairs);
    return;
  }
  EACH(i, FQ_GROUP / 8) {
    uint64_t eight = 0;
    EACH(k, 4) {
      eight |= (uint64_t)pairs[4 * i + k] << 2 * k * STORED_BITS;
    }
    memcpy(to + i * STORED_BITS, &eight, STORED_BITS);
  }
}

/* MLX's rule: the bias is the minimum or the maximum, whichever is farther from zero, and the
 * scale is then adjusted so that zero is represented exactly. */
INLINE bool encode(const float *x, const fq_matrix *w, encoder_output to) {
  const float top_code = (1 << STORED_BITS) - 1;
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
    if (STORED_BITS == 8)
      memcpy(to.data + first, &pairs, sizeof pairs);
    else
      store_bit_stream(to.data + first / 8 * STORED_BITS, pairs);
  }
  store_part_as(w->scale_type, to.scale, splat(scale), 1);
  store_part_as(w->scale_type, to.bias, splat(bias), 1);
  return true;
}
