// Moves a decode step on by one token, so that the next replay needs nothing from the host. One block.
#include "common.cuh"

constexpr int THREADS = 64;

ZOO_KERNEL(advance, THREADS, 8, AdvanceArgs) {
  for (int row = threadIdx.x; row < args.batch && row < args.cache->sequences; row += THREADS) args.positions[row]++;
  if (threadIdx.x == 0) args.cache->past++;
}
