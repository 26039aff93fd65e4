// The specialization constants, macros and small functions that every kernel includes.
//
// Each .comp file is one kernel. Its operands are bindings 0, 1, ..., with the results last. A
// binding must start at a multiple of the device's alignment, so the push constants begin with
// a byte for each operand: its offset within its binding. Next comes `items`, the number of
// work items, each for one thread or one workgroup. Threads past the last item must return.
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_spirv_intrinsics : require

// SignedZeroInfNanPreserve. Without it, a driver may assume that there is no NaN or infinity.
spirv_execution_mode(capabilities = [4466], 4461, 32);

// VulkanShaders, in _backends/gpu/shaders.py, passes these in the order of their ids.
layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint FORMAT = 0;         // the index in csrc/formats/formats.def
layout(constant_id = 2) const uint BLOCK_WEIGHTS = 1;  // the size of a block, from the same table
layout(constant_id = 3) const uint BLOCK_BYTES = 1;    // of formats that the CPU kernels use
layout(constant_id = 4) const uint ALIGNMENT = 1;      // divides the address of every block
layout(constant_id = 5) const bool LOADS_VEC4 = false; // whether x, k and v are aligned for that
layout(constant_id = 6) const uint DIM = 32;           // the head size, rounded up to 32
layout(constant_id = 7) const uint KV_TYPE = 0;        // the fq_type of the keys and values
layout(constant_id = 8) const uint VARIANT = 0;        // selects the kernel in a file that has two
layout(constant_id = 9) const bool IS_SPLIT = false;   // the layout of gpu/split_rows.py
layout(constant_id = 10) const uint ROWS = 4;          // of a matvec, for each workgroup
layout(constant_id = 11) const uint TILE_VECTORS = 32; // the tile of a product
layout(constant_id = 12) const uint TILE_OUTPUTS = 64;

#define WORKGROUP_SIZE gl_WorkGroupSize.x
#define TID gl_LocalInvocationID.x

#define EACH(index, count) [[unroll]] for (uint index = 0; index < (count); index++)

#define ARGUMENTS layout(push_constant, std430) uniform Arguments
#define BASES_AND_ITEMS uint packed_bases[6], items

// Declares the array `name`. Arrays of several types may alias one binding.
#define INPUT(index, type, name)                                                                   \
  layout(binding = index, std430) readonly buffer name##_block { type name[]; }
#define OUTPUT(index, type, name)                                                                  \
  layout(binding = index, std430) buffer name##_block { type name[]; }

// A fused launch has a set of 8 operands for each of up to three matrices or arrays. These declare
// a binding in all three, and IN_SET(name) is the array of the set that `operand_set` selects. That
// must be the same throughout a workgroup.
#define INPUTS(index, type, name)                                                                  \
  layout(binding = index, std430) readonly buffer name##_block { type name[]; }                    \
  name##_sets[3]
#define OUTPUTS(index, type, name)                                                                 \
  layout(binding = index, std430) buffer name##_block { type name[]; }                             \
  name##_sets[3]
#define IN_SET(name) name##_sets[operand_set].name
uint operand_set = 0;

// The offset of an operand in its binding, in bytes and in 4-byte elements.
#define BASE_BYTES(operand) (a.packed_bases[(operand) / 4] >> (operand) % 4 * 8 & 255)
#define BASE(operand) (BASE_BYTES(operand) / 4)
#define OF_SET(index) (8 * operand_set + (index))

const uint NO_SLOT = 0xffffffffu; // fills the unused places of a batch

// The host folds a grid that exceeds the device's limit along x into two dimensions.
uint workgroup_id() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }
uint thread_id() { return workgroup_id() * WORKGROUP_SIZE + TID; }

uint ceil_div(uint x, uint y) { return (x + y - 1) / y; }

float sum4(vec4 values) {
  precise const float sum = (values.x + values.y) + (values.z + values.w);
  return sum;
}

// Two float16 values. A driver's unpackHalf2x16 may flush subnormals to zero, which would erase
// every block with a scale below 6e-5, so those are converted as integers.
vec2 unpack_f16x2(uint word) {
  const uvec2 halves = uvec2(word, word >> 16);
  const uvec2 magnitudes = floatBitsToUint(vec2(halves & 0x3ff) * (1.0 / 16777216.0));
  const vec2 subnormals = uintBitsToFloat(magnitudes | (halves & 0x8000) << 16);
  return mix(unpackHalf2x16(word), subnormals, equal(halves & 0x7c00, uvec2(0)));
}

// A head in a q8_0 cache is its int8 values, and then a float scale for each 32.
uint q8_head_bytes(uint dim) { return dim + dim / 8; }

// The float16 at byte offset `at` of a buffer, given the aligned word that contains it.
float extract_half(uint word, uint at) { return unpack_f16x2(word >> 8 * (at & 2)).x; }
