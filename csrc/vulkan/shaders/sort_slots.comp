// Sorts the slots of a product by expert. `order` consists of runs of `run` places, and each run
// holds slots of one expert and then NO_SLOT. One workgroup places the slots of one expert.
//
// Expert e starts at run e + (the slots of earlier experts) / run. That leaves room for all its
// slots, and needs no other workgroup's result. With `is_sparse`, there are so many experts
// that it is shorter to reserve a run for each slot.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  uint slots, run, is_sparse;
} a;
INPUT(0, uint, ids);
OUTPUT(1, uint, order);

shared uvec2 counts[WORKGROUP_SIZE]; // each thread's slots of earlier experts, and of this one

void main() {
  const uint expert = workgroup_id(), share = ceil_div(a.slots, WORKGROUP_SIZE);
  if (expert >= a.items)
    return;
  const uint begin = min(TID * share, a.slots), end = min(begin + share, a.slots);
  uvec2 count = uvec2(0);
  for (uint slot = begin; slot < end; slot++) {
    const uint id = ids[BASE(0) + 2 * slot];
    count += uvec2(id < expert, id == expert);
  }
  counts[TID] = count;
  barrier();
  uint place = 0;
  count = uvec2(0);
  [[dont_unroll]] for (uint i = 0; i < WORKGROUP_SIZE; i++) {
    place = i == TID ? count.y : place;
    count += counts[i];
  }
  const uint first = BASE(1) + (a.is_sparse != 0 ? count.x : expert + count.x / a.run) * a.run;
  for (uint slot = begin; slot < end; slot++)
    if (ids[BASE(0) + 2 * slot] == expert)
      order[first + place++] = slot;
  const uint runs = a.is_sparse != 0 ? count.y : 1 + (count.x % a.run + count.y) / a.run;
  for (uint i = count.y + TID; i < runs * a.run; i += WORKGROUP_SIZE)
    order[first + i] = NO_SLOT;
}
