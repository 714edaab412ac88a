// Bias + dropout + residual + norm, in one pass over memory. Grid: x over rows.
#include "dropout.cuh"
#include "held_row.cuh"

ZOO_KERNEL(residual_norm, THREADS, 1024 / THREADS, ResidualNormArgs) {
  const int width = args.sum.width;
  const i64 first = blockIdx.x * args.sum.width;
  float* const sum = (float*)args.sum.data + first;
  Row x{};
  for_chunks(width, [&](int c, int column) {
    if (!args.branch) return load(sum + column, x[c]);
    const auto residual = Pack<float, N>::optional(args.residual, first + column);
    load((const ZOO_BRANCH*)args.branch + first + column, x[c]);
    add_optional<ZOO_BIAS>(args.bias, column, x[c]);
    drop(args.dropout, blockIdx.x, column, x[c]);
    residual.add_to(x[c]);
    store(sum + column, x[c]);
  });
  if (!args.out) return;
  normalize(args.sum, x);
  for_chunks(width, [&](int c, int column) {
    apply_weight(args.sum, column, x[c]);
    add_optional<ZOO_WEIGHT>(args.sum.norm_bias, column, x[c]);
    store((ZOO_OUT*)args.out + first + column, x[c]);
  });
}
