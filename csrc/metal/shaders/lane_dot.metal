// One lane's part of a matvec: the dot product of one unit of a row with as many activations.
//
// A unit is WEIGHTS weights, 16 or 32, chosen so that no two lanes load the same codes. `load_x`
// and `load_w` fill registers, so a kernel can reuse the activations for several rows and the
// weights for several vectors. The general version works for any format through its decoder. The
// others multiply the levels, and apply the scale once, to the sum.

// Four activations, with zeros past the end of the vector.
inline float4 load_padded(device const float *x, uint col, uint cols) {
  if (col + 4 <= cols)
    return load4(x + col);
  return float4(col < cols ? x[col] : 0, col + 1 < cols ? x[col + 1] : 0,
                col + 2 < cols ? x[col + 2] : 0, 0.0f);
}

// Each format fills only the fields that it needs.
struct XRegisters {
  float4 values[8];
  float sums[2]; // of the activations, to be multiplied by the zero point or bias
};

struct WRegisters {
  float4 values[8];
  float block_scale, scales[4], biases[2];
};

// Over the unit's first 16 weights, or with `part` 1, its last.
inline float dot16(thread const WRegisters &w, thread const XRegisters &x, uint part = 0) {
  float sum = 0;
  EACH(i, 4) {
    sum += dot(x.values[4 * part + i], w.values[4 * part + i]);
  }
  return sum;
}

