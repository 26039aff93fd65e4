// Everything between the Q, K and V products and attention, for up to three arrays of heads.
//
//   for each head of each array:     one threadgroup
//     h = amplitude * rope(norm(x + bias))     each part is optional
//     store h in y, which may be a cache

enum { ROTATES = 1, APPENDS = 2, TO_HALF = 4, READS_BACK = 8 };

struct HeadSet {
  uint first_item, heads; // `heads` is the number in a row
  uint bias_heads, norm, flags;
  float amplitude;
};

struct HeadsArguments {
  uint items;
  Rotation rotation;
  float sqrt_eps;
  HeadSet sets[3];
};

// `position` is the first row to append at. `readback` gets a second copy of what is appended.
#define HEAD_OPERANDS(n, b1, b2, b3, b4, b5, b6, b7)                                               \
  device const float *x##n [[buffer(b1)]], device const float *bias##n [[buffer(b2)]],             \
      device const float *weight##n [[buffer(b3)]], device const uint *position##n [[buffer(b4)]], \
      device uchar *y##n [[buffer(b5)]], device uint *overflowed##n [[buffer(b6)]],                \
      device uchar *readback##n [[buffer(b7)]]
#define IN_SET(name) from_set(index, name##1, name##2, name##3)

kernel void prepare_heads(constant HeadsArguments &a [[buffer(0)]],
                          HEAD_OPERANDS(1, 1, 2, 3, 4, 5, 6, 7),
                          device const uint *positions [[buffer(8)]],
                          HEAD_OPERANDS(2, 9, 10, 11, 12, 13, 14, 15),
                          device const float *frequencies [[buffer(16)]],
                          HEAD_OPERANDS(3, 17, 18, 19, 20, 21, 22, 23),
                          device const float *factors [[buffer(24)]], THREAD_IDS) {
  threadgroup float partial[MAX_SIMDGROUPS];
  const uint item = id / threads, dim = 2 * a.rotation.pairs;
  const uint index = item < a.sets[1].first_item ? 0 : item < a.sets[2].first_item ? 1 : 2;
  constant HeadSet &set = a.sets[index];
  const uint head = item - set.first_item;
  const ulong first = ulong(head) * dim;
  const ulong skipped =
      set.flags & APPENDS ? ulong(load_index(IN_SET(position), 0)) * set.heads * dim : 0;

  NormedRow row;
  row.x = IN_SET(x) + first;
  row.has_bias = set.bias_heads != 0;
  row.bias = IN_SET(bias) + (row.has_bias ? ulong(head % set.bias_heads) * dim : 0);
  row.weight = IN_SET(weight);
  row.norm = set.norm;
  measure(row, dim, a.sqrt_eps, partial, tid, threads);

  for (uint pair = tid; pair < a.rotation.pairs; pair += threads) {
    float values[2];
    EACH(side, 2) {
      values[side] = normed_at(row, place_of(a.rotation, pair, side));
    }
    if (set.flags & ROTATES)
      rotate_pair(values,
                  angle_of(a.rotation, positions, frequencies, factors, head / set.heads, pair));
    EACH(side, 2) {
      const ulong at = first + place_of(a.rotation, pair, side);
      const float value = set.amplitude == 1 ? values[side] : values[side] * set.amplitude;
      store_float(IN_SET(y), skipped + at, value, set.flags & TO_HALF, IN_SET(overflowed));
      if (set.flags & READS_BACK)
        store_float(IN_SET(readback), at, value, set.flags & TO_HALF, IN_SET(overflowed));
    }
  }
}
