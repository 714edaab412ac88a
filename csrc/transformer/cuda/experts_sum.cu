// The weighted sum of each row's slots, and the residual. Grid: x over rows, y over features.
#include "common.cuh"

constexpr int THREADS = 128;

ZOO_KERNEL(experts_sum, THREADS, 8, ExpertsArgs) {
  const int top_k = args.routing.top_k, feature = blockIdx.y * THREADS + threadIdx.x;
  if (feature >= args.features) return;
  float sum[1] = {};
  for (int i = 0; i < top_k; i++) {
    const i64 slot = i64(blockIdx.x) * top_k + i;
    sum[0] += args.routing.shares[slot] * args.partials[slot * args.features + feature];
  }
  const i64 at = blockIdx.x * args.features + feature;
  add_optional<float>(args.residual, at, sum);
  store((float*)args.out + at, sum);
}
