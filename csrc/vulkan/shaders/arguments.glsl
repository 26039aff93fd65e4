// The push constants of the kernels that read weights. _backends/gpu/products.py packs them.

// The row stride may be negative. A tensor too large for one binding is split into chunks, with a
// launch for each. A launch handles only the `id_count` row or expert ids that start at `first_id`.
#define MATRIX                                                                                     \
  int data_start, row_bytes;                                                                       \
  uint rows, cols, scales_start, biases_start, scale_row_bytes, scale_type, group_log2;            \
  uint total_rows, first_id, id_count

// With expert ids, `vectors` counts slots. A slot is one pair of a vector and a chosen expert.
// The last four are for matvec.comp.
#define PRODUCT_FIELDS                                                                             \
  uint vectors;                                                                                    \
  MATRIX;                                                                                          \
  uint has_ids, slots_per_vector;                                                                  \
  int expert_step;                                                                                 \
  uint skips_zeros, rows_per_part;                                                                 \
  uint second_rows, third_rows, activation, addend_rows
