/* A ThreadSanitizer harness: threads call the C API and run a program of every primitive, while the
 * thread count changes. Each result must be bit-identical to that of a single thread.
 *
 * Usage: races ROUNDS [scratch | output]. The option plants a race, to test its detection. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "api/tensor.h"
#include "check.h"
#include "runtime/program.h"

enum { CALLERS = 6, MOST_THREADS = 16, MOST_FORMATS = 64 };
enum { ROWS = 40, COLS = 256, VECTORS = 14, HEADS = 4, DIM = COLS / HEADS, SLOWDOWN = 400 };

/* ---- A wrapper around fq_pool_run ---- */

static const char *planted = "";
static atomic_long worker_chunks;

typedef struct {
  const fq_work *work;
  void *callers_scratch;
} watched;

static void run_chunk(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const watched *job = argument;
  /* Relaxed, or the count would order the threads and hide their races. */
  atomic_fetch_add_explicit(&worker_chunks, scratch != job->callers_scratch, memory_order_relaxed);
  if (strcmp(planted, "scratch") == 0)
    scratch = job->callers_scratch;
  if (strcmp(planted, "output") == 0)
    end = fq_min(end + 1, job->work->items);
  job->work->task(job->work->job, begin, end, scratch);
}

int64_t __real_fq_pool_run(const fq_work *work, int64_t begin, int64_t deadline_ns, int threads,
                           void *scratch);

/* Sanitized kernels are far slower than the cost estimates say, so we split even small work. */
int64_t __wrap_fq_pool_run(const fq_work *work, int64_t begin, int64_t deadline_ns, int threads,
                           void *scratch) {
  fq_work slowed = {run_chunk, &(watched){work, scratch}, work->items, work->grain,
                    work->item_ns * SLOWDOWN};
  return __real_fq_pool_run(&slowed, begin, deadline_ns, threads, scratch);
}

/* ---- Direct calls ---- */

typedef struct {
  float y[VECTORS * COLS];
} result;

enum { ONE_VECTOR, FEW_VECTORS, TILED, UNROUNDED, VECMAT, DEQUANTIZE, REPACK, REFUSED, CALLS };

static float values[ROWS * COLS];
static fastq4_tensor *tensors[MOST_FORMATS];
static int format_count;
static result expected[MOST_FORMATS][CALLS];

static fastq4_tensor *quantized(const char *format, const float *floats, int rows) {
  fastq4_tensor *w;
  if (fastq4_quantize(format, 0, floats, (size_t)rows * COLS, COLS, &w) == FASTQ4_OK)
    return w;
  /* A read-only format gets the floats' bytes, whatever they decode to. */
  int weights, bytes;
  CHECK(fastq4_format_block(format, &weights, &bytes) == FASTQ4_OK);
  const fastq4_storage storage = {.format = format,
                                  .rows = rows,
                                  .cols = COLS,
                                  .data = floats,
                                  .data_bytes = (size_t)(rows * COLS / weights * bytes)};
  CHECK(fastq4_view(&storage, &w) == FASTQ4_OK);
  return w;
}

static fastq4_status multiply(const fastq4_tensor *w, size_t vectors, fastq4_precision precision,
                              float *y) {
  return fastq4_matvec(w, values, vectors * COLS, y, vectors * ROWS, precision);
}

static fastq4_status repack(const char *format, float *y) {
  fastq4_tensor *plain = quantized(format, values, ROWS), *packed;
  CHECK(fastq4_pack(plain, &packed) == FASTQ4_OK);
  fastq4_free(plain);
  fastq4_status status = multiply(packed, 2, FASTQ4_FAST, y);
  fastq4_free(packed);
  return status;
}

/* Several workers may find a bad row, and the first must be the one that is named. */
static fastq4_status refuse(void) {
  float spoiled[ROWS * COLS];
  memcpy(spoiled, values, sizeof values);
  for (int row = 7; row < ROWS; row += 3)
    spoiled[row * COLS] = NAN;
  fastq4_tensor *w;
  CHECK(fastq4_quantize("q4_0", 0, spoiled, COUNT(spoiled), COLS, &w) == FASTQ4_UNQUANTIZABLE);
  CHECK(strstr(fastq4_last_error(), "row 7 "));
  return FASTQ4_OK;
}

