// Norm + matrix-vector products + epilogue, for a few rows: all of decoding at batch 1.
//
// ZOO_SPLIT warps share a pair of weight rows, so that even a small matrix fills the card.
// Activations come through L1 and are normed in registers.
// Grid: x over pairs, y over groups of ZOO_ROWS rows.
#include "dots.cuh"
#include "input.cuh"
#include "outputs.cuh"

using T = ZOO_T;
using Outputs = ZOO_OUTPUTS<T, ZOO_OUT>;
constexpr int N = ZOO_N, ROWS = ZOO_ROWS, SPLIT = ZOO_SPLIT, UNROLL = ZOO_UNROLLED;
constexpr int PAIRS = WARPS / SPLIT, STEP = SPLIT * WARP * N;
// RMSNorm's scale is a factor of the whole sum, so it can wait until the end, and no block starts with a pass over x.
constexpr bool SCALES_LAST = NORM >= NORM_RMS && !ZOO_NORM_BIAS && !ZOO_WRITES_NORMED;
enum Sum { FIRST, SECOND, SQUARES };
constexpr int SUMS = SCALES_LAST ? 3 : 2;

// Four blocks a multiprocessor let a square projection run as one wave on an H100.
ZOO_KERNEL(gemv, THREADS, ROWS > 1 ? 1 : NORM == NORM_NONE ? 4 : SCALES_LAST ? 3 : 2, Outputs::Args) {
  const Outputs outputs{args};
  const int width = args.input.width, first_row = blockIdx.y * ROWS;
  const int row_count = ROWS == 1 ? 1 : min(ROWS, int(args.input.rows) - first_row);
  const Rows<ZOO_IN, T, N> rows{args.input, first_row, row_count, shared_memory()};
  const Pair pair = outputs.pair(min(int(blockIdx.x) * PAIRS + warp_index() / SPLIT, outputs.pairs() - 1));
  const T* const weights[2] = {pair.first.weights<T>(width), pair.second.weights<T>(width)};
  const int start = (warp_index() % SPLIT * WARP + lane_index()) * N;

  Moments moments[ROWS] = {};
  if (NORM != NORM_NONE && !SCALES_LAST) {
    ZOO_UNROLL
    for (int u = 0; u < UNROLL; u++) {  // memory works on these while the block takes the statistics
      if (!is_inside(start + u * STEP, width)) continue;
      ZOO_UNROLL
      for (int w = 0; w < 2; w++) prefetch_to_l2(weights[w] + start + u * STEP);
    }
    rows.measure();
    ZOO_UNROLL
    for (int r = 0; r < ROWS; r++) moments[r] = rows.moments(min(r, row_count - 1));
  }

  float totals[ROWS][3] = {};
  add_dots<N, STEP>(weights, start, width, totals, [&](int r, int k, float (&x)[N]) {
    if (SCALES_LAST) {
      load(rows.row(min(r, row_count - 1)) + k, x);
      ZOO_UNROLL
      for (int i = 0; i < N; i++) totals[r][SQUARES] += x[i] * x[i];
      rows.apply_weights(k, x);
    } else {
      rows.read(min(r, row_count - 1), moments[r], k, x);
    }
  });

  float* const partials = shared_memory() + STATISTICS_FLOATS;  // [WARPS, ROWS, SUMS]
  ZOO_UNROLL
  for (int i = 0; i < ROWS * SUMS; i++) {
    const float total = warp_sum(totals[i / SUMS][i % SUMS]);
    if (lane_index() == 0) partials[warp_index() * ROWS * SUMS + i] = total;
  }
  __syncthreads();
  const int local = threadIdx.x % PAIRS, row = threadIdx.x / PAIRS, index = blockIdx.x * PAIRS + local;
  if (row < row_count && index < outputs.pairs()) {
    float sums[3] = {};
    ZOO_UNROLL
    for (int i = 0; i < SPLIT * SUMS; i++) {
      sums[i % SUMS] += partials[((local * SPLIT + i / SUMS) * ROWS + row) * SUMS + i % SUMS];
    }
    const float scale = SCALES_LAST ? rsqrtf(sums[SQUARES] / width + float(args.input.eps)) : 1;
    float first[1] = {sums[FIRST] * scale}, second[1] = {sums[SECOND] * scale};
    outputs.finish(index, first_row + row, first, second);
  }
  if (ZOO_WRITES_NORMED && blockIdx.x == 0) rows.write(args.input.normed);
}
