/* A libFuzzer target that reads its input as a series of C API calls, valid and invalid.
 *
 * Every array is a heap block of exactly the length that is claimed for it, so ASan sees any access
 * that a check should have stopped. A length too large to allocate must be refused at once. */
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "check.h"
#include "fastq4.h"

enum { SLOTS = 2, MOST_BYTES = 1 << 16, UNWRITTEN = 0xfb };

static const uint8_t *input, *input_end;
static long successes, refusals;

static int next(void) { return input < input_end ? *input++ : 0; }

/* A zero byte selects a valid argument, so that short inputs get past the checks. */
static bool rarely(void) { return next() >= 0xe0; }

static int64_t near(int64_t right) {
  if (!rarely())
    return right;
  const int kind = next() % 8, amount = next();
  const uint64_t power = (uint64_t)1 << amount % 64, own = (uint64_t)right;
  const uint64_t choices[] = {own + 1,     own - 1, own + amount - 128, own + power,
                              own * power, power,   power - 1,          -power};
  return (int64_t)choices[kind];
}

/* ---- Memory, which lasts for one input ---- */

static void *blocks[256];
static size_t block_count;

static void *allocate(size_t bytes, size_t misalignment) {
  CHECK(block_count < COUNT(blocks));
  uint8_t *block = blocks[block_count++] = malloc(bytes + misalignment);
  return memset(block + misalignment, UNWRITTEN, bytes);
}

static const char *text(const char *right) {
  if (!rarely())
    return right;
  const size_t length = (size_t)next();
  char *letters = allocate(length + 1, 0);
  for (size_t i = 0; i <= length; i++)
    letters[i] = i < length ? (char)next() : 0;
  return length ? letters : NULL;
}

static const char *any_format(void) {
  int count = 0;
  while (fastq4_format_name(count))
    count++;
  return text(fastq4_format_name((int)near(next() % count)));
}

static const void *any_bytes(size_t *bytes) {
  if (*bytes > MOST_BYTES && *bytes < (size_t)1 << 52) /* the library could accept this size */
    *bytes %= MOST_BYTES;
  const size_t real = *bytes <= MOST_BYTES ? *bytes : 0;
  uint8_t *data = allocate(real, (size_t)next() % 4);
  uint64_t seed = (uint64_t)next();
  for (size_t i = 0; i < real; i++)
    data[i] = (uint8_t)random_below(&seed, 256);
  return rarely() ? NULL : data;
}

typedef struct {
  float *floats;
  size_t count, real;
} array;

static array any_floats(int64_t right) {
  array a = {.count = (size_t)near(right)};
  if (a.count > MOST_BYTES / 4 && a.count <= (size_t)1 << 48)
    a.count %= MOST_BYTES / 4;
  a.real = a.count <= MOST_BYTES / 4 ? a.count : 0;
  a.floats = allocate(4 * a.real, 0);
  if (rarely())
    a = (array){next() % 2 ? NULL : allocate(4 * a.real, 1 + (size_t)next() % 3), a.count};
  return a;
}

static array any_values(int64_t right) {
  static const float odd[] = {0, NAN, INFINITY, -INFINITY, 3e38f, -3e38f, 1e-39f, 65520, 1e7f};
  array a = any_floats(right);
  fill_floats(a.floats, a.real, (uint64_t)next());
  if (a.real && rarely()) {
    const float value = odd[next() % COUNT(odd)];
    for (size_t i = (size_t)next() * 37 % a.real, step = 1 + (size_t)next(); i < a.real; i += step)
      a.floats[i] = value;
  }
  return a;
}

/* ---- What the header promises ---- */

static bool succeeded(fastq4_status status, const char *function) {
  CHECK(status == FASTQ4_OK || status == FASTQ4_BAD_ARGUMENT || status == FASTQ4_UNQUANTIZABLE);
  if (status != FASTQ4_OK)
    CHECK(strncmp(fastq4_last_error(), function, strlen(function)) == 0);
  ++*(status == FASTQ4_OK ? &successes : &refusals);
  return status == FASTQ4_OK;
}

