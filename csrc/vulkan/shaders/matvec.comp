// A workgroup for each ROWS rows and VECTORS vectors. Its threads take turns along the rows, a
// piece each. A thread keeps its activations in registers for every row, and its decoded weights
// for every vector. It scales sums of codes, rather than each weight.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

#include "arguments.glsl"

ARGUMENTS {
  BASES_AND_ITEMS;
  PRODUCT_FIELDS;
} a;

#include "activations.glsl"
#include "formats.glsl"
#include "team.glsl"

INPUT(4, uint, ids);
OUTPUT(5, float, y);

const bool IS_BATCH = VARIANT == 1;
const uint ROWS = IS_BATCH ? 2 : 4, VECTORS = IS_BATCH ? 8 : 1;

float meet(Piece piece, mat4 held, vec2 totals) {
  const vec2 sums = vec2(dot(piece.codes[0], held[0]) + dot(piece.codes[1], held[1]),
                         dot(piece.codes[2], held[2]) + dot(piece.codes[3], held[3]));
  const float sum = dot(piece.scale, OFFSET == 0 ? sums : sums - float(OFFSET) * totals);
  return HAS_BIAS ? sum + dot(piece.bias, totals) : sum;
}

// Rows beyond the end repeat the last.
Piece decode_row(int expert, uint row, uint piece) {
  return decode(open_row(expert + int(min(row, a.rows - 1))), piece);
}

void main() {
  if (group_id() >= a.items)
    return;
  const uint groups = ceil_div(a.rows, ROWS), first_row = group_id() % groups * ROWS;
  const uint first_vector = group_id() / groups * VECTORS;
  const uint vectors = min(a.vectors - first_vector, VECTORS);
  int expert = 0;
  if (a.has_ids != 0) {
    const uint id = ids[BASE(4) + 2 * first_vector] - a.first_id;
    if (id >= a.id_count)
      return;
    expert = int(id) * a.expert_step;
  }
  const uint first_x = first_vector / a.slots_per_vector * a.cols;

  vec4 sums[VECTORS]; // a component for each row
  EACH(v, VECTORS) {
    sums[v] = vec4(0);
  }
  for (uint piece = WORKER; piece < piece_count(); piece += THREADS) {
    Piece pieces[4]; // with no loop, which AMD's compiler would not unroll for dense rows
    pieces[0] = decode_row(expert, first_row, piece);
    pieces[1] = decode_row(expert, first_row + 1, piece);
    if (ROWS == 4) {
      pieces[2] = decode_row(expert, first_row + 2, piece);
      pieces[3] = decode_row(expert, first_row + 3, piece);
    }
    EACH(v, VECTORS) {
      if (v > 0 && v >= vectors)
        continue;
      mat4 held;
      EACH(i, 4) {
        const uint col = column_of(piece, i);
        held[i] = load_quad(first_x + v * a.cols, col, IS_DENSE ? a.cols : col + 4);
      }
      const vec2 totals = vec2(sum4(held[0] + held[1]), sum4(held[2] + held[3]));
      EACH(r, ROWS) {
        sums[v][r] += meet(pieces[r], held, totals);
      }
    }
  }

  EACH(v, (VECTORS + 1) / 2) { // four results at a time: four rows, or two rows of two vectors
    if (v > 0 && 2 * v >= vectors)
      continue;
    const vec4 four = team_sum(IS_BATCH ? vec4(sums[2 * v].xy, sums[(2 * v + 1) % VECTORS].xy)
                                        : sums[0]);
    const uint vector = 2 * v + WORKER / ROWS, row = first_row + WORKER % ROWS;
    if (WORKER < 4 && vector < vectors && row < a.rows)
      y[BASE(5) + (first_vector + vector) * a.all_rows + row] = four[WORKER];
  }
}
