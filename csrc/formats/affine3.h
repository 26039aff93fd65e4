/* MLX's 3-bit affine format.
 *
 *   | 12 bytes: weight j in the 3 bits from bit 3j of a little-endian stream |
 */
enum { STORED_BITS = 3, CODE_BITS = 4, TRAITS = BIASED | RARE };

#include "formats/affine.h"

INLINE codes decode_codes(cursor at, int group) { return read_bit_stream(at); }