#define SUCCEEDS(function, ...) succeeded(function(__VA_ARGS__), #function ": ")

static void check_unwritten(array y) {
  for (size_t i = 0; i < 4 * y.real; i++)
    CHECK(((uint8_t *)y.floats)[i] == UNWRITTEN);
}

/* ---- Calls ---- */

static fastq4_tensor *tensors[SLOTS];

static void keep(bool made, fastq4_tensor **result) {
  if (!result)
    return;
  CHECK(made == (*result != NULL));
  if (made) {
    fastq4_tensor **slot = &tensors[next() % SLOTS];
    fastq4_free(*slot);
    *slot = *result;
  }
}

#define MAKE_TENSOR(function, ...)                                                                 \
  do {                                                                                             \
    fastq4_tensor *made = (fastq4_tensor *)tensors, **result = rarely() ? NULL : &made;            \
    keep(SUCCEEDS(function, __VA_ARGS__, result), result);                                         \
  } while (0)

static bool is_format(const fastq4_storage *s, const char *prefix) {
  return s->format && strncmp(s->format, prefix, strlen(prefix)) == 0;
}

/* A format, with a shape that suits it. Returns the bytes of the data. */
static int64_t any_shape(fastq4_storage *s) {
  int weights = 32, bytes = 18;
  s->format = any_format();
  if (SUCCEEDS(fastq4_format_block, s->format, rarely() ? NULL : &weights, &bytes))
    CHECK(weights >= 1 && bytes >= 1);
  s->group_size =
      is_format(s, "affine") || is_format(s, "nf4") || is_format(s, "fp4") ? 32 << next() % 3 : 0;
  s->rows = 1 + next() % 40;
  s->cols = (s->group_size ? s->group_size : weights) * (1 + next() % (weights == 1 ? 70 : 3));
  return s->rows * s->cols / weights * bytes + (is_format(s, "i2_s") ? 32 : 0);
}

/* Each array really has its claimed size whenever the library could accept that size. */
static void check_sizes(const fastq4_storage *claimed) {
  fastq4_tensor *w;
  fastq4_storage s;
  if (SUCCEEDS(fastq4_view, claimed, &w) && SUCCEEDS(fastq4_describe, w, &s))
    CHECK(s.data_bytes == claimed->data_bytes && s.scale_bytes == claimed->scale_bytes);
  fastq4_free(w);
}

static void view(void) {
  static const char *const scale_formats[] = {"f32", "f16", "bf16"};
  fastq4_storage s = {0};
  s.data_bytes = (size_t)near(any_shape(&s));
  s.data = any_bytes(&s.data_bytes);
  if (s.group_size || (is_format(&s, "nvfp4") && next() % 2) || rarely()) {
    const bool has_biases = is_format(&s, "affine") || rarely();
    const int type = has_biases ? next() % 3 : 0;
    const int64_t groups = s.group_size ? s.rows * s.cols / s.group_size : 2 * s.rows;
    s.scale_format = text(scale_formats[type]);
    s.scale_bytes = (size_t)near(groups * (type ? 2 : 4));
    s.scales = any_bytes(&s.scale_bytes);
    s.biases = has_biases ? any_bytes(&s.scale_bytes) : NULL;
  }
  s.rows = near(s.rows);
  s.cols = near(s.cols);
  s.group_size = (int)near(s.group_size);
  check_sizes(&s);
  const fastq4_storage *storage = rarely() ? NULL : &s;
  MAKE_TENSOR(fastq4_view, storage);
}

static void quantize(void) {
  fastq4_storage s = {0};
  any_shape(&s);
  const array x = any_values(s.rows * s.cols);
  const int group_size = (int)near(s.group_size);
  const int64_t cols = near(s.cols);
  MAKE_TENSOR(fastq4_quantize, s.format, group_size, x.floats, x.count, cols);
}

