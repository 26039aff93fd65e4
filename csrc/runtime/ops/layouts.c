/* The conversions in layouts.h. The inner loops have fixed lengths, so compilers vectorize them. */
#include "runtime/ops/layouts.h"

#include <string.h>

static fq_status run(fq_context *context, fq_work work) {
  fq_status status = fq_begin_call(context);
  if (status != FQ_OK)
    return status;
  fq_parallel(context, work);
  return fq_end_call(context, FQ_OK);
}

/* A tile reads and writes whole cache lines, in either layout. */
enum { TILE_ROWS = 128, TILE_WORDS = 16, AWQ_WORDS = TILE_ROWS / 8 };

/* Swaps the bits of `b` under `mask` with those `shift` higher in `a`. */
static inline void swap_bits(uint32_t *restrict a, uint32_t *restrict b, int shift, uint32_t mask) {
  for (int i = 0; i < AWQ_WORDS; i++) {
    uint32_t difference = (a[i] >> shift ^ b[i]) & mask;
    a[i] ^= difference << shift;
    b[i] ^= difference;
  }
}

/* Reads 8 columns of `rows` rows, and transposes each 8 x 8 square of nibbles. */
static void read_awq(const uint8_t *from, int64_t stride, int64_t rows, uint32_t *to) {
  static const int row_of_nibble[8] = {0, 2, 4, 6, 1, 3, 5, 7};
  uint32_t words[8][AWQ_WORDS] = {0};
  for (int k = 0; k < 8; k++) {
    if (rows == TILE_ROWS)
      memcpy(words[k], from + k * stride, sizeof words[k]);
    else
      memcpy(words[k], from + k * stride, (size_t)rows / 2 % sizeof words[k]);
  }
  for (int k = 0; k < 4; k++)
    swap_bits(words[k], words[k + 4], 16, 0x0000ffff);
  for (int k = 0; k < 4; k++)
    swap_bits(words[k + (k & 2)], words[k + (k & 2) + 2], 8, 0x00ff00ff);
  for (int k = 0; k < 4; k++)
    swap_bits(words[2 * k], words[2 * k + 1], 4, 0x0f0f0f0f);
  for (int nibble = 0; nibble < 8; nibble++)
    for (int i = 0; i < AWQ_WORDS; i++)
      to[8 * i + row_of_nibble[nibble]] = words[nibble][i];
}

static void transpose_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const fq_transposition job = *(const fq_transposition *)argument;
  uint32_t (*tile)[TILE_ROWS] = scratch;
  for (int64_t word = 0; word < job.words; word += TILE_WORDS)
    for (int64_t row = begin; row < end; row += TILE_ROWS) {
      const int64_t rows = fq_min(TILE_ROWS, end - row);
      const int64_t words = fq_min(TILE_WORDS, job.words - word);
      for (int64_t i = 0; i < words; i++) {
        const uint8_t *from = job.from + 4 * (word + i) * job.rows;
        if (job.is_awq)
          read_awq(from + row / 2, job.rows / 2, rows, tile[i]);
        else
          memcpy(tile[i], from + 4 * row, 4 * (size_t)rows);
      }
      for (int64_t r = 0; r < rows; r++)
        for (int64_t i = 0; i < words; i++)
          memcpy(job.to + 4 * ((row + r) * job.words + word + i), &tile[i][r], 4);
    }
}

fq_status fq_transpose_codes(const fq_transposition *job, fq_context *context) {
  return run(context, (fq_work){transpose_rows, job, job->rows, .grain = TILE_ROWS,
                                .item_ns = 10 + 2 * (double)job->words});
}

/* The same word of 4 rows. A panel has QUADS of them. */
typedef uint32_t quad __attribute__((vector_size(16)));
enum { QUADS = FQ_PANEL_ROWS / 4 };

