// The blocked product behind every convolution. Pixels, or tiles of them, lie in the lanes and weights are broadcast.
// Both are packed a piece at a time into a thread's own memory, so threads never meet and no weight is kept.
//
// A method makes POSITIONS independent products over the same channels and features. It supplies
//   pack_input(vector, chunk, to, stride)        to[position * stride + unit]
//   pack_weights(feature, chunk, to, stride)     the same, as floats
//   finish(vector, features, sums, stride)       from sums[position * stride + feature]
#pragma once

#include "pixels.h"
#include "worker.h"

namespace zoo {

// Channels that are summed in one pass, at one tap of the kernel.
struct Chunk {
  i64 tap, first, count;
};

// Fetches the weights that are packed next a few lines at a time, while the products hide the wait.
struct WeightFetcher {
  uintptr_t row;
  i64 rows, bytes, stride, burst, done = 0;

  ZOO_INLINE void fetch_some() {
    for (i64 line = 0; line < burst && rows > 0; line++) {
      prefetch_to_l2(row + done);
      if ((done += CACHE_LINE) >= bytes) done = 0, row += stride, rows--;
    }
  }
};

template <class Math, i64 DEPTH, i64 STRIP>
struct StripProduct {
  // Rows that are a power of two apart would share cache sets.
  static constexpr i64 WEIGHT_STRIDE = DEPTH + 16, INPUT_STRIDE = DEPTH + 2;
  static constexpr i64 MAX_ROWS = 8;

  // sums[vector][row] = (or +=) weights[row] . input[vector]
  static void multiply(const float* weights, i64 rows, const Vec* input, i64 vectors, i64 depth, Vec* sums, bool add,
                       WeightFetcher& fetcher) {
    for (i64 left = vectors, count; left > 0; left -= count, input += count * INPUT_STRIDE, sums += count * STRIP) {
      count = left == 4 ? 2 : std::min<i64>(left, 3);
      (count == 3   ? panel<OUTER_ROWS, 3>
       : count == 2 ? panel<OUTER_ROWS, 2>
                    : panel<MAX_ROWS, 1>)(weights, rows, input, depth, sums, add, fetcher);
    }
  }

 private:
  template <int ROWS, int VECS>
  static void panel(const float* weights, i64 rows, const Vec* input, i64 depth, Vec* sums, bool add,
                    WeightFetcher& fetcher) {
    uintptr_t next_input = uintptr_t(input + VECS * INPUT_STRIDE);
    for (i64 row = 0; row < rows; row += ROWS, weights += ROWS * WEIGHT_STRIDE, sums += ROWS) {
      fetcher.fetch_some();
      Vec totals[VECS][ROWS];
      ZOO_UNROLL
      for (i64 v = 0; v < VECS; v++) {
        ZOO_UNROLL
        for (i64 r = 0; r < ROWS; r++) {
          totals[v][r] = Vec{};
          if (r * sizeof(Vec) % CACHE_LINE == 0) prefetch(uintptr_t(sums + v * STRIP + r));
        }
      }
      const float* w = weights;
      const Vec* x = input;
      for (i64 k = 0; k < depth; k += 4, w += 4, x += 4, next_input += 64) {
        prefetch_to_l2(next_input);
        prefetch(uintptr_t(weights + ROWS * WEIGHT_STRIDE) + k * ROWS * 4);
        ZOO_UNROLL
        for (i64 i = 0; i < 4; i++) {
          ZOO_UNROLL
          for (i64 r = 0; r < ROWS; r++) {
            const Vec unit = splat(w[r * WEIGHT_STRIDE + i]);
            ZOO_UNROLL
            for (i64 v = 0; v < VECS; v++)
              totals[v][r] = Math::multiply_add(totals[v][r], unit, x[v * INPUT_STRIDE + i]);
          }
        }
      }
      ZOO_UNROLL
      for (i64 v = 0; v < VECS; v++) {
        ZOO_UNROLL
        for (i64 r = 0; r < ROWS; r++) sums[v * STRIP + r] = add ? sums[v * STRIP + r] + totals[v][r] : totals[v][r];
      }
    }
  }
};

// The result is cut into blocks, each of which one thread makes alone. Each cut repeats some packing.
struct ConvBlocks {
  static constexpr i64 GROUP = 16;  // features are cut at multiples of this
  i64 vectors, groups, down, across;

