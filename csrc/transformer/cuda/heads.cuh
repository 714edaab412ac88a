// A call's query heads and its key heads in the cache, numbered in that order.
#pragma once

#include "block.cuh"
#include "cache.cuh"

using T = ZOO_T;

ZOO_DEVICE bool is_filler(const RotateArgs& args, int row) { return row / args.tokens >= args.cache.state->sequences; }

ZOO_DEVICE T* head_of(const RotateArgs& args, int row, int head) {
  const CacheLayer& cache = args.cache;
  if (head < args.heads) return (T*)args.query + (row * args.heads + head) * cache.head_dim;
  return cache_matrix<T>(cache, KEYS, row / args.tokens, head - args.heads) +
         (cache.state->past + row % args.tokens) * cache.head_dim;
}

ZOO_DEVICE float element(const void* data, int index) { return Pack<T, 1>::load((const T*)data + index)[0]; }

// This lane's part of the squares about `centre`.
ZOO_DEVICE float lane_squares(const T* x, int dim, float centre) {
  float total = 0;
  for (int i = lane_index(); i < dim; i += WARP) total += (element(x, i) - centre) * (element(x, i) - centre);
  return total;
}
