// Product + bias + residual, rounded once. Grid: x over the elements.
#include "common.cuh"

using T = ZOO_T;
constexpr int N = ZOO_N, THREADS = ZOO_THREADS;

ZOO_KERNEL(bias_residual, THREADS, 1024 / THREADS, BiasResidualArgs) {
  const i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * N;
  if (at >= args.rows * args.width) return;
  const auto product = Pack<T, N>::load((const T*)args.product + at);
  const auto residual = Pack<ZOO_RESIDUAL, N>::optional(args.residual, at);
  float x[N] = {};
  add_optional<ZOO_BIAS>(args.bias, at % args.width, x);
  product.add_to(x);
  residual.add_to(x);
  store((T*)args.out + at, x);
}
