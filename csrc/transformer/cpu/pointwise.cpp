// RoPE and the activations for training, each with its gradient.
#include "functions.h"
#include "worker.h"

namespace zoo {
namespace {

template <class T>
void activate_row(const ActivateArgs args, i64 row) {
  for (i64 i = 0, left = args.width; left > 0; i += LANES, left -= LANES) {
    const i64 at = row * args.width + i;
    const auto biased = [&](const void* data, const void* bias) __attribute__((always_inline)) {
      const Vec x = load((const T*)data + at, left);
      return bias ? x + load_as(args.bias_dtype, bias, i, left) : x;
    };
    const Vec up = biased(args.up, args.up_bias), x = args.gate ? biased(args.gate, args.gate_bias) : up;
    if (!args.out_grad) {
      const Vec y = activate(args.activation, x);
      store((T*)args.out + at, args.gate ? y * up : y, left);
      continue;
    }
    const Vec grad = load((const T*)args.out_grad + at, left), through = grad * activation_slope(args.activation, x);
    if (args.gate) store((T*)args.gate_grad + at, through * up, left);
    store((T*)args.up_grad + at, args.gate ? grad * activate(args.activation, x) : through, left);
  }
}

template <class T>
void rotate_row(const RopeArgs args, i64 row) {
  const i64 half = args.head_dim / 2;
  const float* table = args.table + row * args.head_dim;
  for (i64 head = 0; head < args.heads; head++) {
    const T* x = (const T*)args.input.data + row * args.input.row_stride + head * args.input.head_stride;
    T* out = (T*)args.out + (row * args.heads + head) * args.head_dim;
    for (i64 i = 0, left = half; left > 0; i += LANES, left -= LANES) {
      const Vec cos = load(table + i, left), sin = load(table + half + i, left) * (args.inverse ? -1.0f : 1.0f);
      const Vec low = load(x + i, left), high = load(x + half + i, left);
      store(out + i, low * cos - high * sin, left);
      store(out + half + i, high * cos + low * sin, left);
    }
  }
}

}  // namespace

void run(const ActivateArgs& args, const Worker& worker) {
  with_type(args.dtype,
            [&](auto type) { worker.balance(args.rows, [&](i64 row) { activate_row<decltype(type)>(args, row); }); });
}

void run(const RopeArgs& args, const Worker& worker) {
  const Range rows = worker.share(args.rows);
  with_type(args.dtype, [&](auto type) {
    for (i64 row = rows.begin; row < rows.end; row++) rotate_row<decltype(type)>(args, row);
  });
}

}  // namespace zoo