  ConvBlocks(i64 vectors, i64 features, i64 max_vectors, i64 max_features, i64 threads)
      : vectors(vectors),
        groups(ceil_div(features, GROUP)),
        down(ceil_div(vectors, max_vectors)),
        across(ceil_div(features, max_features)) {
    while (down * across % threads && down * across < 8 * threads) {
      const bool can_cut_pixels = vectors / (down + 1) >= 2, can_cut_features = across < groups;
      if (!can_cut_pixels && !can_cut_features) break;
      const bool is_tall = 4 * vectors * LANES / down > features / across;  // pixels cost more to pack than weights
      (can_cut_pixels && (is_tall || !can_cut_features) ? down : across)++;
    }
  }
};

template <class Method>
void convolve(const Method& method, const ConvArgs& args, const Worker& worker) {
  using Math = typename Method::Math;
  using Product = StripProduct<Math, Method::DEPTH, Method::STRIP>;
  constexpr i64 POSITIONS = Method::POSITIONS, STRIP = Method::STRIP, GROUP = ConvBlocks::GROUP;
  constexpr i64 WEIGHTS_STRIDE = STRIP * Product::WEIGHT_STRIDE + 16;

  const ConvBlocks blocks(ceil_div(Corners::total(args, Method::TILE), LANES), args.features, Method::MAX_VECTORS,
                          Method::MAX_FEATURES, worker.team_size);
  // Direct sums take the taps one by one, and Winograd's all at once.
  const i64 taps = POSITIONS == 1 ? args.size * args.size : 1, rows_a_feature = args.size * args.size / taps;
  const i64 step = round_up(ceil_div(args.channels, ceil_div(args.channels, Method::DEPTH * Math::DEPTH)), 32);
  const i64 steps = ceil_div(args.channels, step), chunks = taps * steps;
  const auto chunk_at = [&](i64 index) {
    return Chunk{index / steps, index % steps * step, std::min(step, args.channels - index % steps * step)};
  };
  const i64 size = args.dtype == FLOAT32 ? 4 : 2;
  const auto fetcher_for = [&](const Chunk& chunk, i64 feature, i64 count, i64 calls) {
    const uintptr_t start =
        uintptr_t(args.weight) + ((feature * args.size * args.size + chunk.tap) * args.channels + chunk.first) * size;
    const i64 bytes = chunk.count * size + start % CACHE_LINE, rows = count * rows_a_feature;
    return WeightFetcher{start - start % CACHE_LINE, rows, bytes, taps * args.channels * size,
                         ceil_div(rows * ceil_div(bytes, CACHE_LINE), calls)};
  };

  const i64 most_vectors = ceil_div(blocks.vectors, blocks.down);
  const i64 kept_strips = chunks == 1 ? 1 : ceil_div(ceil_div(blocks.groups, blocks.across) * GROUP, STRIP);
  const i64 input_floats = POSITIONS * (most_vectors * Product::INPUT_STRIDE) * LANES;
  const i64 sum_floats = kept_strips * POSITIONS * (most_vectors * STRIP + 2) * LANES;
  float* const weights = worker.scratch(POSITIONS * WEIGHTS_STRIDE + input_floats + sum_floats);
  Vec* const input = (Vec*)(weights + POSITIONS * WEIGHTS_STRIDE);
  Vec* const all_sums = input + input_floats / LANES;

  worker.balance(blocks.down * blocks.across, [&](i64 block) {
    const Range mine = split(blocks.vectors, blocks.down, block / blocks.across);
    const Range groups = split(blocks.groups, blocks.across, block % blocks.across);
    const i64 vectors = mine.end - mine.begin, begin = groups.begin * GROUP,
              end = std::min(groups.end * GROUP, args.features);
    const i64 input_stride = vectors * Product::INPUT_STRIDE, sum_stride = vectors * STRIP + 2;
    for (i64 index = 0; index < chunks; index++) {
      const Chunk chunk = chunk_at(index);
      for (i64 v = 0; v < vectors; v++)
        method.pack_input(mine.begin + v, chunk, input + v * Product::INPUT_STRIDE, input_stride);
      for (i64 first = begin; first < end; first += STRIP) {
        const i64 rows = std::min(STRIP, end - first);
        for (i64 r = 0; r < round_up(rows, Product::MAX_ROWS); r++) {
          method.pack_weights(first + std::min(r, rows - 1), chunk, weights + r * Product::WEIGHT_STRIDE,
                              WEIGHTS_STRIDE);
        }
        const bool wraps = first + STRIP >= end;
        const i64 next = wraps ? begin : first + STRIP;
        const i64 calls =
            POSITIONS * ceil_div(vectors, 3) * ceil_div(rows, vectors == 1 ? Product::MAX_ROWS : OUTER_ROWS);
        WeightFetcher fetcher =
            fetcher_for(wraps ? chunk_at((index + 1) % chunks) : chunk, next, std::min(STRIP, end - next), calls);
        Vec* const sums = all_sums + (first - begin) / STRIP % kept_strips * POSITIONS * sum_stride;
        for (i64 p = 0; p < POSITIONS; p++) {
          Product::multiply(weights + p * WEIGHTS_STRIDE, rows, input + p * input_stride, vectors,
                            ceil_div(chunk.count, Math::DEPTH), sums + p * sum_stride, index > 0, fetcher);
        }
        if (index + 1 < chunks) continue;
        for (i64 v = 0; v < vectors; v++) method.finish(mine.begin + v, first, rows, sums + v * STRIP, sum_stride);
      }
    }
  });
}

// For size 3 and stride 1, on tiles of 2 by 2 or 4 by 4.
void run_winograd(const ConvArgs& args, i64 tile, const Worker& worker);

}  // namespace zoo
