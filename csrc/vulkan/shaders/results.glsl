// Results that have a row of weights' length.

// Stores those of four values, for the columns from `col`, that the row at `first` has room for.
#define STORE_QUAD(first, col, values)                                                             \
  EACH(k, 4) {                                                                                     \
    if (!IS_DENSE || (col) + k < a.cols)                                                           \
      y[(first) + (col) + k] = (values)[k];                                                        \
  }
