// What the two attention kernels share: which keys a query sees, how they are split, and the final write.
#pragma once

#include "cache.cuh"

constexpr int THREADS = 128;
constexpr int MIN_SPLIT_KEYS = 32;
constexpr float LOWEST = -3e38f;  // a finite stand-in for "no score yet", so that differences are never NaN

// A softmax over some of the keys is these two numbers, followed by head_dim weighted values.
enum PartialField { PEAK, TOTAL, WEIGHTED };

struct Query {
  const AttentionArgs& args;
  const int row;
  const CacheState& state = *args.cache.state;
  const int dim = args.cache.head_dim, group = int(args.heads) / int(args.cache.kv_heads);
  const int sequence = row / int(args.tokens);
  const bool is_filler = sequence >= state.sequences;  // it only fills up a graph's batch, and sees no key
  const int end_key = is_filler ? 0 : int(state.past) + (args.sees_past ? 0 : row % int(args.tokens) + 1);
  const int first_key = args.window ? max(0, end_key - int(args.window)) : 0;
  // The grid is fixed in a graph, so the length decides how many of the splits have work.
  const int split_keys = max(MIN_SPLIT_KEYS, ceil_div(end_key - first_key, args.splits));
  const int busy_splits = ceil_div(end_key - first_key, split_keys);

  ZOO_DEVICE float* partial(int head, int split) const {
    return args.partials + ((row * args.heads + head) * args.splits + split) * (WEIGHTED + dim);
  }

  template <class T>
  ZOO_DEVICE float learned_bias(int head, int key) const {
    const int bucket = args.buckets[min(max(end_key - 1 - key, 0), int(args.reach) - 1)];
    return Pack<T, 1>::load((const T*)args.bucket_bias + bucket * args.bucket_stride + head)[0];
  }

  template <class T>
  ZOO_DEVICE void write(int head, int d, float total, float weighted) const {
    float y[1] = {total != 0 ? weighted / total : 0};
    if (total == 0 && args.average_when_blind && !is_filler) {
      const T* values = cache_matrix<T>(args.cache, VALUES, sequence, head / group) + d;
      const i64 count = state.past + (args.sees_past ? 0 : args.tokens);
      for (i64 key = 0; key < count; key++) y[0] += Pack<T, 1>::load(values + key * dim)[0];
      y[0] /= count;
    }
    store((T*)args.out + (row * args.heads + head) * dim + d, y);
  }
};

struct Merged {
  float peak, total, weighted;
};

// Joins `count` partial softmaxes, `stride` floats apart, for one element of the head.
ZOO_DEVICE Merged merge_partials(const float* partials, int count, int stride, int d) {
  Merged merged{LOWEST, 0, 0};
#pragma unroll 8
  for (int i = 0; i < count; i++) merged.peak = fmaxf(merged.peak, partials[i * stride + PEAK]);
#pragma unroll 8
  for (int i = 0; i < count; i++) {
    const float* partial = partials + i * stride;
    const float factor = __expf(partial[PEAK] - merged.peak);
    merged.total += factor * partial[TOTAL];
    merged.weighted += factor * partial[WEIGHTED + d];
  }
  return merged;
}
