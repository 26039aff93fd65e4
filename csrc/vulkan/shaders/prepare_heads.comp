// Everything between the Q, K and V products and attention, for up to three arrays of heads.
//
//   for each head of each array:     one workgroup
//     h = amplitude * rope(norm(x + bias))     each part is optional
//     store h in y, which may be a cache
//
// A thread takes two pairs at a time, so that it writes whole words of a float16 cache.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "reductions.glsl"

const uint ROTATES = 1, APPENDS = 2, TO_HALF = 4, READS_BACK = 8;

struct HeadSet {
  uint first_item, heads; // `heads` is the number in a row
  uint bias_heads, norm, flags;
  float amplitude;
};

ARGUMENTS {
  BASES_AND_ITEMS;
  uint pairs, position_per_row, has_factors, interleaved;
  float sqrt_eps;
  HeadSet sets[3];
} a;
INPUTS(0, float, x);
INPUTS(1, float, bias);
INPUTS(2, float, weight);
INPUTS(3, uint, position); // the first row to append at
OUTPUTS(4, uint, y);
OUTPUTS(5, uint, overflowed);
OUTPUTS(6, uint, readback); // gets a second copy of what is appended
INPUTS(7, uint, rope);      // the positions, frequencies and factors, which all arrays share

#define POSITION_WORD(i) rope_sets[0].rope[BASE(7) + (i)]
#define FREQUENCY(i) uintBitsToFloat(rope_sets[1].rope[BASE(15) + (i)])
#define FACTOR(i) uintBitsToFloat(rope_sets[2].rope[BASE(23) + (i)])

#include "halves.glsl"
#include "norm.glsl"
#include "rotation.glsl"

HeadSet set;
uint head, dim;

bool has(uint flag) { return (set.flags & flag) != 0; }

float input_at(uint i) {
  precise float value = IN_SET(x)[BASE(OF_SET(0)) + head * dim + i];
  if (set.bias_heads != 0)
    value += IN_SET(bias)[BASE(OF_SET(1)) + head % set.bias_heads * dim + i];
  return value;
}

vec2 compute_pair(uint pair, vec2 factors) {
  precise vec2 values;
  EACH(side, 2) {
    const uint i = place_of(pair, side);
    const float weight = set.norm == WEIGHTED_NORM ? IN_SET(weight)[BASE(OF_SET(2)) + i] : 1;
    values[side] = normed_at(i, set.norm, factors, weight);
  }
  if (has(ROTATES))
    values = rotate_pair(values, head / set.heads, pair);
  return set.amplitude == 1 ? values : values * set.amplitude;
}

void store_word(uint at, uint skipped, uint word) {
  IN_SET(y)[BASE(OF_SET(4)) + skipped + at] = word;
  if (has(READS_BACK))
    IN_SET(readback)[BASE(OF_SET(6)) + at] = word;
}

// Stores elements i and i + 1 of the head.
void store(uint i, vec2 values) {
  const uint at = head * dim + i;
  const uint skipped = has(APPENDS) ? IN_SET(position)[BASE(OF_SET(3))] * set.heads * dim : 0;
  if (has(TO_HALF)) {
    if (overflows_half(values.x) || overflows_half(values.y))
      atomicOr(IN_SET(overflowed)[BASE(OF_SET(5))], 1);
    store_word(at / 2, skipped / 2, round_to_half(values.x) | round_to_half(values.y) << 16);
  } else {
    store_word(at, skipped, floatBitsToUint(values.x));
    store_word(at + 1, skipped, floatBitsToUint(values.y));
  }
}

void main() {
  const uint item = workgroup_id();
  if (item >= a.items)
    return;
  operand_set = uint(item >= a.sets[1].first_item) + uint(item >= a.sets[2].first_item);
  set = a.sets[operand_set];
  head = item - set.first_item;
  dim = 2 * a.pairs;
  const vec2 factors = measure(set.norm, dim, a.sqrt_eps);
  for (uint pair = 2 * TID; pair < a.pairs; pair += 2 * WORKGROUP_SIZE) {
    const vec2 one = compute_pair(pair, factors), next = compute_pair(pair + 1, factors);
    const bool is_interleaved = a.interleaved != 0;
    store(place_of(pair, 0), is_interleaved ? one : vec2(one.x, next.x));
    store(is_interleaved ? 2 * pair + 2 : pair + a.pairs, is_interleaved ? next : vec2(one.y, next.y));
  }
}
