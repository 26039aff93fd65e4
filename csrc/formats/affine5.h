/* MLX's 5-bit affine format.
 *
 *   | 20 bytes: weight j in the 5 bits from bit 5j of a little-endian stream |
 */
enum { STORED_BITS = 5, CODE_BITS = 5, TRAITS = BIASED | RARE };

#include "formats/affine.h"

INLINE codes decode_codes(cursor at, int group) { return read_bit_stream(at); }
