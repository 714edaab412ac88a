// Reading an op's input through its norm. Blocks of the kernels that use this have WARPS warps.
#pragma once

#include "common.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr NormKind NORM = ZOO_NORM;
constexpr int MAX_ROWS = 16;
constexpr int STATISTICS_FLOATS = 2 * MAX_ROWS;  // of shared memory

struct Moments {
  float mean, scale;
};

// Up to MAX_ROWS rows of the input, from `first`. `In` is their type, and `W` that of the norm's weights.
template <class In, class W, int N>
struct Rows {
  const Input& input;
  const int first, count;
  float* const shared;
  const int width = input.width;
  const int parts = max(1, WARPS / count);  // warps that share a row

  ZOO_DEVICE const In* row(int index) const { return (const In*)input.data + i64(first + index) * width; }

  // The whole block calls this before any `moments`.
  ZOO_DEVICE void measure() const {
    if (NORM == NORM_LAYER) sum_rows<false>(shared);
    if (NORM != NORM_NONE) sum_rows<true>(shared + MAX_ROWS);
  }

  ZOO_DEVICE Moments moments(int index) const {
    if (NORM == NORM_NONE) return {0, 1};
    return {mean(index), rsqrtf(average(shared + MAX_ROWS, index) + float(input.eps))};
  }

  ZOO_DEVICE void read(int index, Moments moments, int k, float (&x)[N]) const {
    load(row(index) + k, x);
    if (NORM != NORM_NONE) {
      ZOO_UNROLL
      for (int i = 0; i < N; i++) x[i] = (x[i] - moments.mean) * moments.scale;
      apply_weights(k, x);
    }
  }

  ZOO_DEVICE void apply_weights(int k, float (&x)[N]) const {
    if (ZOO_NORM_WEIGHT) {
      const auto weight = Pack<W, N>::load((const W*)input.norm_weight + k);
      ZOO_UNROLL
      for (int i = 0; i < N; i++) x[i] *= NORM == NORM_RMS_PLUS_ONE ? 1 + weight[i] : weight[i];
    }
    if (ZOO_NORM_BIAS) add<W>(input.norm_bias, k, x);
  }

  // The whole block writes scale * the normed rows + residual to their places in `out`.
  template <class Out>
  ZOO_DEVICE void write(Out* out, float scale = 1, const float* residual = nullptr) const {
    for (int index = 0; index < count; index++) {
      const Moments row_moments = moments(index);
      for (int k = threadIdx.x * N; k < width; k += THREADS * N) {
        float x[N];
        read(index, row_moments, k, x);
        const i64 at = i64(first + index) * width + k;
        ZOO_UNROLL
        for (int i = 0; i < N; i++) x[i] *= scale;
        add_optional<float>(residual, at, x);
        store(out + at, x);
      }
    }
  }

  ZOO_DEVICE float mean(int index) const { return NORM == NORM_LAYER ? average(shared, index) : 0; }

  ZOO_DEVICE float average(const float* sums, int index) const {
    float total = 0;
    for (int part = 0; part < parts; part++) total += sums[index * parts + part];
    return total / width;
  }

  // Squares are taken about the mean, in a pass of their own: one pass would cancel digits away.
  template <bool SQUARES>
  ZOO_DEVICE void sum_rows(float* sums) const {
    for (int item = warp_index(); item < count * parts; item += WARPS) {
      const int index = item / parts;
      const float centre = SQUARES ? mean(index) : 0;
      float total = 0;
#pragma unroll 4
      for (int k = (item % parts * WARP + lane_index()) * N; k < width; k += parts * WARP * N) {
        const auto x = Pack<In, N>::load(row(index) + k);
        ZOO_UNROLL
        for (int i = 0; i < N; i++) total += SQUARES ? (x[i] - centre) * (x[i] - centre) : x[i];
      }
      total = warp_sum(total);
      if (lane_index() == 0) sums[item] = total;
    }
    __syncthreads();
  }
};
