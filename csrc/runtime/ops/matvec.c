/* The matvec and expert_matvec steps. Each converts the activations to the form that the kernels
 * read, once, and then builds a list of products for products.c to run. A large batch is done in
 * several passes, so that the converted activations take about a megabyte for each thread. */
#include <string.h>

#include "runtime/ops/products.h"

enum { PASS_BYTES_PER_THREAD = 1 << 20 };

/* A job that converts activations for one format's kernels. Prepared vector v comes from x[v], or
 * from x[slots[v] / slots_per_vector] if `slots` is not null. */
typedef struct {
  const fq_kernels *kernels;
  const fq_matrix *w;
  bool rounded, is_coarse;
  fq_activations x;
  const int64_t *slots;
  int64_t slots_per_vector;
  char *prepared;
} preparation;

static bool is_rounded(const fq_matrix *w, fq_activations x, fq_rounding rounding) {
  return fq_format_of(w->format)->has_int8_kernels && (rounding != FQ_UNROUNDED || !x.floats);
}

static bool is_coarse(fq_activations x, fq_rounding rounding) {
  return x.floats && rounding == FQ_ROUND_COARSELY;
}

static int64_t vector_bytes(int64_t cols, bool rounded) {
  return rounded ? cols / FQ_GROUP * (int64_t)sizeof(fq_int8_group) : cols * 4;
}

static void prepare_vectors(const void *argument, int64_t begin, int64_t end, void *scratch) {
  const preparation *p = argument;
  const fq_format_kernels *format = fq_kernels_for(p->kernels, p->w);
  const int64_t cols = p->w->cols, groups = cols / FQ_GROUP;
  for (int64_t v = begin; v < end; v++) {
    int64_t from = p->slots ? p->slots[v] / p->slots_per_vector : v;
    void *to = p->prepared + v * vector_bytes(cols, p->rounded);
    if (p->x.floats && p->rounded)
      format->round_activations(p->x.floats + from * cols, groups, p->is_coarse, to);
    else if (p->x.floats)
      memcpy(to, p->x.floats + from * cols, (size_t)cols * sizeof(float));
    else if (p->rounded)
      format->arrange_activations(p->x.values + from * cols, p->x.scales + from * groups, groups,
                                  to);
    else
      p->kernels->dequantize_q8(p->x.values + from * cols, p->x.scales + from * groups, to, groups);
  }
}

static void prepare(const fq_context *context, preparation p, int64_t vectors) {
  fq_parallel(context,
              (fq_work){prepare_vectors, &p, vectors, .item_ns = 10 + 0.25 * (double)p.w->cols});
}

/* Splits a product by vectors into nearly equal parts of at most FQ_PRODUCT_VECTORS. Writes them
 * to `out`, and returns their number. */
static int64_t split_product(fq_product whole, fq_product *out) {
  int64_t parts = fq_ceil_div(whole.vectors, FQ_PRODUCT_VECTORS), count = 0;
  int64_t size = fq_round_up(fq_ceil_div(whole.vectors, parts), 4), cols = whole.main.w.cols;
  for (int64_t first = 0; first < whole.vectors; first += size) {
    fq_product *part = &out[count++];
    *part = whole;
    part->vectors = fq_min(size, whole.vectors - first);
    part->main.x = (const char *)whole.main.x + first * vector_bytes(cols, whole.main.rounded);
    if (whole.gate)
      part->up.x = (const char *)whole.up.x + first * vector_bytes(cols, whole.up.rounded);
    if (whole.slots)
      part->slots += first;
    else
      part->y += first * whole.main.w.rows;
  }
  return count;
}

/* The most vectors in one pass, if each takes `bytes` in the workspace. Smaller passes would read
 * the weights more often, so it is at least one whole product. */
static int64_t max_pass_vectors(const fq_context *context, int64_t bytes) {
  int64_t budget = (int64_t)context->threads * PASS_BYTES_PER_THREAD;
  return FQ_PRODUCT_VECTORS * fq_max(budget / (FQ_PRODUCT_VECTORS * fq_max(bytes, 64)), 1);
}

/* Matrices of one format share their prepared activations, which the first of them owns. */
static int64_t first_of_same_format(const fq_matvec *step, int64_t i) {
  int64_t first = 0;
  while (step->w[first].format != step->w[i].format)
    first++;
  return first;
}

