/* The register tile that multiplies quantized weights by int8 activations. For one group:
 *
 *   sums[vector][strip] = -zero_point * sum(x[vector])
 *   for each of the group's 8 words of 4 codes
 *     codes[strip] = that word of each row, one row in each lane
 *     for each vector: sums[vector][strip] += dot4(codes[strip], broadcast(word of x[vector]))
 *   totals[vector][strip] += sums * w_scale * x_scale
 *
 * Each lane has its own row, so no horizontal sum is needed. A group's integer sum is exact, and
 * groups are added in column order. That is why every tile size and layout gives the same bits.
 *
 * The file that includes this one first says where the weights come from. It defines the type
 * `tile_weights`, the functions `strip_codes` and `strip_scales` that read it, and how many totals
 * they leave room for, TOTALS_IN_REGISTERS. */
#pragma once

/* The tile's kind, and how many strips, vectors, groups and planes it accumulates at once. All
 * are compile-time constants. With int fields, Clang for Arm loses them. */
typedef struct {
  int64_t kind, strips, vectors, groups, planes;
} tile;

/* Adds the products of one word of codes to sums[plane][group][vector][strip]. */
INLINE void add_word(tile size, tile_weights w, int first_plane, int word, int half,
                     const fq_int8_group *x, int64_t x_stride,
                     dot sums[][2][MAX_VECTORS][MAX_STRIPS]) {
  EACH(g, size.groups)
    EACH(p, size.planes) {
      vu code[MAX_STRIPS];
      EACH(s, size.strips) {
        code[s] = strip_codes(w, s, g, word, half, first_plane + p);
      }
      EACH(v, size.vectors) {
        const int8_t *values = x[v * x_stride + g].values + 16 * half;
        EACH(s, size.strips) {
          sums[p][g][v][s] = add_dot_word((int)size.kind, sums[p][g][v][s], code[s], values, word);
        }
      }
    }
}

#define EACH_SUM(size)                                                                             \
  EACH(g, size.groups)                                                                             \
    EACH(v, size.vectors)                                                                          \
      EACH(s, size.strips)

/* Adds `size.groups` groups to totals[vector][strip]. Several groups at once must each end with
 * one sum, so that they are added in order. */
INLINE void add_groups(tile size, tile_weights w, const fq_int8_group *x, int64_t x_stride,
                       vf totals[][MAX_STRIPS]) {
  const int kind = (int)size.kind, plane_rounds = planes_of(kind) / (int)size.planes;
  const int rounds = halves_of(kind) * plane_rounds;
  vi int_sums[2][MAX_VECTORS][MAX_STRIPS];
  EACH(round, rounds) {
    const int part = round / plane_rounds, plane = round % plane_rounds;
    dot sums[MAX_PLANES][2][MAX_VECTORS][MAX_STRIPS];
    EACH(p, size.planes)
      EACH_SUM(size) {
        sums[p][g][v][s] = dot_begin(initial_sum(kind, &x[v * x_stride + g], part, plane + p));
      }
    EACH(word, 4)
      EACH(half, 2) {
        if (covers_half(kind, part, half))
          add_word(size, w, plane, word, half, x, x_stride, sums);
      }
    EACH_SUM(size) {
      const part_scales *scales = strip_scales(w, s, g, part);
      EACH(p, size.planes) {
        vi sum = finish_dot(kind, sums[p][g][v][s], scales, plane + p);
        const bool is_first = starts_sum(kind, part) && plane + p == 0;
        int_sums[g][v][s] = is_first ? sum : int_sums[g][v][s] + sum;
      }
      if (ends_sum(kind, part) && plane == plane_rounds - 1) {
        totals[v][s] = add_scaled(kind, totals[v][s], sum_as_floats(kind, int_sums[g][v][s]),
                                  scales, &x[v * x_stride + g], part);
        if (size.vectors * size.strips > TOTALS_IN_REGISTERS)
          keep_in_memory(&totals[v][s]);
      }
    }
    if (round < rounds - 1 && reloads_between_parts(w))
      compiler_barrier();
  }
}
