// Finds a row of a weight matrix (always in the in-place layout), and loads its bytes.
//
// The host defines ALIGNMENT (1, 2 or 4), which divides the address of every block and scale and so
// limits the width of a load. It also defines BLOCK_WEIGHTS and BLOCK_BYTES, the size of a block,
// from the same table of formats that the CPU kernels use.

struct Matrix {
  long data_start, row_bytes; // in bytes; the row stride may be negative
  uint rows, cols;
  uint scales_start, biases_start, scale_row_bytes, scale_type, group_log2;
  // A tensor too large for one binding is split into chunks, with a launch for each. A launch
  // handles only the `id_count` row or expert ids that start at `first_id`.
  uint total_rows, first_id, id_count;
};

struct Row {
  device const uchar *data;
  device const uchar *scales;
  device const uchar *biases;
  threadgroup const float *levels; // the format's LEVEL_TABLE, if it has one
  uint cols, scale_type, group_log2;
  bool has_scales; // nvfp4's row factors are optional
};

// Every kernel that reads weights binds these three. Only the formats that need them read the
// scales and biases.
#define MATRIX_OPERANDS                                                                            \
  device const uchar *data [[buffer(1)]], device const uchar *scales [[buffer(2)]],                \
      device const uchar *biases [[buffer(3)]]

inline void locate_row(thread Row &row, constant Matrix &w, device const uchar *data,
                       device const uchar *scales, device const uchar *biases,
                       threadgroup const float *levels, long index) {
  row.data = data + (w.data_start + index * w.row_bytes);
  row.scales = scales + (w.scales_start + index * w.scale_row_bytes);
  row.biases = biases + (w.biases_start + index * w.scale_row_bytes);
  row.has_scales = w.scale_row_bytes != 0;
  row.levels = levels;
  row.cols = w.cols;
  row.scale_type = w.scale_type;
  row.group_log2 = w.group_log2;
}

// The row that is `index` rows after `top`.
inline void locate_row_below(thread Row &row, constant Matrix &w, thread const Row &top,
                             long index) {
  locate_row(row, w, top.data - w.data_start, top.scales - w.scales_start,
             top.biases - w.biases_start, top.levels, index);
}

// The block that holds weights 16 * piece to 16 * piece + 15 of a quantized row.
inline device const uchar *block_of(thread const Row &row, uint piece) {
  return row.data + piece / ceil_div(BLOCK_WEIGHTS, 16) * BLOCK_BYTES;
}

inline uint load_u16(device const uchar *from) {
  return ALIGNMENT >= 2 ? uint(*(device const ushort *)from) : from[0] | uint(from[1]) << 8;
}

inline uint load_u32(device const uchar *from) {
  return ALIGNMENT >= 4 ? *(device const uint *)from : load_u16(from) | load_u16(from + 2) << 16;
}

inline float load_f16(device const uchar *from) {
  return float(as_type<half>(ushort(load_u16(from))));
}

inline float load_bf16(device const uchar *from) { return as_type<float>(load_u16(from) << 16); }

inline float load_f32(device const uchar *from) { return as_type<float>(load_u32(from)); }

inline float4 unpack_u8x4(uint word) {
  return float4(float(word & 255), float(word >> 8 & 255), float(word >> 16 & 255),
                float(word >> 24));
}

inline float4 unpack_i8x4(uint word) { return unpack_u8x4(word ^ 0x80808080u) - 128.0f; }
