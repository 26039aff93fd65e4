/* Moves the codes of other libraries' layouts into the order of our formats. No value changes.
 * These are not primitives: the file readers call them. No pointer needs any alignment.
 *
 * A row of codes is a little-endian bit stream in 32-bit words, with its first code lowest. */
#pragma once

#include "runtime/context.h"

enum { FQ_MAX_REORDERED_WORDS = FQ_SCRATCH_BYTES / (4 * FQ_PANEL_ROWS) }; /* in a source row */

/* Writes `rows` rows of `words` words. In GPTQ's layout, `from` is the transpose: (words, rows).
 * In AWQ's it is (8 * words, rows / 8), and a word holds one 4-bit code of each of 8 rows. */
typedef struct {
  const uint8_t *from;
  uint8_t *to;
  int64_t rows, words;
  bool is_awq;
} fq_transposition;

fq_status fq_transpose_codes(const fq_transposition *, fq_context *);

/* Code j of each row of `to` is code order[j] of that row of `from`, or 0 if order[j] is negative.
 * `count`, the length of `order`, is a multiple of 32. If the rows keep their length, `to` may be
 * `from`. */
typedef struct {
  const uint8_t *from;
  uint8_t *to;
  int64_t rows, from_words;
  const int32_t *order;
  int64_t count;
  int bits;
} fq_reordering;

fq_status fq_reorder_codes(const fq_reordering *, fq_context *);

/* Makes `count` of ggml's MXFP4 or NVFP4 blocks, from one byte of scale for each group and from
 * 4-bit codes in which a byte holds neighbours. In a block, a byte holds codes half a group apart.
 */
typedef struct {
  const uint8_t *codes, *scales;
  uint8_t *to;
  int64_t count;
  bool is_nvfp4;
} fq_joining;

fq_status fq_join_blocks(const fq_joining *, fq_context *);
