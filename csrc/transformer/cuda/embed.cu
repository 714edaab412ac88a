// Table lookup + residual. Grid: x over rows.
#include "common.cuh"

constexpr int N = ZOO_N, THREADS = 256;

ZOO_KERNEL(embed, THREADS, 4, EmbedArgs) {
  const i64 id = args.ids[blockIdx.x] - args.first;
  for (int k = threadIdx.x * N; k < args.width; k += THREADS * N) {
    const i64 at = blockIdx.x * args.width + k;
    float x[N] = {};
    if (id >= 0 && id < args.count) load((const ZOO_T*)args.table + id * args.width + k, x);
    add_optional<float>(args.residual, at, x);
    store(args.out + at, x);
  }
}
