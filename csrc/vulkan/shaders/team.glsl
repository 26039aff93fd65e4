// Reductions over a workgroup, which every thread must reach, and whose result all of them get.
//
// They assume neither a subgroup size nor which threads are in which subgroup. A file that includes
// this is also compiled with PLAIN, for devices without subgroup arithmetic.
#ifndef PLAIN
#extension GL_KHR_shader_subgroup_arithmetic : require
#endif

shared vec4 team_parts[THREADS];

vec4 combined(vec4 x, vec4 y, bool is_max) { return is_max ? max(x, y) : x + y; }

vec4 team_reduce(vec4 value, bool is_max) {
#ifdef PLAIN
  const uint parts = THREADS, part = WORKER;
  const bool speaks = true;
#else
  if (is_max)
    value = subgroupMax(value);
  else
    value = subgroupAdd(value);
  const uint parts = gl_NumSubgroups, part = gl_SubgroupID;
  const bool speaks = subgroupElect();
#endif
  if (parts > 1) {
    barrier(); // for the readers of the last reduction
    if (speaks)
      team_parts[part] = value;
    barrier();
    value = team_parts[0];
    for (uint i = 1; i < parts; i++)
      value = combined(value, team_parts[i], is_max);
  }
  return value;
}

vec4 team_sum(vec4 value) { return team_reduce(value, false); }
vec4 team_max(vec4 value) { return team_reduce(value, true); }
