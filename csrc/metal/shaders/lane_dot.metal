// One lane's part of a matvec: the dot product of 16 weights with 16 activations.
//
// `load_x` puts the activations in registers once, and `dot` is then called for several rows. The
// general version works for any format through its decoder. The commonest formats are specialized
// to multiply the codes as they are and apply the scale once, to the sum.

// Four activations, with zeros past the end of the vector.
inline float4 load_padded(device const float *x, uint col, uint cols) {
  if (col + 4 <= cols)
    return load4(x + col);
  return float4(col < cols ? x[col] : 0, col + 1 < cols ? x[col + 1] : 0,
                col + 2 < cols ? x[col + 2] : 0, 0.0f);
}

struct XRegisters {
  float4 x[4];
  float sums[2]; // of the activations, to be multiplied by the zero point or bias
};

template <class Format> struct LaneDot {
  static void load_x(thread XRegisters &registers, device const float *x, uint piece, uint cols) {
    EACH(i, 4) {
      registers.x[i] = load_padded(x, 16 * piece + 4 * i, cols);
    }
  }

  static float dot(thread const XRegisters &registers, thread const Row &row, uint piece) {
    float sum = 0;
    EACH(i, 4) {
      sum += metal::dot(registers.x[i], Format::decode(row, piece, i));
    }
    return sum;
  }
};

// `masked_nibbles` saves the shifts by leaving each nibble where it is, worth 1, 16, 256 or 4096
// times its code. The activations are divided by the same factors to make up for that.
inline float4 undo_nibble_shifts(float4 x) {
  return x * float4(1.0f, 1.0f / 16, 1.0f / 256, 1.0f / 4096);
}

inline float4 masked_nibbles(device const uchar *from) {
  uint pair = load_u16(from);
  return float4(float(pair & 0xf), float(pair & 0xf0), float(pair & 0xf00), float(pair & 0xf000));
}

// Loads the activations for 8 bytes of codes: `low` for the low nibbles, `high` for the high ones.
inline void load_x_for_nibbles(thread XRegisters &registers, device const float *low,
                               device const float *high) {
  EACH(i, 4) {
    registers.x[i] =
        undo_nibble_shifts(float4(low[2 * i], high[2 * i], low[2 * i + 1], high[2 * i + 1]));
  }
  registers.sums[0] = sum4(load4(low) + load4(low + 4));
  registers.sums[1] = sum4(load4(high) + load4(high + 4));
}

// The products of the low nibbles are summed in .x and .z, and those of the high ones in .y and .w.
inline float4 dot_nibbles(thread const XRegisters &registers, device const uchar *bytes) {
  float4 sums = float4(0.0f);
  EACH(i, 4) {
    sums += registers.x[i] * masked_nibbles(bytes + 2 * i);
  }
  return sums;
}

template <> struct LaneDot<q4_0> {
  static void load_x(thread XRegisters &registers, device const float *x, uint piece, uint) {
    x += piece / 2 * 32 + piece % 2 * 8;
    load_x_for_nibbles(registers, x, x + 16);
  }

  static float dot(thread const XRegisters &registers, thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    float sum = sum4(dot_nibbles(registers, block + 2 + piece % 2 * 8));
    return load_f16(block) * (sum - 8 * (registers.sums[0] + registers.sums[1]));
  }
};

template <> struct LaneDot<q4_k> {
  static void load_x(thread XRegisters &registers, device const float *x, uint piece, uint) {
    x += piece / 4 * 64 + piece % 4 * 8;
    load_x_for_nibbles(registers, x, x + 32);
  }

  static float dot(thread const XRegisters &registers, thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    float4 sums = dot_nibbles(registers, block + 16 + piece % 16 * 8);
    uint group = piece / 4 % 4 * 2;
    return k_scale_or_min(block, group, 0) * (sums.x + sums.z) -
           k_scale_or_min(block, group, 1) * registers.sums[0] +
           k_scale_or_min(block, group + 1, 0) * (sums.y + sums.w) -
           k_scale_or_min(block, group + 1, 1) * registers.sums[1];
  }
};

template <> struct LaneDot<affine4> {
  static void load_x(thread XRegisters &registers, device const float *x, uint piece, uint) {
    registers.sums[0] = 0;
    EACH(i, 4) {
      float4 four = load4(x + 16 * piece + 4 * i);
      registers.x[i] = undo_nibble_shifts(four);
      registers.sums[0] += sum4(four);
    }
  }

  static float dot(thread const XRegisters &registers, thread const Row &row, uint piece) {
    return affine_parameter(row, row.scales, piece) *
               sum4(dot_nibbles(registers, row.data + 8 * piece)) +
           affine_parameter(row, row.biases, piece) * registers.sums[0];
  }
};

// A lane takes the same four columns from four runs of 32. Their codes fill exactly three words, so
// no byte is loaded by two lanes.
template <> struct LaneDot<q6_k> {
  static void load_x(thread XRegisters &registers, device const float *x, uint piece, uint) {
    EACH(i, 4) {
      registers.x[i] = load4(x + piece / 8 * 128 + 32 * i + piece % 8 * 4);
    }
  }

  static float dot(thread const XRegisters &registers, thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    uint first = piece / 8 % 2 * 4, within = piece % 8 * 4;
    float sum = 0;
    EACH(i, 4) {
      sum += q6_k::sub_scale(block, first + i, within) *
             metal::dot(registers.x[i], q6_k::levels(block, first + i, within));
    }
    return load_f16(block + 208) * sum;
  }
};

template <> struct LaneDot<q8_0> {
  static void load_x(thread XRegisters &registers, device const float *x, uint piece, uint) {
    EACH(i, 4) {
      registers.x[i] = load4(x + 16 * piece + 4 * i);
    }
  }

  static float dot(thread const XRegisters &registers, thread const Row &row, uint piece) {
    device const uchar *block = block_of(row, piece);
    float sum = 0;
    EACH(i, 4) {
      sum += metal::dot(registers.x[i], unpack_i8x4(load_u32(block + 2 + piece % 2 * 16 + 4 * i)));
    }
    return load_f16(block) * sum;
  }
};
