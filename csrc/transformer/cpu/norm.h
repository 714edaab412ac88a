// Reading one row of an op's input, through its norm.
#pragma once

#include <cmath>

#include "simd.h"

namespace zoo {

struct Statistics {
  float mean, scale;
};

template <class In>
ZOO_INLINE Statistics measure(const Input& input, const In* x) {
  const i64 width = input.width;
  float mean = 0;
  if (input.norm == NORM_LAYER) {
    Vec total{};
    for (i64 i = 0; i < width; i += LANES) total += load(x + i, width - i);
    mean = sum(total) / width;
  }
  Vec squares{};
  for (i64 i = 0; i < width; i += LANES) {
    const Vec centred = lane_indices() < int(width - i) ? load(x + i, width - i) - mean : Vec{};
    squares += centred * centred;
  }
  return {mean, 1 / std::sqrt(sum(squares) / width + float(input.eps))};
}

template <class In, class Out>
void normalize(const Input& input, const In* x, Out* out) {
  const i64 width = input.width;
  const auto [mean, scale] = measure(input, x);
  const float offset = input.norm == NORM_RMS_PLUS_ONE;
  for (i64 i = 0; i < width; i += LANES) {
    Vec y = (load(x + i, width - i) - mean) * scale;
    if (input.norm_weight) y *= load_as(input.norm_dtype, input.norm_weight, i, width - i) + offset;
    if (input.norm_bias) y += load_as(input.norm_dtype, input.norm_bias, i, width - i);
    store(out + i, y, width - i);
  }
}

template <class In, class Out>
ZOO_INLINE void convert(const In* from, Out* to, i64 count) {
  if constexpr (std::is_same_v<In, Out>) {
    std::memcpy(to, from, count * sizeof(In));
  } else {
    for (i64 i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i), count - i);
  }
}

// Fills out[0, padded): the row, then zeros.
template <class Out>
void read_row(const Input& input, i64 row, Out* out, i64 padded) {
  with_type(input.dtype, [&](auto type) {
    const auto* x = (const decltype(type)*)input.data + row * input.width;
    if (input.norm == NORM_NONE) return convert(x, out, input.width);
    normalize(input, x, out);
  });
  std::fill(out + input.width, out + padded, Out{});
}

}  // namespace zoo
