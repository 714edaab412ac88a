// What the two projections of a mixture of experts share. Their blocks have WARPS warps.
#pragma once

#include "dots.cuh"

using T = ZOO_T;
constexpr int WARPS = 8, THREADS = WARPS * WARP, N = ZOO_N, ROWS = ZOO_ROWS, SPLIT = ZOO_SPLIT;

// A warp multiplies two rows of a group's expert by the input of each of its slots, ROWS slots at a time: beyond
// those the weights come from L2. One lane calls finish(slot, first, second) with the warp's sums.
template <bool UP, class Finish>
ZOO_DEVICE void multiply_group(const ExpertsArgs& args, int group, int first_row, int second_row, Finish finish) {
  int next = args.routing.firsts[group];
  if (next < 0) return;
  const int width = args.input.width, top_k = args.routing.top_k;
  const T* const matrix = (const T*)args.weights + args.routing.choices[next] * (UP ? 2 : 1) * args.features * width;
  const T* const weights[2] = {matrix + i64(first_row) * width, matrix + i64(second_row) * width};
  const int start = (warp_index() % SPLIT * WARP + lane_index()) * N;
  while (next >= 0) {
    int slots[ROWS], rows[ROWS];
    ZOO_UNROLL
    for (int r = 0; r < ROWS; r++) {
      slots[r] = next, rows[r] = max(next, 0) / (UP ? top_k : 1);
      next = ROWS == 1 || next < 0 ? -1 : args.routing.nexts[next];
    }
    float totals[ROWS][2] = {};
    add_dots<N, SPLIT * WARP * N>(weights, start, width, totals, [&](int r, int k, float (&x)[N]) {
      load((const ZOO_IN*)args.input.data + i64(rows[r]) * width + k, x);
    });
    ZOO_UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float first = warp_sum(totals[r][0]), second = warp_sum(totals[r][1]);
      if (slots[r] >= 0 && lane_index() == 0) finish(slots[r], first, second);
    }
  }
}