static fastq4_status call(int format, int kind, float *y) {
  const fastq4_tensor *w = tensors[format];
  switch (kind) {
  case ONE_VECTOR: return multiply(w, 1, FASTQ4_FAST, y);
  case FEW_VECTORS: return multiply(w, 2, FASTQ4_FAST, y);
  case TILED: return multiply(w, VECTORS, FASTQ4_FAST, y);
  case UNROUNDED: return multiply(w, 2, FASTQ4_FLOAT32, y);
  case VECMAT: return fastq4_vecmat(w, values, 2 * ROWS, y, 2 * COLS);
  case DEQUANTIZE: return fastq4_dequantize(w, 3, y, VECTORS * COLS);
  case REPACK: return repack(fastq4_format_name(format), y);
  default: return refuse();
  }
}

/* ---- A program ---- */

/* Steps point into these two, and `bind` moves each such pointer to a run's own memory. */
static struct {
  float x[VECTORS * COLS], normed[VECTORS * COLS], rotated[VECTORS * COLS], mixed[VECTORS * COLS];
  uint16_t cache[VECTORS * COLS];
  int8_t codes[VECTORS * COLS];
  float scales[VECTORS * COLS / FQ_GROUP], a[VECTORS * ROWS], b[VECTORS * ROWS], c[VECTORS * ROWS];
} arena;
static result output, expected_output;

static fq_step steps[16];
static fq_binding bindings[64];
static fq_program program = {steps, .bindings = bindings, .arena_bytes = sizeof arena};

static void bind(int64_t field, int64_t buffer, const void *start, size_t bytes) {
  uintptr_t pointer;
  memcpy(&pointer, (char *)&steps[program.step_count] + field, sizeof pointer);
  if (pointer - (uintptr_t)start < bytes)
    bindings[program.binding_count++] =
        (fq_binding){program.step_count, field, buffer, (int64_t)(pointer - (uintptr_t)start)};
}

static void add_step(const fq_step *step) {
  steps[program.step_count] = *step;
  for (int64_t field = 0; field < (int64_t)sizeof *step; field += sizeof(void *)) {
    bind(field, 0, &arena, sizeof arena);
    bind(field, 1, &output, sizeof output);
  }
  program.step_count++;
}

#define STEP(name, ...) add_step(&(fq_step){FQ_STEP_##name, .name = {__VA_ARGS__}})

static void make_program(const fq_matrix w) {
  static const int64_t ids[VECTORS] = {1, 0, 0, 1, 1, 0, 1}, start[1];
  enum { ALL = VECTORS * COLS };
  fq_matrix expert = w;
  expert.rows = ROWS / 2;
  const fq_activations rounded = {NULL, arena.codes, arena.scales};

  STEP(dequantize, w, ids, VECTORS, 2, arena.x);
  STEP(rms_norm, arena.x, values, arena.normed, VECTORS, COLS, 1e-6);
  STEP(rope, arena.normed, start, false, NULL, arena.rotated, VECTORS, HEADS, DIM, 1e4);
  STEP(copy, arena.rotated, FQ_F32, 1, {ALL}, {1}, arena.cache, FQ_F16, start, COLS);
  STEP(attention, arena.rotated, arena.cache, arena.cache, FQ_F16, start, VECTORS, arena.mixed,
       VECTORS, HEADS, HEADS, DIM, 0.1, INT64_MAX);
  STEP(attention, arena.normed, arena.x, arena.rotated, FQ_F32, NULL, VECTORS, arena.mixed, 1,
       HEADS, HEADS, DIM, 0.1, INT64_MAX); /* one query takes another path */
  STEP(quantize_q8, arena.mixed, arena.codes, arena.scales, ALL / FQ_GROUP);
  STEP(matvec, 2, {w, w}, {arena.a, arena.b}, rounded, VECTORS);
  STEP(matvec, 2, {w, w}, {arena.c}, {arena.x}, VECTORS, true, FQ_SILU);
  STEP(expert_matvec, expert, 2, ROWS / 2, ids, VECTORS, 2, {arena.x}, arena.a, true);
  STEP(combine, arena.a, arena.b, arena.a, false, 1, {VECTORS * ROWS});
  STEP(combine, arena.a, arena.c, arena.a, false, 1, {VECTORS * ROWS});
  STEP(vecmat, w, arena.a, arena.x, VECTORS, true);
  STEP(geglu, arena.x, arena.mixed, arena.normed, ALL, FQ_RELU2);
  STEP(combine, arena.normed, values, arena.x, false, 2, {VECTORS, COLS}, {0}, {false, true});
  STEP(scale, arena.x, 0.5, output.y, ALL);
}

