/* fastq4's C API: products with 4-bit quantized weights, on the CPU.
 *
 * No function aborts, prints, touches signal handlers or is a cancellation point. One that fails
 * returns a status, leaves a message for fastq4_last_error, and writes nothing but a null tensor.
 * Any thread may call any function, and many may use one tensor at once. Arrays are row-major and
 * contiguous, and each comes with its length, which is checked. Floating-point exceptions must be
 * masked, as they are by default. */
#ifndef FASTQ4_H
#define FASTQ4_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FASTQ4_API __attribute__((visibility("default")))

/* ---- Versions and errors ---- */

/* Rises when something is added. Nothing that is here changes or goes away. */
#define FASTQ4_API_VERSION 1

/* That of the loaded library. Everything in this header works if it is >= FASTQ4_API_VERSION. */
FASTQ4_API int fastq4_api_version(void);

/* The release, such as "0.1.0". */
FASTQ4_API const char *fastq4_version(void);

/* Later versions may add failures, so compare with FASTQ4_OK. */
typedef enum {
  FASTQ4_OK = 0,
  FASTQ4_BAD_ARGUMENT = 1, /* or a bad FASTQ4_THREADS or FASTQ4_ISA in the environment */
  FASTQ4_NO_MEMORY = 2,
  FASTQ4_UNQUANTIZABLE = 3, /* NaN, infinity, or a value too large for the format */
} fastq4_status;

/* What this thread's last failed call objected to. Never null; valid until its next failure. */
FASTQ4_API const char *fastq4_last_error(void);

/* ---- Formats ---- */

/* The name of format 0, 1, ..., such as "q4_0", or null after the last. The order may change
 * between releases; the names do not. Functions take them in any letter case. */
FASTQ4_API const char *fastq4_format_name(int index);

/* A row is made of blocks, each of which holds *weights weights in *bytes bytes. */
FASTQ4_API fastq4_status fastq4_format_block(const char *format, int *weights, int *bytes);

/* ---- Tensors ---- */

/* A matrix of weights. It never changes. */
typedef struct fastq4_tensor fastq4_tensor;

/* A matrix as files store it. No pointer needs any alignment. */
typedef struct {
  const char *format;
  int64_t rows, cols; /* both at least 1 */
  const void *data;   /* for "i2_s", with the 32-byte trailer that holds its scale */
  size_t data_bytes;

  /* For "affine4" and "affine8" only; otherwise zero. */
  int group_size;           /* 32, 64 or 128 */
  const char *scale_format; /* "f32", "f16" or "bf16" */
  const void *scales, *biases;
  size_t scale_bytes; /* of each, (rows, cols / group_size) */

  uint64_t reserved[4]; /* zero; room for later formats */
} fastq4_storage;

/* Makes a tensor of the caller's bytes, without a copy. They must outlive it, and not change. */
FASTQ4_API fastq4_status fastq4_view(const fastq4_storage *storage, fastq4_tensor **tensor);

/* Encodes `count` floats, `cols` to a row. `group_size` is 0 except for the affine formats, where
 * 0 means 64; their scales are "f32". */
FASTQ4_API fastq4_status fastq4_quantize(const char *format, int group_size, const float *values,
                                         size_t count, int64_t cols, fastq4_tensor **tensor);

/* Makes a lossless copy in the fastest layout. `w` and its bytes may then be freed. */
FASTQ4_API fastq4_status fastq4_pack(const fastq4_tensor *w, fastq4_tensor **packed);

/* The format, the shape, and where the bytes are, for as long as `w` lives. The result of
 * fastq4_pack is not for storing: its `data`, `scales` and `biases` are null, their sizes 0. */
FASTQ4_API fastq4_status fastq4_describe(const fastq4_tensor *w, fastq4_storage *storage);

/* No other call may be using `w`. Null is allowed. */
FASTQ4_API void fastq4_free(fastq4_tensor *w);

/* ---- Operations. Counts are of floats. `y` must not overlap an input. ---- */

typedef enum {
  FASTQ4_FAST = 0,    /* may round x to int8, with one scale for each 32 values */
  FASTQ4_FLOAT32 = 1, /* does not round x */
} fastq4_precision;

/* y = x @ w.T, where x is (vectors, cols) and y is (vectors, rows). */
FASTQ4_API fastq4_status fastq4_matvec(const fastq4_tensor *w, const float *x, size_t x_count,
                                       float *y, size_t y_count, fastq4_precision precision);

/* y = a @ w, where a is (vectors, rows) and y is (vectors, cols). `a` is never rounded. Rows for
 * which every vector is zero are not read. */
FASTQ4_API fastq4_status fastq4_vecmat(const fastq4_tensor *w, const float *a, size_t a_count,
                                       float *y, size_t y_count);

/* Decodes y_count / cols rows, from `first_row` on. */
FASTQ4_API fastq4_status fastq4_dequantize(const fastq4_tensor *w, int64_t first_row, float *y,
                                           size_t y_count);

/* ---- Threads. The process has one pool, which the Python package shares. ---- */

/* The most threads that a call uses, its caller included: 1 to 1024. Results do not depend on it.
 * 0 restores the default: FASTQ4_THREADS, or else the cores that the process may use. */
FASTQ4_API fastq4_status fastq4_set_threads(int threads);
FASTQ4_API fastq4_status fastq4_get_threads(int *threads);

/* The instruction set in use, such as "avx2": FASTQ4_ISA, or else the fastest that can run. */
FASTQ4_API fastq4_status fastq4_get_isa(const char **name);

#ifdef __cplusplus
}
#endif
#endif
