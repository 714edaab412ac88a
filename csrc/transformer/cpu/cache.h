// Where keys and values lie in the cache.
#pragma once

#include "../ops.h"

namespace zoo {

enum CacheHalf { KEYS, VALUES };

// The element at which one head's [capacity, head_dim] matrix starts.
inline i64 cache_offset(const CacheLayer& cache, CacheHalf half, i64 sequence, i64 head) {
  const i64 matrix = (half * cache.state->sequences + sequence) * cache.kv_heads + head;
  return cache.layer * cache.state->layer_stride + matrix * cache.state->capacity * cache.head_dim;
}

}  // namespace zoo