static void profile_matvec(const fq_matvec *step, fq_context *context) {
  static const char *const names[] = {"matvec", "matvec2", "matvec3"};
  int64_t bytes = step->vectors * step->w->cols * (step->x.floats ? 4 : 1);
  for (int64_t i = 0; i < step->count; i++)
    bytes += step->w[i].rows * (fq_row_size(&step->w[i]) + (step->y[i] ? 4 * step->vectors : 0));
  bool rounded = is_rounded(step->w, step->x, step->rounding);
  fq_profile_step(context, step->gate ? "gated_matvec" : names[step->count - 1], step->w, 0,
                  fq_product_variant(context, step->w, rounded, step->vectors), bytes);
}

/* Whether an aligned copy of the floats is worth making. A large product reads them many times, and
 * a load that crosses a cache line is slower. */
static bool should_align(const fq_matvec *step) {
  return (uintptr_t)step->x.floats % 64 != 0 && step->w->cols % 16 == 0 && step->vectors > 12 &&
         step->w->rows >= 256;
}

/* The workspace that matrix `i` needs for each vector. It is 0 if the kernels can read the step's
 * floats, or the activations that were prepared for an earlier matrix. */
static int64_t own_vector_bytes(const fq_matvec *step, int64_t i) {
  const bool rounded = is_rounded(&step->w[i], step->x, step->rounding);
  const bool needs_own =
      first_of_same_format(step, i) == i && (rounded || !step->x.floats || should_align(step));
  return needs_own ? vector_bytes(step->w->cols, rounded) : 0;
}

static fq_status run_matvec_pass(const fq_matvec *step, fq_context *context) {
  /* The workspace holds the list of products, and then the prepared activations. */
  int64_t max_products = step->count * fq_ceil_div(step->vectors, FQ_PRODUCT_VECTORS);
  int64_t bytes = fq_round_up(max_products * (int64_t)sizeof(fq_product), 64);
  int64_t offsets[FQ_MAX_PRODUCTS] = {0}; /* 0 if matrix i needs no activations of its own */
  fq_operands operands[FQ_MAX_PRODUCTS] = {0};
  for (int64_t i = 0; i < step->count; i++) {
    operands[i] =
        (fq_operands){step->w[i], step->x.floats, is_rounded(&step->w[i], step->x, step->rounding),
                      is_coarse(step->x, step->rounding)};
    const int64_t own_bytes = own_vector_bytes(step, i);
    offsets[i] = own_bytes ? bytes : 0;
    bytes += fq_round_up(step->vectors * own_bytes, 64);
  }
  char *workspace = fq_thread_memory(FQ_WORKSPACE, bytes);
  if (!workspace)
    return FQ_NO_MEMORY;
  for (int64_t i = 0; i < step->count; i++) {
    if (offsets[i]) {
      operands[i].x = workspace + offsets[i];
      prepare(context,
              (preparation){context->isa->kernels, &step->w[i], operands[i].rounded,
                            operands[i].is_coarse, step->x, .prepared = workspace + offsets[i]},
              step->vectors);
    }
    operands[i].x = operands[first_of_same_format(step, i)].x;
  }

  fq_product *products = (fq_product *)workspace;
  int64_t count = 0;
  for (int64_t i = 0; i < (step->gate ? 1 : step->count); i++)
    count += split_product(
        (fq_product){operands[i], operands[1], step->gate, step->vectors, .y = step->y[i]},
        products + count);
  fq_run_products(context, products, count);
  return FQ_OK;
}

/* The part of `step` that has vectors [first, first + count). */
static fq_matvec take_vectors(const fq_matvec *step, int64_t first, int64_t count) {
  fq_matvec part = *step;
  part.vectors = count;
  if (part.x.floats) {
    part.x.floats += first * step->w->cols;
  } else {
    part.x.values += first * step->w->cols;
    part.x.scales += first * step->w->cols / FQ_GROUP;
  }
  for (int64_t i = 0; i < (step->gate ? 1 : step->count); i++)
    part.y[i] += first * step->w[i].rows;
  return part;
}

fq_status fq_run_matvec(const fq_matvec *step, fq_context *context) {
  if (context->timing)
    profile_matvec(step, context);
  if (step->vectors <= FQ_PRODUCT_VECTORS)
    return step->vectors ? run_matvec_pass(step, context) : FQ_OK;

  int64_t bytes = 0;
  for (int64_t i = 0; i < step->count; i++)
    bytes += own_vector_bytes(step, i);
  const int64_t passes = fq_ceil_div(step->vectors, max_pass_vectors(context, bytes));
  const int64_t size = fq_round_up(fq_ceil_div(step->vectors, passes), 4);
  fq_status status = FQ_OK;
  for (int64_t first = 0; first < step->vectors && status == FQ_OK; first += size) {
    fq_matvec part = take_vectors(step, first, fq_min(size, step->vectors - first));
    status = run_matvec_pass(&part, context);
  }
  return status;
}

