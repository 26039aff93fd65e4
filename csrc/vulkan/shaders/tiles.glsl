// Multiplies two matrices in shared memory. Each thread accumulates 4 x 4 results.
//
// LEFT and RIGHT are both indexed first by the reduction axis (the "depth").
// They hold floats, since halves would overflow on large activations. Their rows are padded to
// avoid bank conflicts when threads write down a column.

const uint TILE_DEPTH = 32, TILE_LEFT = TILE_VECTORS, TILE_RIGHT = TILE_OUTPUTS;

shared float left_tile[TILE_DEPTH * (TILE_LEFT + 4)];
shared float right_tile[TILE_DEPTH * (TILE_RIGHT + 4)];

#define LEFT(depth, index) left_tile[(depth) * (TILE_LEFT + 4) + (index)]
#define RIGHT(depth, index) right_tile[(depth) * (TILE_RIGHT + 4) + (index)]

// The first of this thread's four columns of each matrix.
#define THREAD_LEFT (TID / (TILE_RIGHT / 4) * 4)
#define THREAD_RIGHT (TID % (TILE_RIGHT / 4) * 4)

#define TILE_VEC4(TILE, depth, first)                                                              \
  vec4(TILE(depth, first), TILE(depth, first + 1), TILE(depth, first + 2), TILE(depth, first + 3))

mat4 add_outer_product(mat4 sums, vec4 left, vec4 right) {
  precise const mat4 result = mat4(fma(left, right.xxxx, sums[0]), fma(left, right.yyyy, sums[1]),
                                   fma(left, right.zzzz, sums[2]), fma(left, right.wwww, sums[3]));
  return result;
}

// Adds the product to sums[right][left], between barriers. If `is_masked`, a negative value in LEFT
// marks a term to leave out, so that a NaN in RIGHT does not reach that result. Both loops must
// round alike, since which one a row gets depends on the other rows of its tile.
void multiply_tiles(inout mat4 sums, bool is_masked) {
  barrier();
  if (is_masked) {
    for (uint depth = 0; depth < TILE_DEPTH; depth++) {
      const vec4 left = TILE_VEC4(LEFT, depth, THREAD_LEFT);
      const mat4 added = add_outer_product(sums, left, TILE_VEC4(RIGHT, depth, THREAD_RIGHT));
      EACH(i, 4) {
        sums[i] = mix(added[i], sums[i], lessThan(left, vec4(0)));
      }
    }
  } else {
    for (uint depth = 0; depth < TILE_DEPTH; depth++)
      sums = add_outer_product(sums, TILE_VEC4(LEFT, depth, THREAD_LEFT),
                               TILE_VEC4(RIGHT, depth, THREAD_RIGHT));
  }
  barrier();
}
