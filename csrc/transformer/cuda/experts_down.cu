// The down projection of the chosen experts, their weighted sum and the residual. Grid: x over pairs of features.
//
// A block's warps share out the groups, ZOO_SPLIT to each. It then adds in a fixed order, so it needs no atomics.
#include "experts.cuh"

ZOO_KERNEL(experts_down, THREADS, ROWS > 1 ? 1 : 3, ExpertsArgs) {
  const int features = args.features, first = 2 * blockIdx.x, count = min(2, features - first);
  const int rows = args.routing.rows, top_k = args.routing.top_k, groups = min(rows * top_k, int(args.routing.experts));
  float* const partials = args.partials + i64(blockIdx.x) * rows * top_k * SPLIT * 2;  // [slots, SPLIT, 2]
  for (int group = warp_index() / SPLIT; group < groups; group += WARPS / SPLIT) {
    multiply_group<false>(args, group, first, first + count - 1, [&](int slot, float low, float high) {
      float* const to = partials + (slot * SPLIT + warp_index() % SPLIT) * 2;
      const float share = args.routing.shares[slot];
      to[0] = low * share, to[1] = high * share;
    });
  }
  __syncthreads();
  for (int item = threadIdx.x; item < rows * count; item += THREADS) {
    const int row = item / count, own = item % count;
    float sum = 0;
    for (int i = 0; i < top_k * SPLIT; i++) sum += partials[(row * top_k * SPLIT + i) * 2 + own];
    const i64 at = i64(row) * features + first + own;
    ((float*)args.out)[at] = args.residual ? args.residual[at] + sum : sum;
  }
}
