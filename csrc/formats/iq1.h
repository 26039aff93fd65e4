/* The code that IQ1_S and IQ1_M share. Their grid has 2048 entries of 8 weights, each -1, 0 or 1,
 * and weight = super_scale * (2 * scale + 1) * (entry + delta). The delta is 1/8, or -1/8 if its
 * sign bit is set. Levels count in eighths, so that they include it. */
#define GRID IQ1_S_GRID
#define LEVELS {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0}
enum { CODE_BITS = 5, ENTRY_WEIGHTS = 8 };

#include "formats/grid.h"

INLINE int zero_point(int group) { return 16; }
