// Runs a compiled kernel over a grid, one threadgroup at a time.
#pragma once

#include <string>

#include "emulator/calls.h"

namespace emulator {

using Kernel = void (*)(const unsigned long *buffers, const Place *place);

struct Dispatch {
  Kernel kernel;
  unsigned long buffers[BUFFER_SLOTS];
  unsigned groups, group_threads, simd_width;
  bool has_simd_groups, flushes_subnormals;
  bool
      is_reversed; // of threadgroups, SIMD groups and lanes: a race shows in one order or the other
};

// Returns what the kernel did wrong, or nothing. Threadgroup memory is static, so callers take
// turns.
std::string run(const Dispatch &dispatch);

} // namespace emulator
