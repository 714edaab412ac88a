// Norm + matrix product on tensor cores + epilogue, for up to 16 rows in half precision.
//
// Weights are the 16 x 16 operand: rows 0 to 7 are the first features of eight pairs, rows 8 to 15 the second.
// Activations are the 16 x 8 operand. A sum does not care about the order of its terms, so a lane feeds two
// instructions from one 16-byte load of each operand, with no shuffle and no staging.
// The warps of a block share out the width. Grid: x strides over tiles of ZOO_PAIR_TILES x 8 pairs.
#include "input.cuh"
#include "outputs.cuh"

using T = ZOO_T;
using In = ZOO_IN;
using Outputs = ZOO_OUTPUTS<T, ZOO_OUT>;
using Operand = Pack<T, 8>;
constexpr int PAIR_TILES = ZOO_PAIR_TILES, ROW_TILES = ZOO_ROW_TILES;
constexpr int STEP = 32, UNROLL = 4 / PAIR_TILES;  // a warp's load covers STEP columns of eight rows
constexpr int TILE_FLOATS = PAIR_TILES * ROW_TILES * 4 * WARP;

ZOO_DEVICE Operand activations(const Rows<In, T, 8>& rows, int row, Moments moments, int k) {
  if (k >= rows.width) return {};
  if (ZOO_AS_STORED) return Operand::load((const T*)rows.row(row) + k);
  float x[8];
  rows.read(row, moments, k, x);
  return Operand::round(x);
}

ZOO_KERNEL(mma, THREADS, 2, Outputs::Args) {
  const Outputs outputs{args};
  const int width = args.input.width, group = lane_index() / 4, column = lane_index() % 4 * 8;
  const Rows<In, T, 8> rows{args.input, 0, int(args.input.rows), shared_memory()};
  float* const partials = shared_memory() + STATISTICS_FLOATS;  // [WARPS, PAIR_TILES, ROW_TILES, 4, WARP]

  rows.measure();
  int my_rows[ROW_TILES];
  Moments moments[ROW_TILES];
  ZOO_UNROLL
  for (int r = 0; r < ROW_TILES; r++) {
    my_rows[r] = min(8 * r + group, rows.count - 1);
    moments[r] = rows.moments(my_rows[r]);
  }

  for (int tile = blockIdx.x * PAIR_TILES * 8; tile < outputs.pairs(); tile += gridDim.x * PAIR_TILES * 8) {
    const T* weights[PAIR_TILES][2];
    ZOO_UNROLL
    for (int p = 0; p < PAIR_TILES; p++) {
      const Pair pair = outputs.pair(min(tile + 8 * p + group, outputs.pairs() - 1));
      weights[p][0] = pair.first.weights<T>(width), weights[p][1] = pair.second.weights<T>(width);
    }
    float totals[PAIR_TILES][ROW_TILES][4] = {};
    for (int base = warp_index() * UNROLL * STEP; base < width; base += WARPS * UNROLL * STEP) {
      Operand packs[UNROLL][PAIR_TILES][2];
      ZOO_UNROLL
      for (int u = 0; u < UNROLL; u++) {
        const int k = base + u * STEP + column;
        ZOO_UNROLL
        for (int p = 0; p < PAIR_TILES; p++) {
          ZOO_UNROLL
          for (int w = 0; w < 2; w++) packs[u][p][w] = Operand::stream(weights[p][w] + k, k < width);
        }
      }
      ZOO_UNROLL
      for (int u = 0; u < UNROLL; u++) {
        ZOO_UNROLL
        for (int r = 0; r < ROW_TILES; r++) {
          const Operand x = activations(rows, my_rows[r], moments[r], base + u * STEP + column);
          ZOO_UNROLL
          for (int p = 0; p < PAIR_TILES; p++) {
            const Operand &top = packs[u][p][0], &bottom = packs[u][p][1];
            ZOO_UNROLL
            for (int i = 0; i < 4; i += 2) {
              const unsigned a[4] = {top.words[i], bottom.words[i], top.words[i + 1], bottom.words[i + 1]};
              const unsigned b[2] = {x.words[i], x.words[i + 1]};
              mma_m16n8k16(T{}, totals[p][r], a, b);
            }
          }
        }
      }
    }

    ZOO_UNROLL
    for (int i = 0; i < PAIR_TILES * ROW_TILES * 4; i++) {
      partials[warp_index() * TILE_FLOATS + i * WARP + lane_index()] =
          totals[i / 4 / ROW_TILES][i / 4 % ROW_TILES][i % 4];
    }
    __syncthreads();
    const int local = threadIdx.x % (PAIR_TILES * 8), row = threadIdx.x / (PAIR_TILES * 8);
    if (row < rows.count && tile + local < outputs.pairs()) {
      const int fragment = (local / 8 * ROW_TILES + row / 8) * 4 + row % 2, lane = local % 8 * 4 + row % 8 / 2;
      float first[1] = {}, second[1] = {};
      ZOO_UNROLL
      for (int warp = 0; warp < WARPS; warp++) {
        const float* from = partials + warp * TILE_FLOATS + fragment * WARP + lane;
        first[0] += from[0], second[0] += from[2 * WARP];
      }
      outputs.finish(tile + local, row, first, second);
    }
    __syncthreads();  // before the next tile writes over the partial sums
  }
  if (ZOO_WRITES_NORMED && blockIdx.x == 0) rows.write(args.input.normed);
}
