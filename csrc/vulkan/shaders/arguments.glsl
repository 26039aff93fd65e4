// The arguments that several kernels share. python/fastq4/_gpu/products.py packs them.

// Rows may run backwards. A tensor over the device's limit comes in several launches, and each
// takes only the `id_count` row or expert ids from `first_id`.
#define MATRIX                                                                                     \
  int data_start, row_bytes;                                                                       \
  uint rows, cols, scales_start, biases_start, scale_row_bytes, scale_type, group_log2;            \
  uint all_rows, first_id, id_count

// With ids, a vector is a slot.
#define PRODUCT_FIELDS                                                                             \
  uint vectors;                                                                                    \
  MATRIX;                                                                                          \
  uint has_ids, slots_per_vector;                                                                  \
  int expert_step;                                                                                 \
  uint skips_zeros, rows_in_part
