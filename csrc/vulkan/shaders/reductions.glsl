// Sum and maximum over a workgroup. Every thread must call them, and every thread gets the result.
//
// They assume no subgroup size, and no mapping of threads to subgroups. A kernel that includes this
// file is compiled a second time with NO_SUBGROUPS, for devices without subgroup arithmetic.
#ifndef NO_SUBGROUPS
#extension GL_KHR_shader_subgroup_arithmetic : require
#endif

shared vec4 partial_results[WORKGROUP_SIZE];

vec4 combine(vec4 x, vec4 y, bool is_max) { return is_max ? max(x, y) : x + y; }

vec4 workgroup_reduce(vec4 value, bool is_max) {
#ifdef NO_SUBGROUPS
  const uint parts = WORKGROUP_SIZE, part = TID;
  const bool is_writer = true;
#else
  if (is_max)
    value = subgroupMax(value);
  else
    value = subgroupAdd(value);
  const uint parts = gl_NumSubgroups, part = gl_SubgroupID;
  const bool is_writer = subgroupElect();
#endif
  if (parts > 1) {
    barrier(); // other threads may still be reading the previous reduction
    if (is_writer)
      partial_results[part] = value;
    barrier();
    value = partial_results[0];
    for (uint i = 1; i < parts; i++)
      value = combine(value, partial_results[i], is_max);
  }
  return value;
}

vec4 workgroup_sum(vec4 value) { return workgroup_reduce(value, false); }
vec4 workgroup_max(vec4 value) { return workgroup_reduce(value, true); }
