/* MLX's 8-bit affine format.
 *
 *   | 32 bytes: weight j in byte j, unsigned |
 */
enum { STORED_BITS = 8, CODE_BITS = 8, TRAITS = BIASED };

#include "formats/affine.h"

INLINE codes decode_codes(cursor at, int group) { return read_codes(at, 0); }
