// Product + bias + residual, rounded once.
#include "worker.h"

namespace zoo {
namespace {

template <class T, class Residual>
void add_rows(const BiasResidualArgs args, Range rows, const float* bias) {
  for (i64 row = rows.begin; row < rows.end; row++) {
    for (i64 i = 0, left = args.width; left > 0; i += LANES, left -= LANES) {
      const i64 at = row * args.width + i;
      Vec x = load((const T*)args.product + at, left) + load(bias + i);
      if (args.residual) x += load((const Residual*)args.residual + at, left);
      store((T*)args.out + at, x, left);
    }
  }
}

}  // namespace

void run(const BiasResidualArgs& args, const Worker& worker) {
  float* const bias = worker.scratch(round_up(args.width, LANES));
  for (i64 i = 0; i < args.width; i += LANES) {
    store(bias + i, args.bias ? load_as(args.bias_dtype, args.bias, i, args.width - i) : Vec{});
  }
  with_type(args.dtype, [&](auto type) {
    with_type(args.residual_dtype, [&](auto residual) {
      add_rows<decltype(type), decltype(residual)>(args, worker.share(args.rows), bias);
    });
  });
}

}  // namespace zoo
