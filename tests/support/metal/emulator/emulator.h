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
  bool is_reversed; // reverses threadgroups, simdgroups and lanes, to expose races
};

// Returns the kernel's violation, or an empty string. Threadgroup memory is static, so only one
// thread may call this at a time.
std::string run(const Dispatch &dispatch);

// For loads.cpp: the thread that is running, and a call at the start of each threadgroup.
const Place &current_place();
void forget_loads();

} // namespace emulator
