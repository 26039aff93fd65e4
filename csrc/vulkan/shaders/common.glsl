// What every kernel starts with. A file is one kernel, and the constants below specialize it.
//
// A kernel's first argument counts its items, each the work of one thread or one workgroup. Its
// operands are bindings 0, 1, ..., results last. A binding has to start at the device's alignment,
// so `bases` says how many bytes farther on each operand is.
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_spirv_intrinsics : require

// SignedZeroInfNanPreserve, or a driver may compile as if there were no NaN.
spirv_execution_mode(capabilities = [4466], 4461, 32);

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint FORMAT = 0;
layout(constant_id = 2) const uint ALIGNMENT = 1; // divides the address of every block of weights
layout(constant_id = 3) const bool WIDE = false;  // whether floats can be loaded four at a time
layout(constant_id = 4) const uint DIM = 32;      // the head size, rounded up to a multiple of 32
layout(constant_id = 5) const bool IS_HALF = false; // the keys and values
layout(constant_id = 6) const uint VARIANT = 0;     // of a file that has two

#define THREADS gl_WorkGroupSize.x
#define WORKER gl_LocalInvocationID.x

#define EACH(index, count) [[unroll]] for (uint index = 0; index < (count); index++)

#define ARGUMENTS layout(push_constant, std430) uniform Arguments
#define BASES_AND_ITEMS uint bases[6], items

// Declares the array `name`. Several of them may view one binding.
#define INPUT(index, type, name)                                                                   \
  layout(binding = index, std430) readonly buffer name##_block { type name[]; }
#define OUTPUT(index, type, name)                                                                  \
  layout(binding = index, std430) buffer name##_block { type name[]; }

// The index of an operand's first 4-byte element.
#define BASE(index) (a.bases[index] / 4)

// A grid that is longer than the device allows is folded into rows.
uint group_id() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }
uint thread_id() { return group_id() * THREADS + WORKER; }

uint ceil_div(uint x, uint y) { return (x + y - 1) / y; }

float sum4(vec4 values) { return (values.x + values.y) + (values.z + values.w); }

// The half that starts at byte `at` of the buffer that `word` is from.
float half_in(uint word, uint at) { return unpackHalf2x16(word >> 8 * (at & 2)).x; }
