/* fastq4's C API: products with 4-bit quantized weights, on the CPU.
 *
 * - No function aborts, prints, changes a signal handler or is a cancellation point.
 * - A function that fails returns a status and sets the message for fastq4_last_error. It writes
 *   no output, except that a function that creates a tensor sets the tensor pointer to null.
 * - Any thread may call any function, and several threads may use one tensor at once.
 * - Arrays are row-major and contiguous. Each is passed with its length, which is checked.
 * - On x86-64 and Arm64, a call rounds to nearest and does not trap, whatever the calling thread's
 *   floating-point mode, and leaves that mode as it was. */
#ifndef FASTQ4_H
#define FASTQ4_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(_WIN32) && defined(FASTQ4_BUILDING_LIBRARY)
#define FASTQ4_API __declspec(dllexport)
#elif defined(_WIN32)
#define FASTQ4_API __declspec(dllimport)
#else
#define FASTQ4_API __attribute__((visibility("default")))
#endif

/* ---- Versions and errors ---- */

/* Increases when a release adds to this header. Releases never change or remove anything in it. */
#define FASTQ4_API_VERSION 2

/* The loaded library's API version. If it is >= FASTQ4_API_VERSION, all of this header works. */
FASTQ4_API int fastq4_api_version(void);

/* The loaded library's release, such as "0.1.0". */
FASTQ4_API const char *fastq4_version(void);

/* Later releases may add error codes, so test for success by comparing with FASTQ4_OK. */
typedef enum {
  FASTQ4_OK = 0,
  FASTQ4_BAD_ARGUMENT = 1, /* also an invalid FASTQ4_THREADS or FASTQ4_ISA variable */
  FASTQ4_NO_MEMORY = 2,
  FASTQ4_UNQUANTIZABLE = 3, /* NaN, infinity, or a value too large for the format */
} fastq4_status;

/* The error message of this thread's last failed call. It is never null, and stays valid until the
 * thread's next failed call. */
FASTQ4_API const char *fastq4_last_error(void);

/* ---- Formats ---- */

/* The name of the format at `index` (0, 1, ...), such as "q4_0", or null past the last one. Indices
 * may change between releases, but names do not. Functions accept a name in any letter case. */
FASTQ4_API const char *fastq4_format_name(int index);

/* Gets the size of a format's block: it stores *weights consecutive weights of a row in *bytes
 * bytes. */
FASTQ4_API fastq4_status fastq4_format_block(const char *format, int *weights, int *bytes);

/* ---- Tensors ---- */

/* An immutable matrix of weights. */
typedef struct fastq4_tensor fastq4_tensor;

/* Describes a matrix in the layout that files use. No pointer needs any alignment. */
typedef struct {
  const char *format;
  int64_t rows, cols; /* both at least 1 */
  const void *data;   /* for "i2_s", includes the 32-byte trailer that holds the scale */
  size_t data_bytes;

  /* These fields must be zero unless the format stores scales outside its blocks:
   * - The affine formats need them all.
   * - "nf4" and "fp4" need all but `biases`, and their scales are "f32".
   * - "nvfp4" may have "f32" scales, with no group size or biases. They are (rows, 2): what a row's
   *   block scales are multiplied by, and then divided by. */
  int group_size;           /* 32, 64 or 128 */
  const char *scale_format; /* "f32", "f16" or "bf16" */
  const void *scales, *biases;
  size_t scale_bytes; /* the size of each; both are (rows, cols / group_size) */

  uint64_t reserved[4]; /* must be zero; reserved for later formats */
} fastq4_storage;

/* Creates a tensor that refers to the caller's bytes, without copying them. The bytes must stay
 * valid and unchanged until the tensor is freed. */
FASTQ4_API fastq4_status fastq4_view(const fastq4_storage *storage, fastq4_tensor **tensor);

/* Creates a tensor by quantizing `count` floats, in rows of `cols`. A format that can only be read,
 * such as "iq2_xs", is an invalid argument. For the affine formats, "nf4"
 * and "fp4", `group_size` is 32, 64 or 128 (0 means 64), and the scales are "f32". For others it
 * must be 0. */
FASTQ4_API fastq4_status fastq4_quantize(const char *format, int group_size, const float *values,
                                         size_t count, int64_t cols, fastq4_tensor **tensor);

/* Creates a lossless copy of `w` in the packed layout, which is the fastest to multiply by. The
 * copy does not refer to `w` or its bytes, so they may be freed. */
FASTQ4_API fastq4_status fastq4_pack(const fastq4_tensor *w, fastq4_tensor **packed);

/* Gets a tensor's format, shape and data. The pointers are valid until `w` is freed. The packed
 * layout is private, so for a result of fastq4_pack, `data`, `scales` and `biases` are null and
 * their sizes are 0. */
FASTQ4_API fastq4_status fastq4_describe(const fastq4_tensor *w, fastq4_storage *storage);

/* Frees a tensor, which no other call may still be using. Does nothing if `w` is null. */
FASTQ4_API void fastq4_free(fastq4_tensor *w);

/* ---- Operations. Each count is a number of floats. `y` must not overlap an input. ---- */

typedef enum {
  FASTQ4_FAST = 0,    /* may round x to int8, with one scale for each 32 values */
  FASTQ4_FLOAT32 = 1, /* does not round x */
  FASTQ4_FASTEST = 2, /* may round x more coarsely, where that is faster; since API version 2 */
} fastq4_precision;

/* y = x @ w.T, where x is (vectors, cols) and y is (vectors, rows). */
FASTQ4_API fastq4_status fastq4_matvec(const fastq4_tensor *w, const float *x, size_t x_count,
                                       float *y, size_t y_count, fastq4_precision precision);

/* y = a @ w, where a is (vectors, rows) and y is (vectors, cols). `a` is never rounded. A row of
 * `w` is not read if every vector multiplies it by zero. */
FASTQ4_API fastq4_status fastq4_vecmat(const fastq4_tensor *w, const float *a, size_t a_count,
                                       float *y, size_t y_count);

/* Converts y_count / cols rows of `w` to floats, starting at `first_row`. */
FASTQ4_API fastq4_status fastq4_dequantize(const fastq4_tensor *w, int64_t first_row, float *y,
                                           size_t y_count);

/* ---- Threads. The process has one pool, which the Python package shares. ---- */

/* The most threads that a call uses, including the calling thread: 1 to 1024. Results do not depend
 * on it. 0 restores the default, which is FASTQ4_THREADS if that is set, and otherwise the number
 * of performance cores that the process may use. */
FASTQ4_API fastq4_status fastq4_set_threads(int threads);
FASTQ4_API fastq4_status fastq4_get_threads(int *threads);

/* Gets the instruction set in use, such as "avx2". It is FASTQ4_ISA if that is set, and otherwise
 * the fastest one that this CPU and build support. */
FASTQ4_API fastq4_status fastq4_get_isa(const char **name);

#ifdef __cplusplus
}
#endif
#endif
