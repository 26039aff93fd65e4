/* What a fastq4_tensor is. */
#pragma once

#include "api/settings.h"

struct fastq4_tensor {
  fq_matrix matrix;
  size_t data_bytes, scale_bytes; /* with any padding and trailer */
  bool is_packed;                 /* also when dense, where the layout is the same */
  void *owned;
};
