// The gated projection of the chosen experts, a warp to a feature. Grid: x over features, y over groups.
#include "activations.cuh"
#include "experts.cuh"

static_assert(SPLIT == 1, "a warp has the whole sum");

ZOO_KERNEL(experts_up, THREADS, ROWS > 1 ? 1 : 3, ExpertsArgs) {
  const int feature = blockIdx.x * WARPS + warp_index(), features = args.features;
  if (feature >= features) return;
  multiply_group<true>(args, blockIdx.y, feature, features + feature, [&](int slot, float gate, float up) {
    const float y[1] = {activate(args.activation, gate) * up};
    store((T*)args.out + i64(slot) * features + feature, y);
  });
}
