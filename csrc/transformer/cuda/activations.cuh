// The activations and their derivatives.
#pragma once

#include "common.cuh"

ZOO_DEVICE float times_sigmoid(float x, float of) { return x / (1 + expf(-of)); }
ZOO_DEVICE float normal_cdf(float x) { return 0.5f * (1 + erff(x * 0.70710678f)); }

ZOO_DEVICE float activate(int activation, float x) {
  switch (activation) {
    case ACT_RELU: return x < 0 ? 0 : x;
    case ACT_RELU2: return x < 0 ? 0 : x * x;
    case ACT_SILU: return times_sigmoid(x, x);
    case ACT_GELU: return x * normal_cdf(x);
    case ACT_GELU_TANH: return times_sigmoid(x, 1.59576912f * x * (1 + 0.044715f * x * x));
    case ACT_QUICK_GELU: return times_sigmoid(x, 1.702f * x);
    default: return x;
  }
}

// The derivative of x * sigmoid(of), where `of` grows at `rate`.
ZOO_DEVICE float times_sigmoid_slope(float x, float of, float rate) {
  const float sigmoid = 1 / (1 + expf(-of));
  return sigmoid * (1 + x * rate * (1 - sigmoid));
}

ZOO_DEVICE float activation_slope(int activation, float x) {
  switch (activation) {
    case ACT_RELU: return x <= 0 ? 0 : 1;
    case ACT_RELU2: return x <= 0 ? 0 : 2 * x;
    case ACT_SILU: return times_sigmoid_slope(x, x, 1);
    case ACT_GELU: return normal_cdf(x) + 0.39894228f * x * expf(-0.5f * x * x);
    case ACT_GELU_TANH:
      return times_sigmoid_slope(x, 1.59576912f * x * (1 + 0.044715f * x * x),
                                 1.59576912f * (1 + 3 * 0.044715f * x * x));
    case ACT_QUICK_GELU: return times_sigmoid_slope(x, 1.702f * x, 1.702f);
    default: return 1;
  }
}
