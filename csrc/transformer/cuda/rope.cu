// RoPE, or its inverse, which is its gradient. Grid: x over groups of rows, one row a warp.
#include "common.cuh"

using T = ZOO_T;
constexpr int N = ZOO_N, THREADS = ZOO_THREADS;

ZOO_KERNEL(rope, THREADS, 1024 / THREADS, RopeArgs) {
  const i64 row = i64(blockIdx.x) * (THREADS / WARP) + warp_index();
  if (row >= args.rows) return;
  const int half = args.head_dim / 2, pairs = args.heads * half;
  const float sign = args.inverse ? -1 : 1;
  for (int pair = lane_index() * N; pair < pairs; pair += WARP * N) {
    const int head = pair / half, offset = pair % half;
    const T* from = (const T*)args.input.data + row * args.input.row_stride + head * args.input.head_stride + offset;
    const float* angles = args.table + row * args.head_dim + offset;
    const auto low = Pack<T, N>::load(from), high = Pack<T, N>::load(from + half);
    const auto cos = Pack<float, N>::load(angles), sin = Pack<float, N>::load(angles + half);
    float new_low[N], new_high[N];
    ZOO_UNROLL
    for (int i = 0; i < N; i++) {
      new_low[i] = low[i] * cos[i] - high[i] * (sign * sin[i]);
      new_high[i] = high[i] * cos[i] + low[i] * (sign * sin[i]);
    }
    T* to = (T*)args.out + (row * args.heads + head) * args.head_dim + offset;
    store(to, new_low);
    store(to + half, new_high);
  }
}
