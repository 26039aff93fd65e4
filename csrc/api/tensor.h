/* The definition of the C API's opaque tensor. */
#pragma once

#include "api/settings.h"

struct fastq4_tensor {
  fq_matrix matrix;
  size_t data_bytes, scale_bytes; /* including padding and the i2_s trailer */
  bool is_packed;                 /* made by fastq4_pack, even if dense and so not rearranged */
  void *owned;                    /* the allocation to free; null for a view */
};
