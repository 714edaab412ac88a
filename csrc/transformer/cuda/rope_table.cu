// Cosines and sines for each position, once for all layers. Grid: x over rows.
#include "common.cuh"

constexpr int THREADS = 64;

ZOO_KERNEL(rope_table, THREADS, 8, RopeTableArgs) {
  float* out = args.out + blockIdx.x * args.pairs * 2;
  for (int i = threadIdx.x; i < args.pairs; i += THREADS) {
    float sine, cosine;
    sincosf(float(args.positions[blockIdx.x]) * args.frequencies[i], &sine, &cosine);
    out[i] = cosine * float(args.scale);
    out[args.pairs + i] = sine * float(args.scale);
  }
}