/* Builds the `bits` words of 32 codes. It is fastest where `bits` is a constant. */
static inline __attribute__((always_inline)) void
gather_codes(const quad *panel, const int32_t *order, int bits, quad words[][QUADS]) {
  const uint32_t mask = (1u << bits) - 1;
  memset(words, 0, (size_t)bits * sizeof *words);
#pragma GCC unroll 8
  for (int j = 0; j < 32; j++) {
    if (order[j] < 0)
      continue;
    const int from = order[j] * bits % 32, to = j * bits % 32;
    const quad *source = panel + order[j] * bits / 32 * QUADS;
#pragma GCC unroll 4
    for (int q = 0; q < QUADS; q++) {
      quad code = source[q] >> from;
      if (32 % bits && from + bits > 32)
        code |= source[QUADS + q] << (32 - from);
      code &= mask;
      words[j * bits / 32][q] |= code << to;
      if (32 % bits && to + bits > 32)
        words[j * bits / 32 + 1][q] |= code >> (32 - to);
    }
  }
}

/* Each panel is transposed into the scratch buffer, so that one shift serves all of its rows. */
static inline __attribute__((always_inline)) void
reorder_rows_of(fq_reordering job, int64_t begin, int64_t end, void *scratch, int bits) {
  const int64_t to_bytes = job.count * bits / 8;
  for (int64_t row = begin; row < end; row += FQ_PANEL_ROWS) {
    const int64_t rows = fq_min(FQ_PANEL_ROWS, end - row);
    for (int64_t word = 0; word < job.from_words; word += TILE_WORDS)
      for (int64_t r = 0; r < rows; r++)
        for (int64_t i = word; i < fq_min(word + TILE_WORDS, job.from_words); i++)
          memcpy((uint32_t *)scratch + i * FQ_PANEL_ROWS + r,
                 job.from + 4 * ((row + r) * job.from_words + i), 4);

    for (int64_t first = 0; first < job.count; first += 32) {
      quad words[8][QUADS];
      gather_codes(scratch, job.order + first, bits, words);
      uint8_t *to = job.to + row * to_bytes + first * bits / 8;
      for (int64_t r = 0; r < rows; r++)
        for (int i = 0; i < bits; i++)
          memcpy(to + r * to_bytes + 4 * i, (uint8_t *)words[i] + 4 * r, 4);
    }
  }
}

static void reorder_rows(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const fq_reordering *job = argument;
  if (job->bits == 4)
    reorder_rows_of(*job, begin, end, scratch, 4);
  else
    reorder_rows_of(*job, begin, end, scratch, job->bits);
}

fq_status fq_reorder_codes(const fq_reordering *job, fq_context *context) {
  return run(context, (fq_work){reorder_rows, job, job->rows, .grain = FQ_PANEL_ROWS,
                                .item_ns = 10 + (double)job->count / 4});
}

/* Moves nibble i of 8 to the low half of byte i. */
static inline uint64_t spread_nibbles(const uint8_t *from) {
  uint32_t word;
  memcpy(&word, from, sizeof word);
  uint64_t bits = word;
  bits = (bits | bits << 16) & 0x0000ffff0000ffff;
  bits = (bits | bits << 8) & 0x00ff00ff00ff00ff;
  return (bits | bits << 4) & 0x0f0f0f0f0f0f0f0f;
}

static inline void join_blocks_of(fq_joining job, int64_t begin, int64_t end, int groups,
                                  int group_bytes) {
  for (int64_t block = begin; block < end; block++) {
    const uint8_t *from = job.codes + block * groups * group_bytes;
    uint8_t *to = job.to + block * groups * (1 + group_bytes);
    memcpy(to, job.scales + block * groups, (size_t)groups);
    to += groups;
    for (int group = 0; group < groups; group++, from += group_bytes)
      for (int at = 0; at < group_bytes / 2; at += 4, to += 8) {
        uint64_t pairs = spread_nibbles(from + at) | spread_nibbles(from + group_bytes / 2 + at)
                                                         << 4;
        memcpy(to, &pairs, sizeof pairs);
      }
  }
}

static void join_blocks(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const fq_joining *job = argument;
  if (job->is_nvfp4)
    join_blocks_of(*job, begin, end, 4, 8);
  else
    join_blocks_of(*job, begin, end, 1, 16);
}

fq_status fq_join_blocks(const fq_joining *job, fq_context *context) {
  return run(context, (fq_work){join_blocks, job, job->count, .grain = 256, .item_ns = 10});
}
