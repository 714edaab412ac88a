// The gradients of residual_norm.cu, in one pass over memory. Grid: x over parts of the rows.
#include "dropout.cuh"
#include "held_row.cuh"

// Beside a wider row there are no registers for its gradient, which is then read again from cache.
constexpr bool NARROW = CHUNKS == 1;

// This part's gradients of the norm's weight and bias: summed in registers, or else in place.
struct Partials {
  float* const data;
  const int width;
  float of_weight[N] = {}, of_bias[N] = {};

  ZOO_DEVICE void add(bool is_first, int column, const float (&grad)[N], const float (&normed)[N]) {
    ZOO_UNROLL
    for (int i = 0; i < N; i++) {
      of_weight[i] = (NARROW ? of_weight[i] : 0) + grad[i] * normed[i];
      of_bias[i] = (NARROW ? of_bias[i] : 0) + grad[i];
    }
    if (NARROW) return;
    if (!is_first) ::add<float>(data, column, of_weight), ::add<float>(data, width + column, of_bias);
    write(column);
  }

  ZOO_DEVICE void write(int column) const {
    store(data + column, of_weight);
    store(data + width + column, of_bias);
  }
};

// Adds the gradient of the sum to `grad`, and passes the total on to the residual and the branch.
ZOO_DEVICE void pass_on(const ResidualNormGradArgs& args, i64 row, int column, float (&grad)[N]) {
  const i64 at = row * args.sum.width + column;
  add_optional<float>(args.sum_grad, at, grad);
  if (args.residual_grad) store(args.residual_grad + at, grad);
  if (!args.branch_grad) return;
  drop(args.dropout, row, column, grad);
  store((ZOO_BRANCH*)args.branch_grad + at, grad);
}

ZOO_DEVICE void through_norm(const ResidualNormGradArgs& args, i64 row, Partials& partials) {
  const int width = args.sum.width;
  const i64 first = row * args.sum.width;
  const ZOO_OUT* const out_grad = (const ZOO_OUT*)args.out_grad + first;
  Row x{};
  float grad[N] = {}, total = 0, along = 0;
  for_chunks(width, [&](int c, int column) {
    load((const float*)args.sum.data + first + column, x[c]);
    if (!NARROW) return;
    load(out_grad + column, grad);
    if (args.sum_grad) prefetch_to_l2(args.sum_grad + first + column);  // or the block would wait a second time
  });
  const float scale = normalize(args.sum, x);
  for_chunks(width, [&](int c, int column) {
    if (!NARROW) load(out_grad + column, grad);
    if (args.partials) partials.add(row == blockIdx.x, column, grad, x[c]);
    apply_weight(args.sum, column, grad);
    ZOO_UNROLL
    for (int i = 0; i < N; i++) total += grad[i], along += grad[i] * x[c][i];
  });
  const float shift = args.sum.norm == NORM_LAYER ? block_reduce(total, Add{}) / width : 0;
  const float slope = block_reduce(along, Add{}) / width;
  for_chunks(width, [&](int c, int column) {
    if (!NARROW) load(out_grad + column, grad), apply_weight(args.sum, column, grad);
    ZOO_UNROLL
    for (int i = 0; i < N; i++) grad[i] = (grad[i] - shift - x[c][i] * slope) * scale;
    pass_on(args, row, column, grad);
  });
}

ZOO_KERNEL(residual_norm_grad, THREADS, 1024 / THREADS, ResidualNormGradArgs) {
  const int width = args.sum.width;
  Partials partials{args.partials ? args.partials + blockIdx.x * args.sum.width * 2 : nullptr, width};
  for (i64 row = blockIdx.x; row < args.sum.rows; row += gridDim.x) {
    if (args.out_grad) {
      through_norm(args, row, partials);
      continue;
    }
    for (int column = threadIdx.x * N; column < width; column += THREADS * N) {
      float grad[N] = {};
      pass_on(args, row, column, grad);
    }
  }
  if (NARROW && args.partials) for_chunks(width, [&](int, int column) { partials.write(column); });
}
