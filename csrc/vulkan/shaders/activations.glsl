// Loads the activations of a product, which are binding 3.

INPUT(3, float, x);
INPUT(3, vec4, x_vec4);

// Elements `index` to `index + 3` of the vector that starts at `first`, with zeros from `end` on.
vec4 load_x4(uint first, uint index, uint end) {
  first += BASE(3);
  if (LOADS_VEC4)
    return mix(vec4(0), x_vec4[(first + min(index, end - 4)) / 4], bvec4(index < end));
  const uvec4 indices = index + uvec4(0, 1, 2, 3), at = first + min(indices, end - 1);
  return mix(vec4(0), vec4(x[at.x], x[at.y], x[at.z], x[at.w]), lessThan(indices, uvec4(end)));
}
