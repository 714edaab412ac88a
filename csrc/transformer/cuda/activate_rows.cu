// Bias + (gated) activation, or its gradients. Grid: x over the tiles of each row in turn.
#include "activations.cuh"

using T = ZOO_T;
constexpr int N = ZOO_N, THREADS = ZOO_THREADS, ACTIVATION = ZOO_ACTIVATION;
constexpr bool GATED = ZOO_GATED;

ZOO_KERNEL(activate_rows, THREADS, 1024 / THREADS, ActivateArgs) {
  const unsigned tiles = ceil_div(args.width, THREADS * N);
  const int column = (blockIdx.x % tiles * THREADS + threadIdx.x) * N;
  if (column >= args.width) return;
  const i64 at = blockIdx.x / tiles * args.width + column;
  const auto grad = Pack<T, N>::optional(args.out_grad, at);
  float up[N], gate[N];
  load((const T*)args.up + at, up);
  if (GATED) load((const T*)args.gate + at, gate);
  add_optional<ZOO_BIAS>(args.up_bias, column, up);
  if (GATED) add_optional<ZOO_BIAS>(args.gate_bias, column, gate);

  if (!args.out_grad) {
    ZOO_UNROLL
    for (int i = 0; i < N; i++) up[i] = GATED ? activate(ACTIVATION, gate[i]) * up[i] : activate(ACTIVATION, up[i]);
    return store((T*)args.out + at, up);
  }
  ZOO_UNROLL
  for (int i = 0; i < N; i++) {
    const float x = GATED ? gate[i] : up[i], through = grad[i] * activation_slope(ACTIVATION, x);
    gate[i] = through * up[i];
    up[i] = GATED ? grad[i] * activate(ACTIVATION, x) : through;
  }
  store((T*)args.up_grad + at, up);
  if (GATED) store((T*)args.gate_grad + at, gate);
}
