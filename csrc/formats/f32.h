/* IEEE single precision. */
#define GGML_TYPE 0
#define DENSE
typedef float element;

INLINE vf decode_elements(const void *from) { return load(from); }

INLINE void encode_elements(void *to, vf values) { store(to, values); }
