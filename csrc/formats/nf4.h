/* bitsandbytes' NF4, whose levels are quantiles of the normal distribution; see bitsandbytes.h. */
static const float exact_levels[16] = {-1,           -0.6961928f,  -0.52507305f,  -0.3949175f,
                                       -0.28444138f, -0.18477343f, -0.091050036f, 0,
                                       0.0795803f,   0.1609302f,   0.2461123f,    0.33791524f,
                                       0.44070983f,  0.562617f,    0.72295684f,   1};
static const uint8_t ascending_codes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/* Of all the steps that fit int8, this one rounds the levels with the least squared error. */
#define LEVEL_STEP (1 / 112.03f)
#define LEVELS {-112, -78, -59, -44, -32, -21, -10, 0, 9, 18, 28, 38, 49, 63, 81, 112}
enum { CODE_BITS = 8 };

INLINE int zero_point(int group) { return 128; }

#include "formats/bitsandbytes.h"
