// What an op that projects its input hands to the loops of projection.h, and gets back from them.
//
// An op cuts its outputs into strips. A strip is one run of consecutive features, or two runs that
// the epilogue needs together: gate and up, or the two halves that RoPE rotates. The op supplies
//   i64 strips(width), Strip strip(index, width), i64 input_row(token), void finish(strip, tile).
#pragma once

#include "products.h"

namespace zoo {

constexpr i64 MAX_STRIP = 32;

struct Run {
  const Projection* projection;
  i64 first;
};

struct Strip {
  Run runs[2];
  i64 run_count, width;
  i64 owner, offset;  // the op's own notes: a head, and the place in it
};

// A strip's products for some consecutive tokens.
struct Tile {
  i64 first_token, tokens;
  alignas(CACHE_LINE) float values[2][PANEL_TOKENS][MAX_STRIP];
};

inline Vec bias_of(const Run& run, i64 dtype, i64 column, i64 left) {
  return run.projection->bias ? load_as(dtype, run.projection->bias, run.first + column, left) : Vec{};
}

template <class Math>
const typename Math::Stored* weights_of(const Run& run, i64 length) {
  return (const typename Math::Stored*)run.projection->weight + run.first * length;
}

template <class Op>
const Projection& first_projection(const Op& op) {
  return *op.strip(0, MAX_STRIP).runs[0].projection;
}

}  // namespace zoo
