/* bfloat16: the top half of a float32. */
#define GGML_TYPE 30
#define DENSE
typedef uint16_t element;

INLINE vf decode_elements(const void *from) { return load_as(FQ_BF16, from); }

INLINE void encode_elements(void *to, vf values) { store_as(FQ_BF16, to, values); }
