// What follows a projection, for the two ops that have one.
//
// Features are handled in pairs that the epilogue needs together: up and gate, the two that RoPE rotates,
// or else a feature of the first half and its like in the second.
#pragma once

#include "activations.cuh"
#include "cache.cuh"

struct Feature {
  const Projection* projection;
  int index;

  template <class T>
  ZOO_DEVICE const T* weights(i64 width) const {
    return (const T*)projection->weight + index * width;
  }
};

struct Pair {
  Feature first, second;
  bool has_second;  // false for one that is left over, whose `second` repeats `first`
};

ZOO_DEVICE Pair pair_of(const Projection& projection, int start, int offset, int half, int count) {
  const int partner = offset + half;
  return {{&projection, start + offset}, {&projection, start + (partner < count ? partner : offset)}, partner < count};
}

template <class T, int N>
ZOO_DEVICE void add_biases(const Pair& pair, float (&first)[N], float (&second)[N]) {
  add_optional<T>(pair.first.projection->bias, pair.first.index, first);
  add_optional<T>(pair.second.projection->bias, pair.second.index, second);
}

// Bias, (gated) activation and residual. Without a gate, the second half starts at a multiple of RUN.
template <class T, class Out, int RUN = 1>
struct LinearOutputs {
  using Args = LinearArgs;
  const Args& args;

  ZOO_DEVICE const Coding& coding() const { return args.up.coding; }

  ZOO_DEVICE int pairs() const {
    const int features = args.up.features;
    return args.gate.weight ? features : min(features, ceil_div(features, 2 * RUN) * RUN);
  }

  ZOO_DEVICE Pair pair(int index) const {
    if (args.gate.weight) return {{&args.up, index}, {&args.gate, index}, true};
    return pair_of(args.up, 0, index, pairs(), args.up.features);
  }

  // Takes the products of N consecutive pairs for one row.
  template <int N>
  ZOO_DEVICE void finish(int index, int row, float (&first)[N], float (&second)[N]) const {
    const Pair features = pair(index);
    add_biases<T>(features, first, second);
    ZOO_UNROLL
    for (int i = 0; i < N; i++) {
      second[i] = activate(args.activation, second[i]);
      first[i] = args.gate.weight ? first[i] * second[i] : activate(args.activation, first[i]);
    }
    write(row, features.first.index, first);
    if (!args.gate.weight && features.has_second) write(row, features.second.index, second);
  }

  template <int N>
  ZOO_DEVICE void write(int row, int feature, float (&y)[N]) const {
    const i64 at = row * args.up.features + feature;
    ZOO_UNROLL
    for (int i = 0; i < N; i++) y[i] = capped(y[i] * float(args.scale), args.cap);
    add_optional<float>(args.residual, at, y);
    store((Out*)args.out + at, y);
  }
};

// Bias, RoPE and cache write. Heads are numbered through the queries, then the keys, then the values.
template <class T, class Out, int = 1>
struct QkvOutputs {
  using Args = QkvArgs;
  const Args& args;
  const int dim = args.cache.head_dim, half = ceil_div(dim, 2);
  const int first_key = args.query.count, first_value = first_key + args.key.count;

  ZOO_DEVICE const Coding& coding() const { return args.query.projection.coding; }
  ZOO_DEVICE int pairs() const { return (first_value + int(args.value.count)) * half; }

  ZOO_DEVICE int within_kind(int head) const {
    return head - (head < first_key ? 0 : head < first_value ? first_key : first_value);
  }

  ZOO_DEVICE Pair pair(int index) const {
    const int head = index / half;
    const Heads& heads = head < first_key ? args.query : head < first_value ? args.key : args.value;
    const int run = head < first_key ? args.query_run : 1, own = within_kind(head);
    const int start = heads.first + own / run * heads.stride + own % run * dim;
    return pair_of(heads.projection, start, index % half, half, dim);
  }

  template <int N>
  ZOO_DEVICE void finish(int index, int row, float (&low)[N], float (&high)[N]) const {
    const int head = index / half, offset = index % half;
    const int tokens = int(args.input.rows) / int(args.cache.batch), sequence = row / tokens;
    const Pair features = pair(index);
    add_biases<T>(features, low, high);
    if (args.rope && head < first_value) {
      const float* angles = args.rope + i64(row) * dim + offset;
      const auto cos = Pack<float, N>::load(angles), sin = Pack<float, N>::load(angles + half);
      ZOO_UNROLL
      for (int i = 0; i < N; i++) {
        const float rotated = low[i] * cos[i] - high[i] * sin[i];
        high[i] = high[i] * cos[i] + low[i] * sin[i];
        low[i] = rotated;
      }
    }
    T* to = (T*)args.out + (i64(row) * first_key + min(head, first_key)) * dim;
    if (head >= first_key) {
      if (sequence >= args.cache.state->sequences) return;  // a row that only fills up a graph's batch
      to = cache_matrix<T>(args.cache, head < first_value ? KEYS : VALUES, sequence, within_kind(head)) +
           (args.cache.state->past + row % tokens) * dim;
    }
    store(to + offset, low);
    if (features.has_second) store(to + half + offset, high);
  }
};
