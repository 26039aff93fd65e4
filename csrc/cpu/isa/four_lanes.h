/* The gathers of the instruction sets that have 16-byte registers. Lane i is loaded from `from +
 * i * stride`. */
#pragma once

#define LANES 4
#include "cpu/isa/vectors.h"

INLINE vh gather_shorts(const uint8_t *from, int64_t stride) {
  return (vh){load_u16(from), load_u16(from + stride), load_u16(from + 2 * stride),
              load_u16(from + 3 * stride)};
}

INLINE vu gather_words(const uint8_t *from, int64_t stride) {
  return (vu){load_u32(from), load_u32(from + stride), load_u32(from + 2 * stride),
              load_u32(from + 3 * stride)};
}