template <class Format, class = void> struct LaneDot {
  enum { WEIGHTS = 16 };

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

template <class Format>
inline void load_scaling(thread WRegisters &w, thread const Row &row, uint piece, uint part) {
  w.scales[part] = Format::scale(row, piece);
  w.biases[part] = Format::bias(row, piece);
}

// The first part unpacks the scales and mins of both.
template <>
inline void load_scaling<q5_k>(thread WRegisters &w, thread const Row &row, uint piece, uint part) {
  if (part > 0)
    return;
  const float4 scales_and_mins = k_scales_and_mins(block_of(row, piece), piece / 4 % 4);
  EACH(i, 2) {
    w.scales[i] = scales_and_mins[i];
    w.biases[i] = -scales_and_mins[2 + i];
  }
}

// For a SCALED format. A unit is one piece, or the two that share their bytes.
template <class Format> struct LaneDot<Format, typename Format::IsScaled> {
  enum { PIECES = Format::PAIR_DISTANCE != 0 ? 2 : 1, WEIGHTS = 16 * PIECES };

  static uint piece_of(uint unit, uint part) {
    const uint distance = max(uint(Format::PAIR_DISTANCE), 1u);
    // With `|`, the compiler sees that both parts have the same bytes, and loads them once.
    return (unit / distance * PIECES * distance + unit % distance) | part * distance;
  }

  static void load_x(thread XRegisters &x, device const float *from, uint unit, uint) {
    EACH(part, PIECES) {
      float4 sums = float4(0.0f);
      EACH(i, 4) {
        x.values[4 * part + i] = load4(from + 16 * piece_of(unit, part) + 4 * i);
        sums += x.values[4 * part + i];
      }
      x.sums[part] = sum4(sums);
    }
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint unit) {
    EACH(part, PIECES) {
      EACH(i, 4) {
        w.values[4 * part + i] = Format::levels(row, piece_of(unit, part), i);
      }
      load_scaling<Format>(w, row, piece_of(unit, part), part);
    }
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    float sum = 0;
    EACH(part, PIECES) {
      sum += w.scales[part] * dot16(w, x, part);
      if (Format::HAS_BIAS != 0)
        sum += w.biases[part] * x.sums[part];
    }
    return sum;
  }
};

// Loads 2 * `quads` bytes of codes. It saves the shifts by leaving each nibble where it is, worth
// 1, 16, 256 or 4096 times its code.
inline void load_masked_nibbles(thread WRegisters &w, device const uchar *bytes, uint quads) {
  EACH(i, quads) {
    uint pair = load_u16(bytes + 2 * i);
    w.values[i] =
        float4(float(pair & 0xf), float(pair & 0xf0), float(pair & 0xf00), float(pair & 0xf000));
  }
}

// Divides four activations by the same factors.
inline float4 undo_nibble_shifts(float4 x) {
  return x * float4(1.0f, 1.0f / 16, 1.0f / 256, 1.0f / 4096);
}

// Loads the activations for those bytes: `low` for the low nibbles, and `high` for the high ones.
inline void load_x_for_nibbles(thread XRegisters &x, device const float *low,
                               device const float *high, uint quads) {
  x.sums[0] = x.sums[1] = 0;
  EACH(i, quads / 2) {
    const float4 l = load4(low + 4 * i), h = load4(high + 4 * i);
    x.values[2 * i] = undo_nibble_shifts(float4(l.x, h.x, l.y, h.y));
    x.values[2 * i + 1] = undo_nibble_shifts(float4(l.z, h.z, l.w, h.w));
    x.sums[0] += sum4(l);
    x.sums[1] += sum4(h);
  }
}

// The products of the low nibbles are summed in .x and .z, and those of the high ones in .y and .w.
inline float4 dot_nibbles(thread const WRegisters &w, thread const XRegisters &x, uint quads) {
  float4 sums = float4(0.0f);
  EACH(i, quads) {
    sums += x.values[i] * w.values[i];
  }
  return sums;
}

template <> struct LaneDot<q4_0> {
  enum { WEIGHTS = 16 };

  static void load_x(thread XRegisters &x, device const float *from, uint unit, uint) {
    from += unit / 2 * 32 + unit % 2 * 8;
    load_x_for_nibbles(x, from, from + 16, 4);
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint unit) {
    device const uchar *block = block_of(row, unit);
    load_masked_nibbles(w, block + 2 + unit % 2 * 8, 4);
    w.block_scale = load_f16(block);
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    return w.block_scale * (sum4(dot_nibbles(w, x, 4)) - 8 * (x.sums[0] + x.sums[1]));
  }
};

// A unit is 16 bytes, which hold half of each of two groups.
template <> struct LaneDot<q4_k> {
  enum { WEIGHTS = 32 };

  static void load_x(thread XRegisters &x, device const float *from, uint unit, uint) {
    from += unit / 2 * 64 + unit % 2 * 16;
    load_x_for_nibbles(x, from, from + 32, 8);
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint unit) {
    device const uchar *block = block_of(row, 2 * unit);
    load_masked_nibbles(w, block + 16 + unit % 8 * 16, 8);
    const float4 scales_and_mins = k_scales_and_mins(block, unit / 2 % 4);
    EACH(i, 2) {
      w.scales[i] = scales_and_mins[i];
      w.biases[i] = -scales_and_mins[2 + i];
    }
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    float4 sums = dot_nibbles(w, x, 8);
    return w.scales[0] * (sums.x + sums.z) + w.biases[0] * x.sums[0] +
           w.scales[1] * (sums.y + sums.w) + w.biases[1] * x.sums[1];
  }
};

template <> struct LaneDot<affine4> {
  enum { WEIGHTS = 16 };

  static void load_x(thread XRegisters &x, device const float *from, uint piece, uint) {
    x.sums[0] = 0;
    EACH(i, 4) {
      float4 four = load4(from + 16 * piece + 4 * i);
      x.values[i] = undo_nibble_shifts(four);
      x.sums[0] += sum4(four);
    }
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint piece) {
    load_masked_nibbles(w, row.data + 8 * piece, 4);
    w.scales[0] = affine_parameter(row, row.scales, piece);
    w.biases[0] = affine_parameter(row, row.biases, piece);
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    return w.scales[0] * sum4(dot_nibbles(w, x, 4)) + w.biases[0] * x.sums[0];
  }
};

// For formats whose bytes hold fields of four runs of 32 weights. A unit is the same four columns
// of each run, so each word that a lane loads is used whole.
inline void load_x_for_four_runs(thread XRegisters &x, device const float *from, uint unit) {
  EACH(i, 4) {
    x.values[i] = load4(from + unit / 8 * 128 + 32 * i + unit % 8 * 4);
  }
}

template <> struct LaneDot<q6_k> {
  enum { WEIGHTS = 16 };

  static void load_x(thread XRegisters &x, device const float *from, uint unit, uint) {
    load_x_for_four_runs(x, from, unit);
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint unit) {
    device const uchar *block = block_of(row, unit);
    uint first = unit / 8 % 2 * 4, within = unit % 8 * 4;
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

template <> struct LaneDot<i2_s> {
  enum { WEIGHTS = 16 };

  static void load_x(thread XRegisters &x, device const float *from, uint unit, uint) {
    load_x_for_four_runs(x, from, unit);
  }

  static void load_w(thread WRegisters &w, thread const Row &row, uint unit) {
    const uint bytes = load_u32(block_of(row, unit) + unit % 8 * 4);
    EACH(i, 4) {
      w.values[i] = unpack_u8x4(bytes >> (6 - 2 * i) & 0x03030303u) - 1.0f;
    }
    w.block_scale = load_f32(row.scales);
  }

  static float dot(thread const WRegisters &w, thread const XRegisters &x) {
    return w.block_scale * dot16(w, x);
  }
};
