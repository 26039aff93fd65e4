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

/* Accumulators start from the bits of MAGIC_FLOAT even where the kind does not fold the conversion,
 * because a float subtraction costs half as much as a conversion instruction. The constant is
 * loaded from memory each time, because a load does not use the SIMD units. */
INLINE vi begin_sum(int kind) {
  static const vf magic = {MAGIC_FLOAT, MAGIC_FLOAT, MAGIC_FLOAT, MAGIC_FLOAT};
  return kind & INTEGER_HALVES ? (vi){0} : (vi)(*(const volatile vf *)&magic);
}

#ifdef HAS_MATRIX_PRODUCT
enum { VECTORS_PER_SET = 2 }; /* an odd last vector is paired with itself */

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

/* Adds one strip's integer sums for one vector to its total. */
INLINE vf add_parts(int kind, vf total, vi sums[2][VECTORS_PER_SET], int vector,
                    const part_scales scales[2], const fq_int8_group *x) {
  if (kind & INTEGER_HALVES) {
    const vi sum = finish_dot(kind, sum_of_vector(sums[0], vector), &scales[0], 0) +
                   finish_dot(kind, sum_of_vector(sums[1], vector), &scales[1], 0);
    return add_scaled(kind, total, to_floats(sum), &scales[1], x, 1);
  }
  EACH(part, halves_of(kind)) {
    const vf sum = (vf)sum_of_vector(sums[part], vector);
    total = add_scaled(kind, total, kind & FOLDS_CONVERSION ? sum : sum - MAGIC_FLOAT,
                       &scales[part], x, part);
  }
  return total;
}

INLINE void add_unpacked_group(int kind, const unpacked_group *w, const fq_int8_group *x,
                               int64_t x_stride, int vectors, vf totals[][MAX_STRIPS]) {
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
    vi sums[MAX_VECTORS][2][VECTORS_PER_SET];
    EACH(set, sets)
      EACH(i, halves_of(kind) * VECTORS_PER_SET) {
        sums[set][i / VECTORS_PER_SET][i % VECTORS_PER_SET] = begin_sum(kind);
      }
    EACH(half, 2) {
      vu codes[4];
      EACH(word, 4) {
        codes[word] = w->codes[0][word][half][s];
      }
      EACH(set, sets) {
        add_half(codes, x_registers[set][half], sums[set][half % halves_of(kind)]);
      }
    }
    const part_scales scales[2] = {w->scales[0][s], w->scales[1][s]};
    EACH(v, vectors) {
      totals[v][s] = add_parts(kind, totals[v][s], sums[v / VECTORS_PER_SET], v % VECTORS_PER_SET,
                               scales, &x[v * x_stride]);
    }
    EACH(v, vectors) {
      totals[v][s] = force_evaluation(totals[v][s]);
    }
  }
}
