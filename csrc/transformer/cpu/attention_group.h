// The queries that share one head of keys and values, and so one pass over its memory.
#pragma once

#include "cache.h"
#include "worker.h"

namespace zoo {

// For small numbers. Many processors take three times as long to divide 64 bits.
ZOO_INLINE i64 quotient(i64 a, i64 b) { return uint32_t(a) / uint32_t(b); }

// Queries are numbered through the group's heads, token after token.
template <class T>
struct Group {
  const AttentionArgs& args;
  const i64 index;  // through the heads, sequence after sequence
  const CacheState& state = *args.cache.state;
  const i64 dim = args.cache.head_dim, heads = quotient(args.heads, args.cache.kv_heads);
  const i64 sequence = quotient(index, args.cache.kv_heads), kv_head = index - sequence * args.cache.kv_heads;
  const T* keys = (const T*)state.data + cache_offset(args.cache, KEYS, sequence, kv_head);
  const T* values = (const T*)state.data + cache_offset(args.cache, VALUES, sequence, kv_head);
  const int* positions = state.key_positions ? state.key_positions + sequence * state.capacity : nullptr;

  struct Query {
    i64 head, row;  // `row` counts elements, in the queries and in the result
    Range keys;     // that it sees, but for padding
  };

  Query query(i64 number) const {
    const i64 token = quotient(number, heads), head = (kv_head - token) * heads + number;
    return {head, ((sequence * args.tokens + token) * args.heads + head) * dim, keys_of(args, token)};
  }

  static Range keys_of(const AttentionArgs& args, i64 token) {
    const i64 end = args.cache.state->past + (args.sees_past ? 0 : token + 1);
    return {args.window ? std::max<i64>(0, end - args.window) : 0, end};
  }

  // A head's rows lie too far apart for the processor to foresee them.
  ZOO_INLINE void fetch_later_row(const void* rows, i64 row) const {
    constexpr i64 TOKENS_AHEAD = 8;
    const uintptr_t later = uintptr_t(rows) + (row + TOKENS_AHEAD * args.heads * dim) * sizeof(T);
    for (i64 byte = 0; args.tokens > TOKENS_AHEAD && byte < i64(dim * sizeof(T)); byte += CACHE_LINE)
      prefetch(later + byte);
  }

  i64 position(i64 key) const { return positions ? positions[key] : key; }

  Range without_leading_padding(Range range) const {
    while (range.begin < range.end && position(range.begin) < 0) range.begin++;
    return range;
  }

  bool has_padding(i64 first, i64 count) const {
    return position(first) < 0 || position(first + count - 1) - position(first) != count - 1;
  }

  float slope(i64 head) const { return args.slopes ? args.slopes[head] : 0; }

  // ALiBi counts from here, near the query: softmax ignores the shift, and the sum keeps its precision.
  i64 origin(const Query& query) const { return position(query.keys.end - 1); }

  float learned_bias(i64 head, i64 distance) const {
    const i64 bucket = args.buckets[std::clamp<i64>(distance, 0, args.reach - 1)];
    return load((const T*)args.bucket_bias + bucket * args.bucket_stride + head, 1)[0];
  }
};

// What a query makes of some of its keys: sums of exp(score - peak), times the values and alone.
struct Attended {
  const float* weighted;  // [dim]
  float peak, total;
};

}  // namespace zoo