/* A counting sort of the slots by expert. Afterwards, expert e has slots[ends[e - 1]:ends[e]]. */
static void sort_slots(const fq_expert_matvec *step, const int64_t *ids, int64_t *slots,
                       int64_t *ends) {
  memset(ends, 0, (size_t)(step->experts + 1) * sizeof *ends);
  for (int64_t s = 0; s < step->slots; s++)
    ends[ids[s] + 1]++;
  for (int64_t e = 0; e < step->experts; e++)
    ends[e + 1] += ends[e];
  for (int64_t s = 0; s < step->slots; s++)
    slots[ends[ids[s]]++] = s;
}

/* The slots are grouped by expert, so each expert's weights are read only once. */
fq_status fq_run_expert_matvec(const fq_expert_matvec *step, fq_context *context) {
  const bool rounded = is_rounded(&step->w, step->x, step->rounding);
  const bool coarse = is_coarse(step->x, step->rounding);
  const int64_t rows = step->w.rows, cols = step->w.cols;
  const int64_t max_experts = fq_min(step->experts, step->slots);
  if (context->timing)
    fq_profile_step(context, "expert_matvec", &step->w, 0,
                    fq_product_variant(context, &step->w, rounded,
                                       fq_ceil_div(step->slots, fq_max(max_experts, 1))),
                    4 * step->slots * (rows + cols / fq_max(step->slots_per_vector, 1)));

  const int64_t bytes_each = vector_bytes(cols, rounded);
  const int64_t pass_slots = fq_min(step->slots, max_pass_vectors(context, bytes_each));
  int64_t prepared_bytes = fq_round_up(pass_slots * bytes_each, 64);
  int64_t index_count = 2 * step->slots + step->experts + 1;
  int64_t max_products = max_experts + pass_slots / FQ_PRODUCT_VECTORS;
  char *prepared = fq_thread_memory(FQ_WORKSPACE, prepared_bytes + 8 * index_count +
                                                      max_products * (int64_t)sizeof(fq_product));
  if (!prepared)
    return FQ_NO_MEMORY;
  int64_t *ids = (int64_t *)(prepared + prepared_bytes);
  int64_t *slots = ids + step->slots, *ends = slots + step->slots;
  fq_product *products = (fq_product *)(ids + index_count);

  /* Check a copy of the ids, so that another thread cannot change them after the check. */
  memcpy(ids, step->ids, (size_t)step->slots * sizeof *ids);
  fq_status status = fq_check_indices(context, "experts", ids, step->slots, step->experts);
  if (status != FQ_OK)
    return status;
  sort_slots(step, ids, slots, ends);

  /* One token is prepared only once, if no expert needs it twice. */
  bool is_shared = step->slots == step->slots_per_vector;
  for (int64_t s = 1; is_shared && s < step->slots; s++)
    is_shared = ids[slots[s]] != ids[slots[s - 1]];
  const int64_t x_step = is_shared ? 0 : bytes_each;

  for (int64_t begin = 0, end; begin < step->slots; begin = end) {
    end = fq_min(begin + pass_slots, step->slots);
    /* End the pass between two experts, unless one expert fills all of it. */
    while (end < step->slots && ids[slots[end - 1]] == ids[slots[end]] &&
           ids[slots[begin]] != ids[slots[end]])
      end--;
    prepare(context,
            (preparation){context->isa->kernels, &step->w, rounded, coarse, step->x, slots + begin,
                          step->slots_per_vector, prepared},
            is_shared ? 1 : end - begin);
    int64_t count = 0;
    for (int64_t first = begin, vectors; first < end; first += vectors) {
      const int64_t e = ids[slots[first]];
      vectors = fq_min(ends[e], end) - first;
      fq_operands expert = {step->w, prepared + (first - begin) * x_step, rounded, coarse};
      expert.w.first_row += e * step->expert_step;
      fq_product product = {expert, .vectors = vectors, .y = step->y, .slots = slots + first};
      count += split_product(product, products + count);
      if (context->timing && first + vectors == ends[e])
        context->timing->bytes += rows * fq_row_size(&step->w);
    }
    fq_run_products(context, products, count);
  }
  return FQ_OK;
}
