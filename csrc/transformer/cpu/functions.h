// Vector forms of exp and of the activations, good to about one float rounding.
#pragma once

#include "simd.h"

namespace zoo {

// Gives 0 below -87, and saturates above 88.
ZOO_INLINE Vec exp(Vec x) {
  const Vec clamped = x < -87.0f ? splat(-87.0f) : (x > 88.0f ? splat(88.0f) : x);
  // Adding 1.5 * 2^23 leaves the nearest integer in the low mantissa bits.
  const Vec shifted = clamped * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
  const Vec r = clamped - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
  Vec series = splat(1.0f / 720);
  for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + coefficient;
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.0f ? Vec{} : series * power;
}

ZOO_INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (1.0f + exp(-of)); }

// cap * tanh(x / cap). Near zero a series keeps the digits that the quotient would cancel.
ZOO_INLINE Vec capped(Vec x, float cap) {
  const Vec z = x / cap, square = z * z;
  Vec series = splat(62.0f / 2835);
  for (float coefficient : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = series * square + coefficient;
  return square < 0.09f ? x * series : cap - 2 * cap / (1.0f + exp(2.0f * z));
}

// The standard normal distribution function, from Abramowitz and Stegun's formula 7.1.26.
ZOO_INLINE Vec normal_cdf(Vec x) {
  const Vec z = max(x, -x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  Vec series = splat(1.061405429f);
  for (float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = series * t + coefficient;
  }
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

ZOO_INLINE Vec activate(i64 activation, Vec x) {
  switch (activation) {
    case ACT_RELU: return x < 0.0f ? Vec{} : x;
    case ACT_RELU2: return x < 0.0f ? Vec{} : x * x;
    case ACT_SILU: return times_sigmoid(x, x);
    case ACT_GELU: return x * normal_cdf(x);
    case ACT_GELU_TANH: return times_sigmoid(x, 1.59576912f * x * (1.0f + 0.044715f * x * x));
    case ACT_QUICK_GELU: return times_sigmoid(x, 1.702f * x);
    default: return x;
  }
}

// The derivative of x * sigmoid(of), where `of` grows at `rate`.
ZOO_INLINE Vec times_sigmoid_slope(Vec x, Vec of, Vec rate) {
  const Vec sigmoid = 1.0f / (1.0f + exp(-of));
  return sigmoid * (1.0f + x * rate * (1.0f - sigmoid));
}

ZOO_INLINE Vec activation_slope(i64 activation, Vec x) {
  switch (activation) {
    case ACT_RELU: return x <= 0.0f ? Vec{} : splat(1);
    case ACT_RELU2: return x <= 0.0f ? Vec{} : 2.0f * x;
    case ACT_SILU: return times_sigmoid_slope(x, x, splat(1));
    case ACT_GELU: return normal_cdf(x) + 0.39894228f * x * exp(-0.5f * x * x);
    case ACT_GELU_TANH:
      return times_sigmoid_slope(x, 1.59576912f * x * (1.0f + 0.044715f * x * x),
                                 1.59576912f * (1.0f + 3 * 0.044715f * x * x));
    case ACT_QUICK_GELU: return times_sigmoid_slope(x, 1.702f * x, splat(1.702f));
    default: return splat(1);
  }
}

}  // namespace zoo
