/* The table of one format's kernels. The build compiles this file once for each instruction set
 * (FQ_ISA) and format (FQ_FORMAT_NAME). formats/formats.def says what a format's header defines. */
#include "cpu/cursor.h"
#include "cpu/kernels.h"

// clang-format off
#include QUOTE(formats/FQ_FORMAT_NAME.h)
// clang-format on

#ifdef DENSE
#include "cpu/dense_rows.h"
#else
#include "cpu/block_rows.h"
#ifndef FLOATS_ONLY
#include "cpu/int8_activations.h"
#include "cpu/int8_one_row.h"
#include "cpu/int8_rare.h"
#include "cpu/int8_streaming.h"
#include "cpu/int8_unpack.h"
#endif
#endif
#include "cpu/float_rows.h"
#ifdef DENSE
#include "cpu/dense_products.h"
#elif !defined(OWN_FLOATS)
#include "cpu/float_unpack.h"
#ifdef STREAMS_FLOATS
#include "cpu/float_streaming.h"
#endif
#endif

const fq_format_kernels FQ_KERNELS(FQ_ISA, FQ_FORMAT_NAME) = {
    .format.name = QUOTE(FQ_FORMAT_NAME),
    .format.ggml_type = GGML_TYPE,
#ifndef READ_ONLY
    .format.has_encoder = true,
    .encode_row = encode_row,
#endif
    .decode_row = decode_row,
#if !defined(DENSE) && !defined(OWN_FLOATS)
    .unpack_rows = IS_RARE ? NULL : unpack_rows,
#ifdef STREAMS_FLOATS
    .dot_panel = HAS_FLOAT_STREAMING ? dot_panel : NULL,
    .add_panel = HAS_FLOAT_STREAMING ? add_panel : NULL,
#endif
#endif
#ifdef DENSE
    .add_rows = add_rows,
    .dot_rows = dot_rows,
    .format.scaling = FQ_UNSCALED,
    .format.block_weights = 1,
    .format.block_bytes = sizeof(element),
#else
    .format.scaling = SCALING,
    .format.block_weights = BLOCK_WEIGHTS,
    .format.block_bytes = BLOCK_BYTES,
    .format.fields = FIELDS,
    .format.has_biases = SCALING == FQ_GROUP_SCALES && HAS_BIAS,
    .format.has_factors = HAS_FACTORS,
#endif
#if !defined(DENSE) && !defined(FLOATS_ONLY)
    .format.has_int8_kernels = true,
    .round_activations = round_activations,
    .arrange_activations = arrange_activations,
    .unpack = unpack,
    .stream_vectors = MAX_STREAM_VECTORS,
    .int8_kinds = {KIND, COARSE_KIND},
    .multiply[FQ_ACTIVATION_PARALLEL] = IS_UNCOMMON ? NULL : multiply_activation_parallel,
    .multiply[FQ_WEIGHT_PARALLEL] = IS_RARE ? multiply_rare : multiply_weight_parallel,
    .multiply[FQ_NO_PARALLEL] = IS_RARE ? multiply_rare : multiply_no_parallel,
#endif
};
