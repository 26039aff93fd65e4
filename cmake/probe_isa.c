/* Compiles and assembles only if the toolchain knows the instruction set FQ_ISA. */
#include "cpu/simd.h"

void probe(float *y, const uint8_t *bytes) {
  dot sum = dot_add(dot_begin(0), broadcast_bytes(bytes), broadcast_bytes(bytes + 16));
#ifdef HAS_MATRIX_PRODUCT
  sum = add_matrix_product(sum, broadcast_bytes(bytes), broadcast_bytes(bytes + 32));
#endif
  store(y, multiply_add(to_floats(dot_finish(sum, dot_multiplier(1))), load_as(FQ_F16, bytes),
                        load(y)));
}
