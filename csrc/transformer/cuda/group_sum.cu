// GroupNorm's first pass: each channel's sums over one part of the pixels.
#include "group_tile.cuh"

constexpr int SUMS = BACKWARD ? 3 : 2, WIDTH = COLUMNS * N;

// Welford's running mean and squares, of x less the pivot: that difference is exact where the mean is large.
ZOO_DEVICE void measure(const Tile& tile, Values& mean, Values& squares) {
  Values pivot;
  const T* const own = (const T*)tile.sample.args.input + tile.channel;
  ZOO_UNROLL
  for (int i = 0; i < N; i++) pivot[i] = tile.sample.pivot([&](i64 at) { return Pack<T, N>::load(own + at)[i]; });
  float count = 0;
  tile.for_pixels([&](i64, const auto& x, const auto&) {
    const float share = __fdividef(1, ++count);
    ZOO_UNROLL
    for (int i = 0; i < N; i++) {
      const float value = x[i] - pivot[i], step = value - mean[i];
      mean[i] += step * share;
      squares[i] += step * (value - mean[i]);
    }
  });
}

ZOO_DEVICE void sum_grads(const Tile& tile, Values (&sums)[3]) {
  const Affine affine(tile);
  tile.for_pixels([&](i64, const auto& x, const auto& out_grad) {
    ZOO_UNROLL
    for (int i = 0; i < N; i++) {
      const float centred = x[i] - affine.centre[i];
      const float grad = affine.before_silu(tile.sample.args.silu, i, centred, out_grad[i]);
      sums[0][i] += grad, sums[1][i] += grad * centred, sums[2][i] += centred;
    }
  });
}

ZOO_KERNEL(group_sum, THREADS, BLOCKS, GroupNormArgs) {
  const Tile tile = Tile::own(args);
  Values sums[3] = {};
  if (tile.is_inside()) BACKWARD ? sum_grads(tile, sums) : measure(tile, sums[0], sums[1]);
  float* const shared = shared_memory();  // [SUMS, ROWS, WIDTH]
  ZOO_UNROLL
  for (int sum = 0; sum < SUMS; sum++) store(shared + (sum * THREADS + threadIdx.x) * N, sums[sum]);
  __syncthreads();

  const int channel = tile.first_channel + threadIdx.x, pixels = tile.sample.pixels(tile.part);
  if (threadIdx.x >= WIDTH || channel >= args.channels) return;
  const auto of_row = [&](int sum, int row) { return shared[(sum * ROWS + row) * WIDTH + threadIdx.x]; };
  const auto count = [&](int row) { return float(ceil_div(pixels - row, ROWS)); };
  float totals[3] = {};
  ZOO_UNROLL
  for (int row = 0; row < ROWS; row++) {
    totals[0] += of_row(0, row) * (BACKWARD ? 1 : count(row)), totals[1] += of_row(1, row);
    if (BACKWARD) totals[2] += of_row(2, row);
  }
  if (!BACKWARD) {
    const float mean = totals[0] /= pixels;
    ZOO_UNROLL
    for (int row = 0; row < ROWS; row++) totals[1] += count(row) * (of_row(0, row) - mean) * (of_row(0, row) - mean);
  }
  ZOO_UNROLL
  for (int sum = 0; sum < SUMS; sum++) tile.sample.partials(tile.part, sum)[channel] = totals[sum];
}
