// The dropout mask of one row.
#pragma once

#include "simd.h"

namespace zoo {

template <class T>
ZOO_INLINE T scramble(T x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

class RowMask {
 public:
  RowMask(const Dropout& dropout, i64 row)
      : key_(scramble(scramble(uint32_t(dropout.seed) ^ uint32_t(row)) + uint32_t(dropout.seed >> 32))),
        threshold_(dropout.threshold),
        scale_(dropout.scale) {}

  // The lanes of `x` are the columns from `column` on.
  ZOO_INLINE Vec apply(Vec x, i64 column) const {
    if (threshold_ == 0) return x;
    const Bits hash = scramble(key_ + ((Bits)lane_indices() + uint32_t(column)) * 0x9e3779b9u);
    return x * (hash < threshold_ ? Vec{} : splat(scale_));
  }

 private:
  uint32_t key_, threshold_;
  float scale_;
};

}  // namespace zoo
