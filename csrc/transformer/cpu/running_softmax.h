// Attention for a panel of queries, a block of keys at a time. A query has a lane, so no sum runs across lanes.
#pragma once

#include <cfloat>

#include "products.h"

namespace zoo {

// exp of x <= 0, good to two float roundings, in two thirds of the general one's steps. Gives 0 below -87.7.
ZOO_INLINE Vec exp_of_negative(Vec x) {
  constexpr float LOG2_E = 1.44269504f, ROUNDER = 0x1.8p23f + 127;  // leaves a float's exponent in the low bits
  x = max(splat(-88.0f), x);                                        // in this order a NaN stays
  const Vec shifted = x * LOG2_E + ROUNDER, r = x * LOG2_E - (shifted - ROUNDER);
  Vec series = splat(0.00132647271f);  // the closest polynomial to 2^r
  ZOO_UNROLL
  for (float coefficient : {0.00967151265f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f})
    series = series * r + coefficient;
  return series * (Vec)((Bits)shifted << 23);
}

// Rows of values as units along the keys: [key / DEPTH][stride].
template <class Math>
Units pack_values(const typename Math::Stored* values, i64 row_stride, i64 count, i64 dim, float* to, i64 stride) {
  const i64 depth = ceil_div(count, Math::DEPTH);
  for (i64 k = 0; k < depth; k++) {
    for (i64 d = 0; d < dim; d += LANES) {
      Vec parts[Math::DEPTH];
      for (i64 i = 0, key = k * Math::DEPTH; i < Math::DEPTH; i++, key++) {
        parts[i] = key < count ? load(values + key * row_stride + d, dim - d) : Vec{};
      }
      store(to + k * stride + d, Math::pack(parts));
    }
  }
  return {to, dim, depth, 1, stride};
}

struct RunningSoftmax {
  Across peak, total{};

  RunningSoftmax() { std::fill_n(peak.v, PANEL_VECS, splat(-FLT_MAX)); }

  // Turns a block's products into units of weights, and shrinks `weighted`, the sum so far, to match them.
  // `score(product, key, v)` scales, biases and masks one vector.
  template <class Math, class Score>
  void weigh(Across* scores, i64 count, i64 tokens, Across* weighted, i64 dim, Score score) {
    for (i64 v = 0; v < ceil_div(tokens, LANES); v++) {
      Vec new_peak = peak.v[v], other = new_peak, added{};
#pragma GCC unroll 2
      for (i64 k = 0; k < count; k++) {
        scores[k].v[v] = score(scores[k].v[v], k, v);
        new_peak = max(scores[k].v[v], std::exchange(other, new_peak));  // two chains, as one would wait for itself
      }
      new_peak = max(new_peak, other);
      for (i64 k = 0; k < count; k += Math::DEPTH) {
        Vec weights[Math::DEPTH];
        ZOO_UNROLL
        for (i64 i = 0; i < Math::DEPTH; i++) {
          weights[i] = k + i < count ? exp_of_negative(scores[k + i].v[v] - new_peak) : Vec{};
          added += weights[i];
        }
        scores[k / Math::DEPTH].v[v] = Math::pack(weights);
      }
      const Vec decay = exp_of_negative(peak.v[v] - new_peak);
      for (i64 d = 0; d < dim; d++) weighted[d].v[v] *= decay;
      peak.v[v] = new_peak;
      total.v[v] = total.v[v] * decay + added;
    }
  }

  float peak_of(i64 token) const { return peak.v[token / LANES][token % LANES]; }
  float total_of(i64 token) const { return total.v[token / LANES][token % LANES]; }
};

}  // namespace zoo
