/* bitsandbytes' FP4, a sign bit and one of 8 magnitudes, which are not E2M1's; see bitsandbytes.h.
 */
static const float exact_levels[16] = {
    0, 1 / 192.0f,  2 / 3.0f,  1,  1 / 3.0f,  0.5f,  1 / 6.0f,  0.25f,
    0, -1 / 192.0f, -2 / 3.0f, -1, -1 / 3.0f, -0.5f, -1 / 6.0f, -0.25f};
static const uint8_t ascending_codes[16] = {11, 10, 13, 12, 15, 14, 9, 0, 8, 1, 6, 7, 4, 5, 2, 3};

/* Only 1/192 is rounded, to 0. A step of 1/127 would gain little, and halve the speed on AVX2. */
#define LEVEL_STEP (1 / 12.0f)
#define LEVELS {0, 0, 8, 12, 4, 6, 2, 3, 0, 0, -8, -12, -4, -6, -2, -3}
enum { CODE_BITS = 5 };

INLINE int zero_point(int group) { return 12; }

#include "formats/bitsandbytes.h"
