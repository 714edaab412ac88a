// Where keys and values lie in the cache.
#pragma once

#include "common.cuh"

enum CacheHalf { KEYS, VALUES };

// One head's [capacity, head_dim] matrix.
template <class T>
ZOO_DEVICE T* cache_matrix(const CacheLayer& cache, CacheHalf half, int sequence, int head) {
  const CacheState& state = *cache.state;
  const i64 matrix = (half * state.sequences + sequence) * cache.kv_heads + head;
  return (T*)state.data + cache.layer * state.layer_stride + matrix * state.capacity * cache.head_dim;
}
