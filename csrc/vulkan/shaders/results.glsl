// Stores results whose rows are as long as the rows of the weights.

// Stores four values at column `col` of the row that starts at `first`, up to the end of the row.
#define STORE4(first, col, values)                                                                 \
  EACH(k, 4) {                                                                                     \
    if (!IS_DENSE || (col) + k < a.cols)                                                           \
      y[(first) + (col) + k] = (values)[k];                                                        \
  }
