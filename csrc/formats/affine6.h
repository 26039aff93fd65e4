/* MLX's 6-bit affine format.
 *
 *   | 24 bytes: weight j in the 6 bits from bit 6j of a little-endian stream |
 */
enum { STORED_BITS = 6, CODE_BITS = 6, TRAITS = BIASED | RARE };

#include "formats/affine.h"

INLINE codes decode_codes(cursor at, int group) { return read_bit_stream(at); }