static void multiply(const fastq4_tensor *w, const fastq4_storage *s, bool transposed) {
  const int64_t vectors = next() % 16;
  const int64_t in = transposed ? s->rows : s->cols, out = transposed ? s->cols : s->rows;
  const array x = any_values(vectors * in);
  array y = any_floats(vectors * out);
  const bool overlaps = x.real && y.count && rarely();
  if (overlaps)
    y = (array){x.floats + (size_t)next() % x.real, y.count};
  const fastq4_precision precision = (fastq4_precision)near(next() % 3);
  if (transposed ? SUCCEEDS(fastq4_vecmat, w, x.floats, x.count, y.floats, y.count)
                 : SUCCEEDS(fastq4_matvec, w, x.floats, x.count, y.floats, y.count, precision))
    CHECK(!overlaps && x.count % in == 0 && y.count == x.count / in * out);
  else
    check_unwritten(y);
}

static void dequantize(const fastq4_tensor *w, const fastq4_storage *s) {
  const int64_t rows = next() % (s->rows + 1);
  const int64_t first = near(next() % 2 ? s->rows - rows : next() % (s->rows - rows + 1));
  array y = any_floats(rows * s->cols);
  const bool overlaps = y.count && s->data && rarely();
  if (overlaps)
    y = (array){(float *)(s->biases && next() % 2 ? s->biases : s->data), y.count};
  if (SUCCEEDS(fastq4_dequantize, w, first, y.floats, y.count))
    CHECK(!overlaps && first >= 0 && (size_t)first + y.count / s->cols <= (size_t)s->rows);
  else
    check_unwritten(y);
}

static char threads_variable[300], isa_variable[300];

/* The library reads these in place, so nothing is allocated. */
static void set_variables(const char *threads, const char *isa) {
  sprintf(threads_variable, "FASTQ4_THREADS=%s", threads ? threads : "");
  sprintf(isa_variable, "FASTQ4_ISA=%s", isa ? isa : "");
  CHECK(putenv(threads_variable) == 0 && putenv(isa_variable) == 0);
}

static void change_settings(void) {
  if (rarely()) {
    const char *threads = text("2");
    set_variables(threads, text("scalar"));
  }
  int threads = (int)near(next() % 4), now;
  const char *isa;
  if (SUCCEEDS(fastq4_set_threads, threads) && SUCCEEDS(fastq4_get_threads, rarely() ? NULL : &now))
    CHECK(threads ? now == threads : now >= 1);
  SUCCEEDS(fastq4_get_isa, rarely() ? NULL : &isa);
}

static void call_something(void) {
  const fastq4_tensor *w = tensors[next() % SLOTS];
  fastq4_storage s = {.rows = 1, .cols = 32};
  if (rarely())
    CHECK(!SUCCEEDS(fastq4_describe, w, NULL));
  if (SUCCEEDS(fastq4_describe, w, &s) && s.data) {
    fastq4_tensor *again;
    CHECK(fastq4_view(&s, &again) == FASTQ4_OK);
    fastq4_free(again);
  }
  switch (next() % 7) {
  case 0: view(); break;
  case 1: quantize(); break;
  case 2: MAKE_TENSOR(fastq4_pack, w); break;
  case 3: multiply(w, &s, false); break;
  case 4: multiply(w, &s, true); break;
  case 5: dequantize(w, &s); break;
  default: change_settings();
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  input = data;
  input_end = data + size;
  set_variables(NULL, NULL);
  fastq4_set_threads(1);
  for (int calls = 0; calls < 6 && input < input_end; calls++)
    call_something();
  for (int slot = 0; slot < SLOTS; slot++) {
    fastq4_free(tensors[slot]);
    tensors[slot] = NULL;
  }
  while (block_count)
    free(blocks[--block_count]);
  return 0;
}

__attribute__((destructor)) static void report(void) { printf("%ld %ld\n", successes, refusals); }
