/* Runs a list of matrix products as one parallel loop. */
#pragma once

#include "runtime/primitives.h"

/* The most vectors in one product. That many still fit an L2 cache; larger batches are split. */
enum { FQ_PRODUCT_VECTORS = 128 };

/* A matrix, and activations that have been prepared for its kernels. */
typedef struct {
  fq_matrix w;
  const void *x; /* fq_int8_group if `rounded`, else float */
  bool rounded, is_coarse;
} fq_operands;

/* y[slots[v]] = main.w @ x[v], or with a gate, gate(main.w @ x[v]) * (up.w @ x[v]). */
typedef struct {
  fq_operands main, up;
  fq_activation gate;
  int64_t vectors;
  float *y;
  const int64_t *slots; /* the row of y for each vector; null means 0, 1, 2, ... */
  int64_t first_panel;  /* its first item in the parallel loop; set by fq_run_products */
} fq_product;

void fq_run_products(const fq_context *context, fq_product *products, int64_t count);

/* The profiler's name for the kernel that such a product uses. */
const char *fq_product_variant(const fq_context *context, const fq_matrix *w, bool rounded,
                               int64_t vectors);
