/* The table of the kernels that do not depend on a weight format. The build compiles this file
 * once for each instruction set. */
#include "cpu/kernels.h"
#include "cpu/simd.h"

#include "cpu/attention.h"
#include "cpu/elementwise.h"
#include "cpu/float_tiles.h"
#include "cpu/float_unpacked.h"
#include "cpu/int8_peak.h"

#define FQ_FORMAT(name) extern const fq_format_kernels FQ_KERNELS(FQ_ISA, name);
#include "formats/formats.def"
#undef FQ_FORMAT
void FQ_KERNELS(FQ_ISA, tiled)(const fq_int8_slice *, const fq_format_kernels *);

_Static_assert((int)STREAM_VECTORS <= (int)FQ_MAX_STREAM_VECTORS, "raise FQ_MAX_STREAM_VECTORS");
_Static_assert((int)STRIP_QUERIES <= (int)FQ_MAX_STRIP_QUERIES, "raise FQ_MAX_STRIP_QUERIES");
_Static_assert(FQ_MAX_TILE_COLS % (OUTER_TILE_WIDTH * LANES) == 0, "raise FQ_MAX_TILE_COLS");

const fq_kernels FQ_KERNELS(FQ_ISA, common) = {
#define FQ_FORMAT(name) .formats[FQ_FORMAT_##name] = &FQ_KERNELS(FQ_ISA, name),
#include "formats/formats.def"
#undef FQ_FORMAT
    .stream_vectors = STREAM_VECTORS,
    .tile_cols = OUTER_TILE_WIDTH * LANES,
    .lanes = LANES,
    .strip_queries = STRIP_QUERIES,
    .multiply_tiled = FQ_KERNELS(FQ_ISA, tiled),
    .dot_tiles = dot_tiles,
    .outer_tiles = outer_tiles,
    .dot_unpacked = dot_unpacked,
    .add_unpacked = add_unpacked,
    .decode_unpacked = decode_unpacked,
    .int8_peak = int8_peak,
    .gate = gate,
    .add = add,
    .multiply = multiply,
    .scale = scale,
    .rms_norm = rms_norm,
    .softmax = softmax,
    .weighted_sum = weighted_sum,
    .rotate = rotate,
    .cosines_and_sines = cosines_and_sines,
    .convert = convert,
    .quantize_q8 = quantize_q8,
    .dequantize_q8 = dequantize_q8,
    .score_keys = score_keys,
    .add_values = add_values,
    .softmax_row = softmax_row,
    .merge_spans = merge_spans,
    .load_span = load_span,
    .transpose = transpose,
    .attend_strip = attend_strip,
};
