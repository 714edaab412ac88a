// A row that a block holds in registers, so that it is read only once: CHUNKS runs of N elements a thread.
#pragma once

#include "block.cuh"

constexpr int N = ZOO_N, CHUNKS = ZOO_CHUNKS;
using Row = float[CHUNKS][N];

// Calls body(chunk, column) for this thread's runs within `width`.
template <class Body>
ZOO_DEVICE void for_chunks(int width, Body body) {
  ZOO_UNROLL
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    const int column = (chunk * THREADS + threadIdx.x) * N;
    if (column < width) body(chunk, column);
  }
}

template <class Body>
ZOO_DEVICE void for_elements(int width, Body body) {
  for_chunks(width, [&](int chunk, int) {
    ZOO_UNROLL
    for (int i = 0; i < N; i++) body(chunk, i);
  });
}

// The mean of term(chunk, i) over the row.
template <class Term>
ZOO_DEVICE float average(int width, Term term) {
  float total = 0;
  for_elements(width, [&](int chunk, int i) { total += term(chunk, i); });
  return block_reduce(total, Add{}) / width;
}

// Applies the norm without its weights, and returns the factor that it scaled by.
ZOO_DEVICE float normalize(const Input& input, Row& x) {
  const int width = input.width;
  if (input.norm == NORM_LAYER) {
    const float mean = average(width, [&](int c, int i) { return x[c][i]; });
    for_elements(width, [&](int c, int i) { x[c][i] -= mean; });
  }
  const float scale = rsqrtf(average(width, [&](int c, int i) { return x[c][i] * x[c][i]; }) + float(input.eps));
  for_elements(width, [&](int c, int i) { x[c][i] *= scale; });
  return scale;
}

ZOO_DEVICE void apply_weight(const Input& input, int column, float (&x)[N]) {
  if (!input.norm_weight) return;
  const auto weight = Pack<ZOO_WEIGHT, N>::load((const ZOO_WEIGHT*)input.norm_weight + column);
  ZOO_UNROLL
  for (int i = 0; i < N; i++) x[i] *= weight[i];
}
