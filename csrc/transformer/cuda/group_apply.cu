// GroupNorm's last pass, which writes the result or the input's gradient.
#include "group_tile.cuh"

ZOO_KERNEL(group_apply, THREADS, BLOCKS, GroupNormArgs) {
  const Tile tile = Tile::own(args);
  if (!tile.is_inside()) return;
  const Affine affine(tile);
  const auto slope = Pack<float, N>::optional(BACKWARD ? tile.sample.grads(GROUP_SLOPE) : nullptr, tile.channel);
  const auto level = Pack<float, N>::optional(BACKWARD ? tile.sample.grads(GROUP_LEVEL) : nullptr, tile.channel);
  tile.for_pixels([&](i64 at, const auto& x, const auto& out_grad) {
    Values out;
    ZOO_UNROLL
    for (int i = 0; i < N; i++) {
      const float centred = x[i] - affine.centre[i], y = affine(i, centred);
      const float grad = affine.before_silu(args.silu, i, centred, out_grad[i]);
      out[i] = BACKWARD ? grad * affine.gain[i] + (centred * slope[i] + level[i]) : args.silu ? y * fast_sigmoid(y) : y;
    }
    store((T*)args.out + at, out);
  });
}
