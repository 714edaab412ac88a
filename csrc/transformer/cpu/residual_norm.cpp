// Bias + dropout + residual + norm, and its gradients.
#include "dropout.h"
#include "norm.h"
#include "worker.h"

namespace zoo {
namespace {

// Fills `grad` with the gradient of the norm's input, and adds this row to the gradients of its weight and bias.
void norm_backward(const ResidualNormGradArgs& args, i64 row, float* partials, float* grad) {
  const Input input = args.sum;
  const i64 width = input.width;
  const float* x = (const float*)input.data + row * width;
  const auto [mean, scale] = measure(input, x);
  Vec totals{}, along{};
  for (i64 i = 0, left = width; left > 0; i += LANES, left -= LANES) {
    const Vec normed = (load(x + i, left) - mean) * scale;
    Vec g = load_as(args.out_dtype, args.out_grad, row * width + i, left);
    if (partials) {
      store(partials + i, load(partials + i, left) + g * normed, left);
      store(partials + width + i, load(partials + width + i, left) + g, left);
    }
    if (input.norm_weight) g *= load_as(input.norm_dtype, input.norm_weight, i, left);
    store(grad + i, g);
    totals += g, along += g * normed;
  }
  const float shift = input.norm == NORM_LAYER ? sum(totals) / width : 0, slope = sum(along) / width * scale;
  for (i64 i = 0, left = width; left > 0; i += LANES, left -= LANES) {
    store(grad + i, (load(grad + i) - shift - (load(x + i, left) - mean) * slope) * scale);
  }
}

}  // namespace

void run(const ResidualNormArgs& shared, const Worker& worker) {
  const ResidualNormArgs args = shared;  // a copy, which the stores below cannot alias
  const Range rows = worker.share(args.sum.rows);
  const i64 width = args.sum.width;
  for (i64 row = rows.begin; row < rows.end; row++) {
    const RowMask mask(args.dropout, row);
    for (i64 i = 0, left = width; args.branch && left > 0; i += LANES, left -= LANES) {
      Vec x = load_as(args.branch_dtype, args.branch, row * width + i, left);
      if (args.bias) x += load_as(args.bias_dtype, args.bias, i, left);
      x = mask.apply(x, i);
      if (args.residual) x += load(args.residual + row * width + i, left);
      store((float*)args.sum.data + row * width + i, x, left);
    }
    if (!args.out) continue;
    with_type(args.out_dtype,
              [&](auto type) { read_row(args.sum, row, (decltype(type)*)args.out + row * width, width); });
  }
}

void run(const ResidualNormGradArgs& shared, const Worker& worker) {
  const ResidualNormGradArgs args = shared;
  const i64 width = args.sum.width;
  float* const through_norm = worker.scratch(round_up(width, LANES));
  worker.balance(args.parts, [&](i64 part) {
    float* const partials = args.partials ? args.partials + part * 2 * width : nullptr;
    if (partials) std::fill_n(partials, 2 * width, 0.0f);
    const Range rows = split(args.sum.rows, args.parts, part);
    for (i64 row = rows.begin; row < rows.end; row++) {
      if (args.out_grad) norm_backward(args, row, partials, through_norm);
      const RowMask mask(args.dropout, row);
      for (i64 i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        Vec g = args.out_grad ? load(through_norm + i) : Vec{};
        if (args.sum_grad) g += load(args.sum_grad + row * width + i, left);
        if (args.residual_grad) store(args.residual_grad + row * width + i, g, left);
        if (args.branch_grad) store_as(args.branch_dtype, args.branch_grad, row * width + i, mask.apply(g, i), left);
      }
    }
  });
}

}  // namespace zoo
