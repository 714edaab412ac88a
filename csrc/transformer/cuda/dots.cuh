// The inner loop of the matrix-vector kernels. Each lane keeps 2 x ZOO_UNROLLED 16-byte loads in flight.
#pragma once

#include "common.cuh"

ZOO_DEVICE bool is_inside(int k, int width) { return ZOO_WHOLE_STEPS || k < width; }

// Adds this lane's part of two weight rows times each input row to totals[row][0] and totals[row][1].
// `read(row, k, x)` gives the N inputs from k on.
template <int N, int STEP, class T, int ROWS, int SUMS, class Read>
ZOO_DEVICE void add_dots(const T* const (&weights)[2], int start, int width, float (&totals)[ROWS][SUMS], Read read) {
  constexpr int UNROLL = ZOO_UNROLLED;
#pragma unroll 1
  for (int base = start; base < width; base += UNROLL * STEP) {
    Pack<T, N> packs[UNROLL][2];
    ZOO_UNROLL
    for (int u = 0; u < UNROLL; u++) {
      const int k = base + u * STEP;
      ZOO_UNROLL
      for (int w = 0; w < 2; w++) packs[u][w] = Pack<T, N>::stream(weights[w] + k, is_inside(k, width));
    }
    ZOO_UNROLL
    for (int u = 0; u < UNROLL; u++) {
      const int k = base + u * STEP;
      if (!is_inside(k, width)) continue;
      ZOO_UNROLL
      for (int r = 0; r < ROWS; r++) {
        float x[N];
        read(r, k, x);
        ZOO_UNROLL
        for (int i = 0; i < N; i++) {
          ZOO_UNROLL
          for (int w = 0; w < 2; w++) totals[r][w] += packs[u][w][i] * x[i];
        }
      }
    }
  }
}
