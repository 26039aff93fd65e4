// A matrix of weights in its standard layout, and reading its bytes.
//
// ALIGNMENT (1, 2 or 4) divides the address of every block and scale, and says how wide a load may
// be.

struct Matrix {
  long data_start, row_bytes; // in bytes; rows may run backwards
  uint rows, cols;
  uint scales_start, biases_start, scale_row_bytes, scale_type, group_log2;
  // A tensor over the device's limit comes in several launches, and each takes only some ids.
  uint all_rows, first_id, id_count;
};

struct Row {
  device const uchar *data;
  device const uchar *scales;
  device const uchar *biases;
  uint cols, scale_type, group_log2;
};

// The kernels' first operands are the three arrays. A format that has fewer ignores the others.
#define MATRIX_OPERANDS                                                                            \
  device const uchar *data [[buffer(1)]], device const uchar *scales [[buffer(2)]],                \
      device const uchar *biases [[buffer(3)]]

inline void open_row(thread Row &row, constant Matrix &w, device const uchar *data,
                     device const uchar *scales, device const uchar *biases, long index) {
  row.data = data + (w.data_start + index * w.row_bytes);
  row.scales = scales + (w.scales_start + index * w.scale_row_bytes);
  row.biases = biases + (w.biases_start + index * w.scale_row_bytes);
  row.cols = w.cols;
  row.scale_type = w.scale_type;
  row.group_log2 = w.group_log2;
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

inline float4 bytes_of(uint word) {
  return float4(float(word & 255), float(word >> 8 & 255), float(word >> 16 & 255),
                float(word >> 24));
}

inline float4 signed_bytes_of(uint word) { return bytes_of(word ^ 0x80808080u) - 128.0f; }
