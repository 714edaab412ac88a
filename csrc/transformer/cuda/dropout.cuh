// The dropout mask of one row, as zoo/ops/training/dropout.py defines it.
#pragma once

#include "common.cuh"

ZOO_DEVICE unsigned scramble(unsigned x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// `x` holds the columns from `column` on. A dropped NaN stays one, so that a bad step is still seen.
template <int N>
ZOO_DEVICE void drop(const Dropout& dropout, i64 row, unsigned column, float (&x)[N]) {
  const unsigned threshold = dropout.threshold;
  if (threshold == 0) return;
  const unsigned key = scramble(scramble(unsigned(dropout.seed ^ row)) + unsigned(dropout.seed >> 32));
  const float scale = dropout.scale;
  ZOO_UNROLL
  for (int i = 0; i < N; i++) x[i] *= scramble(key + (column + i) * 0x9e3779b9u) < threshold ? 0 : scale;
}
