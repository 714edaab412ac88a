// Attention over the cache, with grouped heads, padding, ALiBi or a learned bias, a cap and a sliding window.
// Keys are taken block by block under a running softmax, so memory does not grow with the length.
#include <cfloat>

#include "cache.h"
#include "functions.h"
#include "running_softmax.h"
#include "worker.h"

namespace zoo {
namespace {

constexpr i64 MAX_SINGLE_QUERIES = 3;
constexpr i64 SINGLE_KEY_BLOCK = 256;
constexpr i64 KEY_PREFETCH_BYTES = 2048;
constexpr i64 PANEL_KEY_BLOCK = 48;

// One query head of one sequence.
template <class T>
struct Head {
  const AttentionArgs& args;
  const i64 sequence, head;
  const CacheState& state = *args.cache.state;
  const i64 dim = args.cache.head_dim;
  const i64 kv_head = head / (args.heads / args.cache.kv_heads);
  const T* keys = (const T*)state.data + cache_offset(args.cache, KEYS, sequence, kv_head);
  const T* values = (const T*)state.data + cache_offset(args.cache, VALUES, sequence, kv_head);
  const int* positions = state.key_positions ? state.key_positions + sequence * state.capacity : nullptr;
  const float slope = args.slopes ? args.slopes[head] : 0;

  i64 row(i64 token) const { return ((sequence * args.tokens + token) * args.heads + head) * dim; }
  i64 first_key(i64 token) const { return args.window ? std::max<i64>(0, end_key(token) - args.window) : 0; }
  i64 end_key(i64 token) const { return state.past + (args.sees_past ? 0 : token + 1); }
  i64 position(i64 key) const { return positions ? positions[key] : key; }

  // ALiBi counts from `origin`, near the query: softmax ignores the shift, and the sum keeps its precision.
  float bias(i64 key, i64 origin) const { return position(key) < 0 ? -INFINITY : slope * (position(key) - origin); }

  float learned_bias(i64 distance) const {
    if (!args.bucket_bias) return 0;
    const i64 bucket = args.buckets[std::clamp<i64>(distance, 0, args.reach - 1)];
    return load((const T*)args.bucket_bias + bucket * args.bucket_stride + head, 1)[0];
  }

  template <class Operand>
  void read_query(i64 token, Operand* to, i64 padded) const {
    convert((const T*)args.query + row(token), to, dim);
    std::fill(to + dim, to + padded, Operand{});
  }

  void write(i64 token, const float* weighted, float total) const {
    for (i64 d = 0; d < dim; d += LANES) {
      const Vec y = total != 0 ? load(weighted + d) * (1 / total) : blind_result(d);
      store((T*)args.out + row(token) + d, y, dim - d);
    }
  }

