/* Helpers that the C stress harnesses share. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(holds)                                                                               \
  do {                                                                                             \
    if (!(holds)) {                                                                                \
      fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #holds);                          \
      abort();                                                                                     \
    }                                                                                              \
  } while (0)

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline int random_below(uint64_t *state, int limit) {
  *state = *state * 6364136223846793005u + 1442695040888963407u;
  return (int)((*state >> 33) % (uint64_t)limit);
}

/* Values in [-1, 1). */
static inline void fill_floats(float *floats, size_t count, uint64_t seed) {
  for (size_t i = 0; i < count; i++)
    floats[i] = (float)random_below(&seed, 2048) / 1024 - 1;
}
