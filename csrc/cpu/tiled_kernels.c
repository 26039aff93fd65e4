/* The tiled int8 kernel, for each kind of format. The build compiles this file once for each
 * instruction set. */
#include "cpu/int8_tiled.h"

#define DEFINE_KERNEL(name, kind)                                                                  \
  static void multiply_##name(const unpacked_product *p, fq_prefetcher *ahead) {                   \
    if (!((kind) & UNUSED_FLAGS))                                                                  \
      multiply_unpacked(kind, p, ahead);                                                           \
  }
EACH_KIND(DEFINE_KERNEL)

void FQ_KERNELS(FQ_ISA, tiled)(const fq_int8_slice *slice, const fq_format_kernels *format) {
#define LIST_KERNEL(name, kind) [kind] = multiply_##name,
  static unpacked_kernel *const kernels[] = {EACH_KIND(LIST_KERNEL)};
  multiply_bands(slice, format, kernels[format->int8_kinds[slice->is_coarse]]);
}
