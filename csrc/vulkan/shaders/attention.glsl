// The arguments, indexing and loads that the two attention kernels share.
//
// The query heads that share a KV head are treated as the rows of one matrix, ordered by position
// and then by head, so that a key is loaded once for several rows. The functions below clamp a row
// past the end to the last one.

ARGUMENTS {
  BASES_AND_ITEMS;
  uint queries, heads, kv_heads, dim, window, keys, has_position, kv_type, k_start, v_start, parts;
  float scale;
  uint has_sinks;
} a;

INPUT(0, float, q);
INPUT(1, uint, k);
INPUT(1, uvec2, k_uvec2);
INPUT(1, uvec4, k_uvec4);
INPUT(2, uint, v);
INPUT(2, uvec2, v_uvec2);
INPUT(2, uvec4, v_uvec4);
INPUT(3, uint, position);
OUTPUT(4, float, y);
INPUT(5, float, sinks);

const bool IS_HALF = KV_TYPE == 1, IS_Q8 = KV_TYPE == 3;
const float LOWEST = -3.4028234e38; // the maximum score before the first key

uint kv_head, heads_per_kv, row_count, past; // `past` keys come before the first query

void locate_query_rows(uint head) {
  kv_head = head;
  heads_per_kv = a.heads / a.kv_heads;
  row_count = a.queries * heads_per_kv;
  past = a.keys + (a.has_position != 0 ? position[BASE(3)] : 0) - a.queries;
}

// A row's index along the flattened (queries, heads) axes of q and y.
uint head_index(uint row) {
  row = min(row, row_count - 1);
  return row / heads_per_kv * a.heads + kv_head * heads_per_kv + row % heads_per_kv;
}

// What its head's sink adds to a row's denominator.
float sink_weight(uint row, float max_score) {
  return a.has_sinks != 0 ? exp(sinks[BASE(5) + head_index(row) % a.heads] - max_score) : 0;
}

// For the four rows from `row`: each attends to the keys in [first_keys, end_keys).
uvec4 end_keys(uint row) {
  return past + min(row + uvec4(0, 1, 2, 3), row_count - 1) / heads_per_kv + 1;
}
uvec4 first_keys(uint row) { return end_keys(row) - min(end_keys(row), a.window); }

bvec4 attends_to(uint key, uvec4 firsts, uvec4 ends) {
  return lessThan(key - firsts, ends - firsts);
}

float load_query(uint row, uint d) {
  return d < a.dim ? q[BASE(0) + head_index(row) * a.dim + d] * a.scale : 0;
}

// Defines a function that loads dimensions d to d + 3 of a key or a value, with zeros past `dim`.
#define CACHE_READER(name, array, start)                                                           \
  vec4 name(uint key, uint d) {                                                                    \
    const uint size = IS_HALF ? 2 : 4,                                                             \
               first = start + (key * a.kv_heads + kv_head) * a.dim * size;                        \
    vec4 values;                                                                                   \
    if (IS_Q8) { /* `dim` is then DIM */                                                           \
      const uint head = (start + (key * a.kv_heads + kv_head) * q8_head_bytes(DIM)) / 4;           \
      const uint word = min(d, DIM - 4) / 4;                                                       \
      values = vec4(ivec4(uvec4(array[head + word]) << uvec4(24, 16, 8, 0)) >> 24) *               \
               uintBitsToFloat(array[head + DIM / 4 + word / 8]);                                  \
    } else if (LOADS_VEC4 && IS_HALF) {                                                            \
      const uvec2 words = array##_uvec2[first / 8 + min(d, a.dim - 4) / 4];                        \
      values = vec4(unpack_f16x2(words.x), unpack_f16x2(words.y));                                 \
    } else if (LOADS_VEC4) {                                                                       \
      values = uintBitsToFloat(array##_uvec4[first / 16 + min(d, a.dim - 4) / 4]);                 \
    } else {                                                                                       \
      EACH(i, 4) {                                                                                 \
        const uint at = first + min(d + i, a.dim - 1) * size, word = array[at / 4];                \
        values[i] = IS_HALF ? extract_half(word, at) : uintBitsToFloat(word);                      \
      }                                                                                            \
    }                                                                                              \
    return mix(vec4(0), values, lessThan(d + uvec4(0, 1, 2, 3), uvec4(a.dim)));                    \
  }

CACHE_READER(load_key, k, BASE_BYTES(1) + a.k_start)
CACHE_READER(load_value, v, BASE_BYTES(2) + a.v_start)
