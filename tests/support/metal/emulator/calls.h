// The interface between compiled shaders and the emulator. It is valid C++ and C++ for OpenCL.
#pragma once

namespace emulator {

enum { BUFFER_SLOTS = 31, MATRIX_SIDE = 8 };

// A thread's position in the grid. Each field has the name of the Metal attribute that reads it.
struct Place {
  unsigned thread_position_in_grid, threadgroup_position_in_grid, thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup, simdgroup_index_in_threadgroup, threads_per_threadgroup;
};

// The size and alignment of a buffer parameter's element; zero for an unused slot.
struct Parameter {
  unsigned long bytes, alignment;
};

enum class Meeting { barrier, simd_barrier, sum, max, shuffle_xor };

// Addresses are passed as integers, because OpenCL pointers carry an address space.
extern "C" {
// Waits for the rest of the threadgroup or simdgroup, which must reach the same source line.
float emulator_meet(Meeting meeting, float value, unsigned mask, unsigned line);
// Whether this lane performs the simdgroup's matrix operation. All lanes must request the same one.
bool emulator_leads(unsigned line, unsigned long address, unsigned long stride);
// Registers a threadgroup variable. shaders.py inserts a call after each declaration.
void emulator_share(unsigned long address, unsigned long bytes);
}

} // namespace emulator
