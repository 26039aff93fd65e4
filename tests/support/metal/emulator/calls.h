// What compiled shaders and the emulator know of each other. Both C++ and C++ for OpenCL read this.
#pragma once

namespace emulator {

enum { BUFFER_SLOTS = 31, MATRIX_SIDE = 8 };

// What a kernel's parameter can ask for, each under the name of its attribute.
struct Place {
  unsigned thread_position_in_grid, threadgroup_position_in_grid, thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup, simdgroup_index_in_threadgroup, threads_per_threadgroup;
};

// The size and alignment of what a buffer parameter refers to; zero for a slot that has none.
struct Parameter {
  unsigned long bytes, alignment;
};

enum class Meeting { barrier, simd_barrier, sum, max, shuffle_xor };

// Addresses travel as integers, which belong to no address space.
extern "C" {
// Waits for the rest of the threadgroup or SIMD group, who must come to the same line.
float emulator_meet(Meeting meeting, float value, unsigned mask, unsigned line);
// Whether this lane does a matrix operation for its SIMD group, who must all ask the same.
bool emulator_leads(unsigned line, unsigned long address, unsigned long stride);
// Follows the declaration of each threadgroup variable.
void emulator_share(unsigned long address, unsigned long bytes);
}

} // namespace emulator
