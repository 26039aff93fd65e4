/* IEEE double precision. It lets float64 NumPy arrays be read in place; no QTensor has this
 * format. */
#define GGML_TYPE 28
#define DENSE
typedef double element;

INLINE vf decode_elements(const void *from) {
  vd wide;
  memcpy(&wide, from, sizeof wide);
  return __builtin_convertvector(wide, vf);
}

INLINE void encode_elements(void *to, vf values) {
  vd wide = __builtin_convertvector(values, vd);
  memcpy(to, &wide, sizeof wide);
}
