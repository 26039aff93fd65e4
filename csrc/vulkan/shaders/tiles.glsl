// A product of two tiles in shared memory, by 128 threads. Each has 4 x 4 of the 32 x 64 results.
//
// The tiles hold floats, since halves would overflow on large activations. Their rows are padded,
// so that threads which write down a column use different banks.

const uint DEPTH = 32, LEFTS = 32, RIGHTS = 64;

shared float left_tile[DEPTH * (LEFTS + 4)];
shared float right_tile[DEPTH * (RIGHTS + 4)];

#define LEFT(depth, index) left_tile[(depth) * (LEFTS + 4) + (index)]
#define RIGHT(depth, index) right_tile[(depth) * (RIGHTS + 4) + (index)]
#define OWN_LEFT (WORKER / 16 * 4)
#define OWN_RIGHT (WORKER % 16 * 4)

#define QUAD(TILE, depth, first)                                                                   \
  vec4(TILE(depth, first), TILE(depth, first + 1), TILE(depth, first + 2), TILE(depth, first + 3))

// Adds to sums[right][left], between barriers. If `is_masked`, a negative value on the left stands
// for a term that is left out, whatever is on the right.
void multiply_tiles(inout mat4 sums, bool is_masked) {
  barrier();
  if (is_masked) {
    for (uint depth = 0; depth < DEPTH; depth++) {
      const vec4 left = QUAD(LEFT, depth, OWN_LEFT), right = QUAD(RIGHT, depth, OWN_RIGHT);
      EACH(i, 4) {
        sums[i] = mix(sums[i] + left * right[i], sums[i], lessThan(left, vec4(0)));
      }
    }
  } else {
    for (uint depth = 0; depth < DEPTH; depth++)
      sums += outerProduct(QUAD(LEFT, depth, OWN_LEFT), QUAD(RIGHT, depth, OWN_RIGHT));
  }
  barrier();
}
