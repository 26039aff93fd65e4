/* MLX's 4-bit affine format.
 *
 *   | 16 bytes: weight 2j in the low nibble of byte j, weight 2j + 1 in the high |
 */
enum { STORED_BITS = 4, CODE_BITS = 4, TRAITS = BIASED | INTERLEAVED };

#include "formats/affine.h"

INLINE codes decode_codes(cursor at, int group) { return split_nibbles(read_bytes(at, 0)); }