  Vec blind_result(i64 d) const {
    if (!args.average_when_blind) return Vec{};
    const i64 count = end_key(args.tokens - 1);
    Vec total{};
    for (i64 key = 0; key < count; key++) total += load(values + key * dim + d, dim - d);
    return total / float(count);
  }
};

// weighted = weighted * decay + weights . values
template <class T>
void add_values(const T* values, i64 count, i64 dim, const float* weights, float decay, float* weighted) {
  constexpr i64 VECS = 4;
  i64 d = 0;
  for (; d + VECS * LANES <= dim; d += VECS * LANES) {
    Vec totals[VECS];
    ZOO_UNROLL
    for (i64 v = 0; v < VECS; v++) totals[v] = load(weighted + d + v * LANES) * decay;
    for (i64 key = 0; key < count; key++) {
      const T* from = values + key * dim + d;
      ZOO_UNROLL
      for (i64 byte = 0; byte < i64(VECS * LANES * sizeof(T)); byte += CACHE_LINE) {
        prefetch(uintptr_t(from) + KEY_PREFETCH_BYTES + byte);
      }
      ZOO_UNROLL
      for (i64 v = 0; v < VECS; v++) totals[v] += weights[key] * load(from + v * LANES);
    }
    ZOO_UNROLL
    for (i64 v = 0; v < VECS; v++) store(weighted + d + v * LANES, totals[v]);
  }
  for (; d < dim; d += LANES) {
    Vec total = load(weighted + d) * decay;
    for (i64 key = 0; key < count; key++) total += weights[key] * load(values + key * dim + d, dim - d);
    store(weighted + d, total);
  }
}

// One query, with lanes along the head's dimension.
template <class Math>
void attend_single(const Head<typename Math::Stored>& head, i64 token, const Worker& worker) {
  const i64 dim = head.dim, padded = padded_length<Math>(dim);
  float* weighted = worker.scratch(2 * padded);
  auto* query = (typename Math::Operand*)(weighted + padded);
  head.read_query(token, query, padded);
  std::fill_n(weighted, padded, 0.0f);

  alignas(CACHE_LINE) float scores[SINGLE_KEY_BLOCK];
  const i64 end = head.end_key(token), origin = head.position(end - 1);
  const float scale = head.args.scale;
  float peak = -FLT_MAX, total = 0;
  for (i64 first = head.first_key(token); first < end; first += SINGLE_KEY_BLOCK) {
    const i64 count = std::min(SINGLE_KEY_BLOCK, end - first);
    // The loops fetch ahead of themselves, but not their own first lines.
    for (const auto* data : {head.keys, head.values}) prefetch(data + first * dim, KEY_PREFETCH_BYTES);
    dots<Math>(head.keys + first * dim, count, dim, query, 1, scores, 0);
    for (i64 k = 0; k < count; k++) scores[k] *= scale;
    for (i64 k = 0; head.args.cap && k < count; k += LANES) {
      store(scores + k, capped(load(scores + k, count - k), head.args.cap));
    }
    if (head.positions || head.slope != 0) {
      for (i64 k = 0; k < count; k++) scores[k] += head.bias(first + k, origin);
    }
    for (i64 k = 0; head.args.bucket_bias && k < count; k++) scores[k] += head.learned_bias(end - 1 - first - k);
    std::fill(scores + count, scores + round_up(count, LANES), -INFINITY);

    Vec peaks = splat(peak), totals{};
    for (i64 k = 0; k < count; k += LANES) peaks = max(load(scores + k), peaks);
    const float new_peak = largest(peaks), decay = exp(splat(peak - new_peak))[0];
    for (i64 k = 0; k < count; k += LANES) {
      const Vec weights = exp(load(scores + k) - new_peak);
      store(scores + k, weights);
      totals += weights;
    }
    peak = new_peak;
    total = total * decay + sum(totals);
    add_values(head.values + first * dim, count, dim, scores, decay, weighted);
  }
  head.write(token, weighted, total);
}

// The cache's values as units along the keys: in place where they are floats already.
template <class Math>
Units value_units(const typename Math::Stored* values, i64 count, i64 dim, float* spare) {
  if constexpr (std::is_same_v<typename Math::Stored, float>) return {values, dim, count, 1, dim};
  return pack_values<Math>(values, dim, count, dim, spare, round_up(dim, LANES));
}

// Scales and caps a panel's products with `count` keys, and adds the learned bias. Query 0 lies `ahead` of key 0.
template <class T>
void shape_scores(const Head<T>& head, Across* scores, i64 count, i64 tokens, i64 ahead) {
  float biases[PANEL_KEY_BLOCK + PANEL_TOKENS];
  for (i64 i = 0; i < count + PANEL_TOKENS; i++) biases[i] = head.learned_bias(ahead - count + i);
  for (i64 k = 0; k < count; k++) {
    for (i64 t = 0; t < tokens; t += LANES) {
      float* at = (float*)&scores[k] + t;
      const Vec score = load(at) * float(head.args.scale);
      store(at, (head.args.cap ? capped(score, head.args.cap) : score) + load(biases + count - k + t));
    }
  }
}

// Up to PANEL_TOKENS queries, one a lane, so that the softmax needs no sum across lanes.
template <class Math>
void attend_panel(const Head<typename Math::Stored>& head, i64 first_token, const Worker& worker) {
  const i64 dim = head.dim, padded = padded_length<Math>(dim);
  const i64 tokens = std::min(PANEL_TOKENS, head.args.tokens - first_token);
  const i64 spare_floats = std::max(PANEL_KEY_BLOCK, PANEL_TOKENS) * padded;
  float* spare = worker.scratch(spare_floats + 2 * padded * PANEL_TOKENS);
  Across *queries = (Across*)(spare + spare_floats), *weighted = queries + padded;
  pack_panel<Math>(tokens, dim, spare, queries, [&](i64 t, auto* to) { head.read_query(first_token + t, to, padded); });
  std::fill_n(weighted, padded, Across{});

  Across scores[PANEL_KEY_BLOCK];
  RunningSoftmax softmax;
  const i64 end = head.end_key(first_token + tokens - 1), origin = head.position(end - 1);
  const uint32_t window = head.args.window ? head.args.window : INT32_MAX;
  const bool is_shaped = head.args.cap || head.args.bucket_bias;
  const float scale = is_shaped ? 1 : head.args.scale;
  for (i64 first = head.first_key(first_token); first < end; first += PANEL_KEY_BLOCK) {
    const i64 count = std::min(PANEL_KEY_BLOCK, end - first);
    outer<Math>(as_units<Math>(head.keys + first * dim, count, dim, spare), queries, tokens, scores,
                head.values + first * dim);
    const i64 ahead = head.state.past + first_token - first;
    if (is_shaped) shape_scores(head, scores, count, tokens, ahead);
    float biases[PANEL_KEY_BLOCK];
    for (i64 k = 0; k < count; k++) biases[k] = head.bias(first + k, origin);

    // How far each query lies past the key. Unsigned, so one comparison also hides future keys.
    const Bits distance = (Bits)lane_indices() + uint32_t(ahead);
    softmax.weigh<Math>(scores, count, tokens, weighted, dim, [=, &biases](Vec product, i64 k, i64 v) {
      return distance + uint32_t(v * LANES - k) < window ? product * scale + biases[k] : splat(-INFINITY);
    });
    outer<Math, true>(value_units<Math>(head.values + first * dim, count, dim, spare), scores, tokens, weighted);
  }
  unpack_panel(weighted, dim, tokens, spare, padded);
  for (i64 t = 0; t < tokens; t++) head.write(first_token + t, spare + t * padded, softmax.total_of(t));
}

template <class Math>
void attend(const AttentionArgs& args, const Worker& worker) {
  const i64 heads = args.cache.batch * args.heads;
  const auto head_at = [&](i64 i) { return Head<typename Math::Stored>{args, i / args.heads, i % args.heads}; };
  if (args.tokens <= MAX_SINGLE_QUERIES) {
    const auto [begin, end] = worker.share(heads * args.tokens);
    for (i64 i = begin; i < end; i++) attend_single<Math>(head_at(i / args.tokens), i % args.tokens, worker);
    return;
  }
  // Later panels see more keys, so they are dealt out in turn, and each head starts with another thread.
  const i64 panels = ceil_div(args.tokens, PANEL_TOKENS);
  for (i64 i = 0; i < heads; i++) {
    for (i64 p = (worker.index + i) % worker.team_size; p < panels; p += worker.team_size) {
      attend_panel<Math>(head_at(i), p * PANEL_TOKENS, worker);
    }
  }
}

}  // namespace

void run(const AttentionArgs& args, const Worker& worker) {
  with_math(args.dtype, args.cache.head_dim, [&](auto math) { attend<decltype(math)>(args, worker); });
}

}  // namespace zoo
