/* The code that IQ1, IQ2 and IQ3 share. These formats store an index for each *run* of 8 weights
 * (two in IQ3) into a fixed table, the *grid*. An entry gives each weight's rank among a few
 * levels. The code of a weight is its rank, plus 8 if its sign bit is set.
 *
 * A run's codes fill one word: weights 0 to 3 in the low nibbles of its bytes, and 4 to 7 in the
 * high nibbles. The format defines GRID as one of the lists in grids.h, ENTRY_WEIGHTS,
 * `read_indices` and `add_sign_bits`. */
#include "formats/grids.h"

#define READ_ONLY
#define SCALING FQ_BLOCK_SCALES
#define HAS_GRID
enum { BLOCK_GROUPS = 8 };

/* grids.h has 16 bits for each entry. Here each gets a word, in the order of a run. */
#define NIBBLES(entry) (((entry) | (entry) << 12) & 0x0f0f0f0f)
#define RANKS(entry)                                                                               \
  (ENTRY_WEIGHTS == 4 ? NIBBLES(entry) : NIBBLES((entry) & 0x3333) | NIBBLES((entry) & 0xcccc) << 2)
#define TWO_ENTRIES(word) RANKS((word) & 0xffff), RANKS((word) >> 16),
static const uint32_t grid[] = {GRID(TWO_ENTRIES)};

/* The 16-bit indices of four consecutive entries: 0 and 2 in `even`, 1 and 3 in `odd`. */
typedef struct {
  vu even, odd;
} four_indices;

/* `low` has the low bytes of four indices. `high` has `bits` more for each, `stride` bits apart,
 * and is below 2^16. */
INLINE four_indices join_indices(vu low, vu high, int bits, int stride) {
  const uint32_t mask = 0x01000100u * ((1u << bits) - 1);
  const vu both = high << 8 | high << (24 - 2 * stride);
  return (four_indices){(low & 0x00ff00ff) | (both & mask),
                        (low >> 8 & 0x00ff00ff) | (both >> stride & mask)};
}

INLINE four_indices byte_indices(vu bytes) { return join_indices(bytes, (vu){0}, 0, 0); }

/* Adds 8 to the rank of weight j of run r, if bit j of byte r of `signs` is set. */
INLINE void add_signs(vu runs[4], vu signs) {
  EACH(r, 4) {
    const vu repeated = shuffle_bytes(signs, (lane_numbers() % 4 * 4 + (uint32_t)r) * 0x01010101);
    runs[r] |= ((repeated & 0x88442211) + 0x77777777) & 0x88888888;
  }
}

/* Some formats store only 7 signs of 8. The last makes the number of negative weights even. */
INLINE vu with_eighth_signs(vu bytes) {
  static const int8_t parities[] = {0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0};
  return bytes | shuffle_bytes(byte_table(parities, 0) << 7, (bytes ^ bytes >> 4) & 0x0f0f0f0f);
}

/* The signs of a group, from a word that starts with four runs of 7. */
INLINE vu unpack_signs(vu word) {
  const vu pairs = (word & 0x3fff) | (word << 2 & 0x3fff0000);
  return with_eighth_signs(pairs + (pairs & 0x3f803f80));
}

/* Value number `index` of an array of `bits`-bit values, which FIELDS lists as 4-byte fields. */
INLINE vu read_element(cursor at, int offset, unsigned index, unsigned bits) {
  const vu word = read_integer(at, offset + (int)(index * bits / 32 * 4), 4);
  return word >> index * bits % 32 & (~0u >> (32 - bits));
}

/* A stored scale s stands for 2s + 1. */
INLINE vi odd_scale(vu stored) { return (vi)(stored * 2 + 1); }

/* Reads the indices of a group's entries 4 * set to 4 * set + 3. */
INLINE four_indices read_indices(cursor at, int group, int set);
INLINE void add_sign_bits(cursor at, int group, vu runs[4]);

enum { INDEX_SETS = FQ_GROUP / ENTRY_WEIGHTS / 4 };

/* A group's indices, in memory. Scalar loads from there are cheaper than extracting lanes. */
typedef struct {
  uint16_t sets[INDEX_SETS][2][LANES][2];
} grid_indices;

INLINE void store_indices(cursor at, int group, grid_indices *to) {
  EACH(set, INDEX_SETS) {
    const four_indices indices = read_indices(at, group, set);
    store(to->sets[set][0], (vf)indices.even);
    store(to->sets[set][1], (vf)indices.odd);
  }
}

INLINE uint32_t entry_of_lane(const grid_indices *indices, int entry, int lane) {
  return grid[indices->sets[entry / 4][entry % 2][lane][entry % 4 / 2]];
}

/* No gather instruction is used, because on many CPUs that is slower than separate loads. */
INLINE vu look_up(cursor at, const grid_indices *indices, int entry) {
#define ONE(lane) entry_of_lane(indices, entry, lane)
#define FOUR(lane) ONE(lane), ONE(lane + 1), ONE(lane + 2), ONE(lane + 3)
  if (at.direction == ALONG_ROW)
    return ONE(0) + (vu){0};
#if LANES == 4
  return (vu){FOUR(0)};
#elif LANES == 8
  return (vu){FOUR(0), FOUR(4)};
#else
  return (vu){FOUR(0), FOUR(4), FOUR(8), FOUR(12)};
#endif
}

INLINE void decode_runs(cursor at, int group, const grid_indices *indices, vu runs[4]) {
  EACH(r, 4) {
    runs[r] = ENTRY_WEIGHTS == 8
                  ? look_up(at, indices, r)
                  : look_up(at, indices, 2 * r) | look_up(at, indices, 2 * r + 1) << 4;
  }
  add_sign_bits(at, group, runs);
}

/* All four words of a group, for a cursor that is ACROSS_ROWS. */
INLINE void decode_words(cursor at, int group, const grid_indices *indices, codes words[4]) {
  vu runs[4];
  decode_runs(at, group, indices, runs);
  EACH(i, 2) {
    words[2 * i] = (codes){runs[i] & 0x0f0f0f0f, runs[i + 2] & 0x0f0f0f0f};
    words[2 * i + 1] = (codes){high_nibbles(runs[i]), high_nibbles(runs[i + 2])};
  }
}

/* For ALONG_ROW. In another direction, each word would repeat the look-ups. */
INLINE codes decode_codes(cursor at, int group) {
  grid_indices indices;
  vu runs[4], halves[2];
  store_indices(at, group, &indices);
  decode_runs(at, group, &indices, runs);
  EACH(half, 2) {
    const vf run = blend(word_numbers(at) < 2, (vf)runs[2 * half], (vf)runs[2 * half + 1]);
    halves[half] = (vu)run >> word_numbers(at) % 2 * 4 & 0x0f0f0f0f;
  }
  return (codes){halves[0], halves[1]};
}
