/* The C types of steps, generated from the list in primitives.def.
 *
 * A step is plain data, so a program can copy one and point its operands at other buffers. */
#pragma once

#include "runtime/context.h"

enum {
  FQ_MAX_PRODUCTS = 3,
  FQ_MAX_CONCATENATED = 16,
  FQ_MAX_AXES = 8,
  FQ_MAX_BROADCAST_AXES = 40, /* axes of length 1 are left out, so more would take over 4 TiB */
  FQ_MAX_HEAD_DIM = 512,
  FQ_MAX_ROPE_DIM = 65536,
};

/* Activations: `floats`, or if that is null, int8 `values` with one of `scales` for each group. */
typedef struct {
  const float *floats;
  const int8_t *values;
  const float *scales;
} fq_activations;

/* One struct for each primitive: fq_matvec, fq_attention and so on. */
#define FQ_PRIMITIVE(name, fields)                                                                 \
  typedef struct {                                                                                 \
    fields                                                                                         \
  } fq_##name;
#define FQ_FIELD(type, name) type name;
#define FQ_LIST(type, name, capacity) type name[capacity];
#define FQ_LENGTH(name) int64_t name;
#include "runtime/primitives.def"
#undef FQ_PRIMITIVE
#undef FQ_FIELD
#undef FQ_LIST
#undef FQ_LENGTH

typedef enum {
#define FQ_PRIMITIVE(name, fields) FQ_STEP_##name,
#include "runtime/primitives.def"
#undef FQ_PRIMITIVE
} fq_primitive;

typedef struct {
  fq_primitive primitive;
  union {
#define FQ_PRIMITIVE(name, fields) fq_##name name;
#include "runtime/primitives.def"
#undef FQ_PRIMITIVE
  };
} fq_step;

/* The CPU back end, in runtime/ops/. Hidden visibility makes a missing definition a link error;
 * a shared library would otherwise link, and fail when it is loaded. */
#define FQ_PRIMITIVE(name, fields)                                                                 \
  __attribute__((visibility("hidden"))) fq_status fq_run_##name(const fq_##name *step,             \
                                                                fq_context *context);
#include "runtime/primitives.def"
#undef FQ_PRIMITIVE
