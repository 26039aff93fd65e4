/* Sets up search.h for formats whose levels are all the integers from LOWEST_LEVEL to
 * HIGHEST_LEVEL. */
#pragma once

#define CANDIDATE_SPACING 0.012f

INLINE vf nearest_level(vf steps) {
  vf inside = min_floats(max_floats(steps, splat(LOWEST_LEVEL)), splat(HIGHEST_LEVEL));
  return to_floats(round_to_ints(inside));
}

#include "formats/search.h"
