/* MLX's 2-bit affine format.
 *
 *   | 8 bytes: weight j in the 2 bits from bit 2j of a little-endian stream |
 */
enum { STORED_BITS = 2, CODE_BITS = 4, TRAITS = BIASED | RARE };

#include "formats/affine.h"

INLINE codes decode_codes(cursor at, int group) { return read_bit_stream(at); }
