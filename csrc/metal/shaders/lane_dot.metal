// One lane's part of a matvec: the dot product of 16 weights with 16 activations.
//
// `load_x` and `load_w` fill registers, so a kernel can reuse the activations for several rows and
// the weights for several vectors. The general version works for any format through its decoder.
// The commonest formats are specialized to multiply the codes and apply the scale once, to the sum.

// Four activations, with zeros past the end of the vector.
inline float4 load_padded(device const float *x, uint col, uint cols) {
  if (col + 4 <= cols)
    return load4(x + col);
  return float4(col < cols ? x[col] : 0, col + 1 < cols ? x[col + 1] : 0,
                col + 2 < cols ? x[col + 2] : 0, 0.0f);
}

struct XRegisters {
  float4 values[4];
  float sums[2]; // of the activations, to be multiplied by the zero point or bias
};

// Each format fills only the fields that it needs.
struct WRegisters {
  float4 values[4];
  float block_scale, scales[4], biases[2];
};

inline float dot16(thread const WRegisters &w, thread const XRegisters &x) {
  float sum = 0;
  EACH(i, 4) {
    sum += dot(x.values[i], w.values[i]);
  }
  return sum;
}

template <class Format> struct LaneDot {
  static void load_x(thread XRegisters &x, device const float *from, uint piece, uint cols) {
    EACH(i, 4) {
      x.values[i] = load_padded(from, 16 * piece + 4 * i, cols);
    }
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint piece) {
    EACH(i, 4) {
      w.values[i] = Format::decode(row, piece, i);
    }
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) { return dot16(w, x); }
};

// Loads 8 bytes of codes. It saves the shifts by leaving each nibble where it is, worth 1, 16, 256
// or 4096 times its code.
inline void load_masked_nibbles(thread WRegisters &w, device const uchar *bytes) {
  EACH(i, 4) {
    uint pair = load_u16(bytes + 2 * i);
    w.values[i] =
        float4(float(pair & 0xf), float(pair & 0xf0), float(pair & 0xf00), float(pair & 0xf000));
  }
}

// Divides four activations by the same factors.
inline float4 undo_nibble_shifts(float4 x) {
  return x * float4(1.0f, 1.0f / 16, 1.0f / 256, 1.0f / 4096);
}

// Loads the activations for 8 bytes of codes: `low` for the low nibbles, `high` for the high ones.
inline void load_x_for_nibbles(thread XRegisters &x, device const float *low,
                               device const float *high) {
  EACH(i, 4) {
    x.values[i] =
        undo_nibble_shifts(float4(low[2 * i], high[2 * i], low[2 * i + 1], high[2 * i + 1]));
  }
  x.sums[0] = sum4(load4(low) + load4(low + 4));
  x.sums[1] = sum4(load4(high) + load4(high + 4));
}

// The products of the low nibbles are summed in .x and .z, and those of the high ones in .y and .w.
inline float4 dot_nibbles(thread const WRegisters &w, thread const XRegisters &x) {
  float4 sums = float4(0.0f);
  EACH(i, 4) {
    sums += x.values[i] * w.values[i];
  }
  return sums;
}

template <> struct LaneDot<q4_0> {
  static void load_x(thread XRegisters &x, device const float *from, uint piece, uint) {
    from += piece / 2 * 32 + piece % 2 * 8;
    load_x_for_nibbles(x, from, from + 16);
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    load_masked_nibbles(w, block + 2 + piece % 2 * 8);
    w.block_scale = load_f16(block);
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    return w.block_scale * (sum4(dot_nibbles(w, x)) - 8 * (x.sums[0] + x.sums[1]));
  }
};

template <> struct LaneDot<q4_k> {
  static void load_x(thread XRegisters &x, device const float *from, uint piece, uint) {
    from += piece / 4 * 64 + piece % 4 * 8;
    load_x_for_nibbles(x, from, from + 32);
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    load_masked_nibbles(w, block + 16 + piece % 16 * 8);
    EACH(i, 2) {
      w.scales[i] = k_scale_or_min(block, piece / 4 % 4 * 2 + i, 0);
      w.biases[i] = -k_scale_or_min(block, piece / 4 % 4 * 2 + i, 1);
    }
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    float4 sums = dot_nibbles(w, x);
    return w.scales[0] * (sums.x + sums.z) + w.biases[0] * x.sums[0] +
           w.scales[1] * (sums.y + sums.w) + w.biases[1] * x.sums[1];
  }
};

template <> struct LaneDot<affine4> {
  static void load_x(thread XRegisters &x, device const float *from, uint piece, uint) {
    x.sums[0] = 0;
    EACH(i, 4) {
      float4 four = load4(from + 16 * piece + 4 * i);
      x.values[i] = undo_nibble_shifts(four);
      x.sums[0] += sum4(four);
    }
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint piece) {
    load_masked_nibbles(w, row.data + 8 * piece);
    w.scales[0] = affine_parameter(row, row.scales, piece);
    w.biases[0] = affine_parameter(row, row.biases, piece);
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    return w.scales[0] * sum4(dot_nibbles(w, x)) + w.biases[0] * x.sums[0];
  }
};

// A lane takes the same four columns from four runs of 32. Their codes fill exactly three words, so
// each word that it loads is used whole.
template <> struct LaneDot<q6_k> {
  static void load_x(thread XRegisters &x, device const float *from, uint piece, uint) {
    EACH(i, 4) {
      x.values[i] = load4(from + piece / 8 * 128 + 32 * i + piece % 8 * 4);
    }
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    uint first = piece / 8 % 2 * 4, within = piece % 8 * 4;
    EACH(i, 4) {
      w.values[i] = q6_k::levels(block, first + i, within);
      w.scales[i] = q6_k::sub_scale(block, first + i, within);
    }
    w.block_scale = load_f16(block + 208);
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    float sum = 0;
    EACH(i, 4) {
      sum += w.scales[i] * metal::dot(x.values[i], w.values[i]);
    }
    return w.block_scale * sum;
  }
};

template <> struct LaneDot<q8_0> {
  static void load_x(thread XRegisters &x, device const float *from, uint piece, uint) {
    EACH(i, 4) {
      x.values[i] = load4(from + 16 * piece + 4 * i);
    }
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    EACH(i, 4) {
      w.values[i] = unpack_i8x4(load_u32(block + 2 + piece % 2 * 16 + 4 * i));
    }
    w.block_scale = load_f16(block);
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    return w.block_scale * dot16(w, x);
  }
};
