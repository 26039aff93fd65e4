/* The tile over an unpacked panel for Arm's `sdot` and `smmla`. It replaces the generic tile of
 * int8_tile.h with a loop order that spills no registers. For one group:
 *
 *   load every vector's 32 activations into registers
 *   for each strip
 *     for each half of the group
 *       for each vector (or pair of vectors): sums += dot(codes, activations)
 *     totals[vector][strip] += scaled sums
 */
#pragma once

#include "cpu/int8_tile.h"

/* Integer accumulators start from the bit pattern of this float, whose ulp is 1. Subtracting it
 * as a float then converts the sum to float, at half the cost of a conversion instruction. The
 * constant is loaded from memory each time, because a load does not use the SIMD units. */
#define MAGIC_FLOAT 0x1.8p23f

INLINE vi begin_sum(void) {
  static const vf magic = {MAGIC_FLOAT, MAGIC_FLOAT, MAGIC_FLOAT, MAGIC_FLOAT};
  return HAS_SUBSCALES ? (vi){0} : (vi)(*(const volatile vf *)&magic);
}

#ifdef HAS_MATRIX_PRODUCT
enum { VECTORS_PER_SET = 2 }; /* an odd last vector is paired with itself */

/* Rearranges codes for `smmla`: words[2k] becomes 8 bytes from each of the strip's first two
 * rows, and words[2k + 1] the same from its last two rows. */
INLINE void pair_words(vu words[4]) {
  EACH(k, 2) {
    vu first = zip_words(words[2 * k], words[2 * k + 1], 0);
    words[2 * k + 1] = zip_words(words[2 * k], words[2 * k + 1], 1);
    words[2 * k] = first;
  }
}

/* Loads half a group, with 8 activations from each of two vectors in each register. */
INLINE void load_x_half(const fq_int8_group *const x[VECTORS_PER_SET], int half,
                        vu x_registers[VECTORS_PER_SET]) {
  EACH(k, 2) {
    x_registers[k] = zip_pairs(broadcast_bytes(x[0]->values + 16 * half),
                               broadcast_bytes(x[1]->values + 16 * half), k);
  }
}

INLINE void add_half(const vu codes[4], const vu x_registers[VECTORS_PER_SET],
                     vi sums[VECTORS_PER_SET]) {
  EACH(word, 4) {
    sums[word % 2] = add_matrix_product(sums[word % 2], x_registers[word / 2], codes[word]);
  }
}

/* Extracts one vector's sums from the 2 x 2 results, with one row in each lane. */
INLINE vi sum_of_vector(const vi sums[VECTORS_PER_SET], int vector) {
  return (vi)zip_pairs((vu)sums[0], (vu)sums[1], vector);
}
#else
enum { VECTORS_PER_SET = 1 };

INLINE void pair_words(vu words[4]) {}

INLINE void load_x_half(const fq_int8_group *const x[VECTORS_PER_SET], int half,
                        vu x_registers[VECTORS_PER_SET]) {
  x_registers[0] = broadcast_bytes(x[0]->values + 16 * half);
}

INLINE void add_half(const vu codes[4], const vu x_registers[VECTORS_PER_SET],
                     vi sums[VECTORS_PER_SET]) {
  EACH(word, 4) {
    sums[0] = add_lane_products(sums[0], codes[word], x_registers[0], word);
  }
}

INLINE vi sum_of_vector(const vi sums[VECTORS_PER_SET], int vector) { return sums[0]; }
#endif

/* Subtracts the zero point while unpacking. The codes are then signed, and the accumulators need
 * no correction. */
INLINE void arrange_words(vu words[4], int group) {
  EACH(i, 4) {
    words[i] = (vu)((vb)words[i] - (uint8_t)dot_zero_point(group));
  }
  pair_words(words);
}

INLINE vf exact_sum(vi sums[PARTS][VECTORS_PER_SET], int vector, const group_scales *scales) {
  vi int_sum = {0};
  EACH(part, PARTS) {
    int_sum += finish_part(sum_of_vector(sums[part], vector), scales, part);
  }
  return HAS_SUBSCALES ? to_floats(int_sum) : (vf)int_sum - MAGIC_FLOAT;
}

INLINE void add_unpacked_group(const unpacked_group *w, const fq_int8_group *x, int64_t x_stride,
                               int vectors, vf totals[][MAX_STRIPS]) {
  const int sets = (vectors + VECTORS_PER_SET - 1) / VECTORS_PER_SET;
  vu x_registers[MAX_VECTORS][2][VECTORS_PER_SET];
  EACH(set, sets) {
    const fq_int8_group *members[VECTORS_PER_SET];
    EACH(i, VECTORS_PER_SET) {
      members[i] = x + fq_min(set * VECTORS_PER_SET + i, vectors - 1) * x_stride;
    }
    EACH(half, 2) {
      load_x_half(members, half, x_registers[set][half]);
    }
  }
  EACH(s, TILE_STRIPS) {
    vi sums[MAX_VECTORS][PARTS][VECTORS_PER_SET];
    EACH(set, sets)
      EACH(i, PARTS * VECTORS_PER_SET) {
        sums[set][i / VECTORS_PER_SET][i % VECTORS_PER_SET] = begin_sum();
      }
    EACH(half, 2) {
      vu codes[4];
      EACH(word, 4) {
        codes[word] = w->codes[0][word][half][s];
      }
      EACH(set, sets) {
        add_half(codes, x_registers[set][half], sums[set][half % PARTS]);
      }
    }
    const group_scales scales = w->scales[s];
    EACH(v, vectors) {
      vf sum = exact_sum(sums[v / VECTORS_PER_SET], v % VECTORS_PER_SET, &scales);
      totals[v][s] = add_scaled(totals[v][s], sum, &scales, &x[v * x_stride]);
    }
    EACH(v, vectors) {
      totals[v][s] = force_evaluation(totals[v][s]);
    }
  }
}
