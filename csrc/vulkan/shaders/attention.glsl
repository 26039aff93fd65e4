// What the two attention kernels share. Both keep an online softmax.
//
// The queries of the heads that share a KV head are the rows of one matrix, in order of position,
// so that a key is read once for several of them. Rows beyond the end stand for the last.

ARGUMENTS {
  BASES_AND_ITEMS;
  uint queries, heads, kv_heads, dim, window, keys, has_position, is_half, k_start, v_start, parts;
  float scale;
} a;

INPUT(0, float, q);
INPUT(1, uint, k);
INPUT(1, uvec2, k_pairs);
INPUT(1, uvec4, k_quads);
INPUT(2, uint, v);
INPUT(2, uvec2, v_pairs);
INPUT(2, uvec4, v_quads);
INPUT(3, uint, position);
OUTPUT(4, float, y);

const float LOWEST = -3.4028234e38; // the peak before any key has been seen

uint kv_head, sharing, row_count, past; // `past` keys come before the first query

void open_rows(uint head) {
  kv_head = head;
  sharing = a.heads / a.kv_heads;
  row_count = a.queries * sharing;
  past = a.keys + (a.has_position != 0 ? position[BASE(3)] : 0) - a.queries;
}

// A row's place among the (queries, heads) of q and y.
uint place_of(uint row) {
  row = min(row, row_count - 1);
  return row / sharing * a.heads + kv_head * sharing + row % sharing;
}

// Four rows see the keys from their first_keys up to their end_keys.
uvec4 end_keys(uint row) { return past + min(row + uvec4(0, 1, 2, 3), row_count - 1) / sharing + 1; }
uvec4 first_keys(uint row) { return end_keys(row) - min(end_keys(row), a.window); }

bvec4 sees(uint key, uvec4 firsts, uvec4 ends) { return lessThan(key - firsts, ends - firsts); }

float load_query(uint row, uint d) {
  return d < a.dim ? q[BASE(0) + place_of(row) * a.dim + d] * a.scale : 0;
}

// Defines a function that gives dimensions d to d + 3 of a key or a value, and zeros beyond `dim`.
#define CACHE_READER(name, array, start)                                                           \
  vec4 name(uint key, uint d) {                                                                    \
    const uint size = IS_HALF ? 2 : 4, first = start + (key * a.kv_heads + kv_head) * a.dim * size; \
    vec4 values;                                                                                   \
    if (WIDE && IS_HALF) {                                                                         \
      const uvec2 words = array##_pairs[first / 8 + min(d, a.dim - 4) / 4];                        \
      values = vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));                             \
    } else if (WIDE) {                                                                             \
      values = uintBitsToFloat(array##_quads[first / 16 + min(d, a.dim - 4) / 4]);                 \
    } else {                                                                                       \
      EACH(i, 4) {                                                                                 \
        const uint at = first + min(d + i, a.dim - 1) * size, word = array[at / 4];                \
        values[i] = IS_HALF ? half_in(word, at) : uintBitsToFloat(word);                           \
      }                                                                                            \
    }                                                                                              \
    return mix(vec4(0), values, lessThan(d + uvec4(0, 1, 2, 3), uvec4(a.dim)));                    \
  }

CACHE_READER(load_key, k, a.bases[1] + a.k_start)
CACHE_READER(load_value, v, a.bases[2] + a.v_start)
