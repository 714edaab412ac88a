// Norm + matrix-vector products + epilogue, for a few rows: all of decoding at batch 1.
//
// ZOO_SPLIT warps share a pair of weight rows, so that even a small matrix fills the card. Each lane keeps
// 2 x UNROLL 16-byte loads in flight. Activations come through L1 and are normed in registers.
// Grid: x over pairs, y over groups of ZOO_ROWS rows.
#include "input.cuh"
#include "outputs.cuh"

using T = ZOO_T;
using Outputs = ZOO_OUTPUTS<T, ZOO_OUT>;
constexpr int N = ZOO_N, ROWS = ZOO_ROWS, SPLIT = ZOO_SPLIT, UNROLL = 4;
constexpr int PAIRS = WARPS / SPLIT, STEP = SPLIT * WARP * N;

ZOO_KERNEL(gemv, THREADS, ROWS == 1 ? 3 : 1, Outputs::Args) {
  const Outputs outputs{args};
  const int width = args.input.width, first_row = blockIdx.y * ROWS;
  const Rows<ZOO_IN, T, N> rows{args.input, first_row, min(ROWS, int(args.input.rows) - first_row), shared_memory()};
  const Pair pair = outputs.pair(min(int(blockIdx.x) * PAIRS + warp_index() / SPLIT, outputs.pairs() - 1));
  const T* const weights[2] = {pair.first.weights<T>(width), pair.second.weights<T>(width)};
  const int start = (warp_index() % SPLIT * WARP + lane_index()) * N;

  if (args.input.norm != NORM_NONE) {  // memory works on the first weights while the block takes the statistics
    ZOO_UNROLL
    for (int u = 0; u < UNROLL; u++) {
      if (start + u * STEP >= width) continue;
      ZOO_UNROLL
      for (int w = 0; w < 2; w++) prefetch_to_l2(weights[w] + start + u * STEP);
    }
  }
  rows.measure();
  Moments moments[ROWS];
  ZOO_UNROLL
  for (int r = 0; r < ROWS; r++) moments[r] = rows.moments(min(r, rows.count - 1));

  float totals[ROWS][2] = {};
  for (int base = start; base < width; base += UNROLL * STEP) {
    Pack<T, N> packs[UNROLL][2];
    ZOO_UNROLL
    for (int u = 0; u < UNROLL; u++) {
      const int k = base + u * STEP;
      ZOO_UNROLL
      for (int w = 0; w < 2; w++) packs[u][w] = Pack<T, N>::stream(weights[w] + k, k < width);
    }
    ZOO_UNROLL
    for (int u = 0; u < UNROLL; u++) {
      if (base + u * STEP >= width) continue;
      ZOO_UNROLL
      for (int r = 0; r < ROWS; r++) {
        float x[N];
        rows.read(min(r, rows.count - 1), moments[r], base + u * STEP, x);
        ZOO_UNROLL
        for (int i = 0; i < N; i++) {
          ZOO_UNROLL
          for (int w = 0; w < 2; w++) totals[r][w] += packs[u][w][i] * x[i];
        }
      }
    }
  }

  float* const partials = shared_memory() + STATISTICS_FLOATS;  // [WARPS, ROWS, 2]
  ZOO_UNROLL
  for (int r = 0; r < ROWS; r++) {
    ZOO_UNROLL
    for (int w = 0; w < 2; w++) {
      const float total = warp_sum(totals[r][w]);
      if (lane_index() == 0) partials[(warp_index() * ROWS + r) * 2 + w] = total;
    }
  }
  __syncthreads();
  const int local = threadIdx.x % PAIRS, row = threadIdx.x / PAIRS, index = blockIdx.x * PAIRS + local;
  if (row < rows.count && index < outputs.pairs()) {
    float first[1] = {}, second[1] = {};
    ZOO_UNROLL
    for (int part = 0; part < SPLIT; part++) {
      const float* from = partials + ((local * SPLIT + part) * ROWS + row) * 2;
      first[0] += from[0], second[0] += from[1];
    }
    outputs.finish(index, first_row + row, first, second);
  }
  if (args.input.normed && blockIdx.x == 0) rows.write(args.input.normed);
}
