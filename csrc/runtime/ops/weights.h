/* Encoding and repacking of weight matrices. These are not primitives: no program runs them. */
#pragma once

#include "runtime/context.h"

/* Quantizes x, which is (rows, cols), into the arrays of `w`. `w` must be in place, not packed. */
fq_status fq_encode(const fq_matrix *w, const float *x, fq_context *context);

/* Copies a quantized matrix from one layout to another. If `to` is packed, its first_row is 0. */
fq_status fq_repack(const fq_matrix *from, const fq_matrix *to, fq_context *context);
