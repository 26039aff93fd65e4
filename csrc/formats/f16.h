/* IEEE half precision. */
#define GGML_TYPE 1
#define DENSE
typedef uint16_t element;

INLINE vf decode_elements(const void *from) { return load_as(FQ_F16, from); }

INLINE void encode_elements(void *to, vf values) { store_as(FQ_F16, to, values); }