/* Stands for a signal handler that calls the library, and lets the program go on. */
static bool call_in_a_pause(void *argument) {
  fq_interrupt *interrupt = argument;
  interrupt->untimed_ns = INFINITY; /* the next loop is paused too, however short it is */
  float y[ROWS];
  CHECK(multiply(tensors[0], 1, FASTQ4_FAST, y) == FASTQ4_OK);
  return false;
}

/* A timed run is also paused as often as possible. */
static fq_status run_program(result *into, bool timed) {
  fq_interrupt interrupt = {call_in_a_pause, &interrupt, .untimed_ns = INFINITY};
  fq_context context;
  fq_timing timings[COUNT(steps)];
  CHECK(fq_default_context("races", &context) == FASTQ4_OK);
  context.timing = timed ? timings : NULL;
  context.interrupt = timed ? &interrupt : NULL;
  return fq_run_program(&program, (void *[]){NULL, into}, &context);
}

/* ---- Callers ---- */

static int rounds;

/* A planted race spoils results too, and stopping for that could cut off the sanitizer's report. */
static void compare(const result *got, const result *right) {
  CHECK(memcmp(got, right, sizeof *got) == 0 || *planted);
}

static void *mix_calls(void *seed) {
  uint64_t chance = (uintptr_t)seed;
  for (int round = 0; round < rounds; round++) {
    if (random_below(&chance, 3) == 0)
      CHECK(fastq4_set_threads(random_below(&chance, MOST_THREADS + 1)) == FASTQ4_OK);
    if (random_below(&chance, 4) == 0)
      usleep(3000); /* lets another caller take the pool, or its workers sleep */
    int format = random_below(&chance, format_count), kind = random_below(&chance, CALLS + 1);
    result got = {0};
    if (kind == CALLS)
      CHECK(run_program(&got, round % 2) == FQ_OK);
    else
      CHECK(call(format, kind, got.y) == FASTQ4_OK);
    compare(&got, kind == CALLS ? &expected_output : &expected[format][kind]);
  }
  return NULL;
}

static void run_callers(int count, uintptr_t seed) {
  pthread_t callers[CALLERS];
  for (int i = 0; i < count; i++)
    CHECK(pthread_create(&callers[i], NULL, mix_calls, (void *)(seed + (uintptr_t)i)) == 0);
  for (int i = 0; i < count; i++)
    pthread_join(callers[i], NULL);
}

/* A caller that finds the pool busy runs serially, so only a single caller always uses workers. */
static void share_everything(void) {
  fastq4_set_threads(MOST_THREADS);
  result got = {0};
  CHECK(run_program(&got, false) == FQ_OK);
  compare(&got, &expected_output);
  for (int format = 0; format < format_count; format++)
    for (int kind = 0; kind < CALLS; kind++) {
      got = (result){0};
      CHECK(call(format, kind, got.y) == FASTQ4_OK);
      compare(&got, &expected[format][kind]);
    }
}

int main(int count, char **arguments) {
  CHECK(count >= 2);
  rounds = atoi(arguments[1]);
  fill_floats(values, COUNT(values), 0);
  fastq4_set_threads(1);
  for (; fastq4_format_name(format_count); format_count++) {
    tensors[format_count] = quantized(fastq4_format_name(format_count), values, ROWS);
    for (int kind = 0; kind < CALLS; kind++)
      CHECK(call(format_count, kind, expected[format_count][kind].y) == FASTQ4_OK);
  }
  make_program(tensors[0]->matrix);
  CHECK(run_program(&expected_output, false) == FQ_OK && isnormal(expected_output.y[0]));

  planted = count > 2 ? arguments[2] : "";
  fastq4_set_threads(3);
  run_callers(CALLERS, 0); /* they also race to start the first workers */
  share_everything();
  run_callers(2, CALLERS);
  printf("%ld\n", atomic_load(&worker_chunks));
  return 0;
}
