// Reductions over a whole block, through one float of shared memory a warp.
#pragma once

#include "common.cuh"

constexpr int THREADS = ZOO_THREADS, WARPS = THREADS / WARP;
static_assert((WARPS & (WARPS - 1)) == 0, "the warps' results are reduced by shuffles");

// Leaves one value a warp in shared memory.
ZOO_DEVICE const float* gather(float x) {
  __syncthreads();  // the last values have been read
  if (lane_index() == 0) shared_memory()[warp_index()] = x;
  __syncthreads();
  return shared_memory();
}

// Every thread gets the same result, so the block branches as one on it.
template <class Combine>
ZOO_DEVICE float block_reduce(float x, Combine combine) {
  return warp_reduce<WARPS>(gather(warp_reduce(x, combine))[lane_index() % WARPS], combine);
}
