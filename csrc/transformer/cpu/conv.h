// The blocked product behind every convolution. Pixels, or tiles of them, lie in the lanes and weights are broadcast.
// Both are packed a piece at a time into a thread's own memory, so threads never meet and no weight is kept.
//
// A method makes POSITIONS independent products over the same channels and features. It supplies
//   pack_input(vector, chunk, to, stride)        fills to[position * stride + unit]
//   pack_weights(feature, chunk, to, stride)     the same
//   finish(vector, first, count, sums, stride)   writes the result, from sums[position * stride + feature]
#pragma once

#include "pixels.h"
#include "strips.h"
#include "worker.h"

namespace zoo {

// Channels that are summed in one pass, at one tap of the kernel.
struct Chunk {
  i64 tap, first, count;
};

// The result is cut into blocks, each of which one thread makes alone. Each cut repeats some packing.
struct ConvBlocks {
  static constexpr i64 GROUP = 16;  // features are cut at multiples of this
  i64 vectors, features, groups, down, across;

  // A block has at most `max_sums` vectors times features.
  ConvBlocks(i64 vectors, i64 features, i64 max_vectors, i64 max_sums, i64 threads)
      : vectors(vectors),
        features(features),
        groups(ceil_div(features, GROUP)),
        down(ceil_div(vectors, max_vectors)),
        across(ceil_div(groups, max_sums / GROUP / most_vectors())) {
    while (down * across % threads && down * across < 8 * threads) {
      const bool can_cut_pixels = vectors / (down + 1) >= 2, can_cut_features = across < groups;
      if (!can_cut_pixels && !can_cut_features) break;
      const bool is_tall = 4 * vectors * LANES / down > features / across;  // pixels cost more to pack than weights
      (can_cut_pixels && (is_tall || !can_cut_features) ? down : across)++;
    }
  }

  i64 most_vectors() const { return ceil_div(vectors, down); }
  i64 most_features() const { return ceil_div(groups, across) * GROUP; }
  Range vectors_of(i64 block) const { return split(vectors, down, block / across); }

  Range features_of(i64 block) const {
    const Range mine = split(groups, across, block % across);
    return {mine.begin * GROUP, std::min(mine.end * GROUP, features)};
  }
};

template <class Method>
class Convolution {
 public:
  Convolution(const ConvArgs& args, const Worker& worker)
      : args_(args),
        method_{args},
        taps_(POSITIONS == 1 ? args.size * args.size : 1),
        step_(round_up(ceil_div(args.channels, ceil_div(args.channels, Method::DEPTH * Math::DEPTH)), 32)),
        steps_(ceil_div(args.channels, step_)),
        chunks_(taps_ * steps_),
        blocks_(ceil_div(Corners::total(args, Method::TILE), LANES), args.features, Method::MAX_VECTORS,
                Method::MAX_SUM_BYTES / POSITIONS / sizeof(Vec), worker.team_size) {
    const i64 strips = chunks_ == 1 ? 1 : ceil_div(blocks_.most_features(), STRIP);  // that have sums at one time
    const i64 inputs = POSITIONS * input_stride(blocks_.most_vectors());
    const i64 sums = strips * POSITIONS * sum_stride(blocks_.most_vectors());
    weights_ = worker.scratch(POSITIONS * WEIGHTS_STRIDE + (inputs + sums) * LANES);
    input_ = (Vec*)(weights_ + POSITIONS * WEIGHTS_STRIDE), sums_ = input_ + inputs;
  }

  void run(const Worker& worker) const {
    worker.balance(blocks_.down * blocks_.across, [&](i64 b) { make(blocks_.vectors_of(b), blocks_.features_of(b)); });
  }

 private:
  using Math = typename Method::Math;
  using Product =
      StripProduct<std::conditional_t<Math::DEPTH == 1, Widened<float>, Math>, Method::DEPTH, Method::STRIP>;
  static constexpr i64 POSITIONS = Method::POSITIONS, STRIP = Method::STRIP;

  // From one position to the next.
  static constexpr i64 WEIGHTS_STRIDE = STRIP * Product::WEIGHT_STRIDE + 16;
  static i64 input_stride(i64 vectors) { return vectors * Product::INPUT_STRIDE; }
  static i64 sum_stride(i64 vectors) { return vectors * STRIP + 2; }

  Chunk chunk_at(i64 index) const {
    const i64 first = index % steps_ * step_;
    return {index / steps_, first, std::min(step_, args_.channels - first)};
  }

  WeightFetcher fetcher_for(const Chunk& chunk, i64 feature, i64 count, i64 calls) const {
    const i64 size = args_.dtype == FLOAT32 ? 4 : 2, area = args_.size * args_.size, row = feature * area + chunk.tap;
    const uintptr_t start = uintptr_t(args_.weight) + (row * args_.channels + chunk.first) * size;
    const i64 skew = start % CACHE_LINE, bytes = chunk.count * size + skew, rows = count * area / taps_;
    return {start - skew, rows, bytes, taps_ * args_.channels * size,
            ceil_div(rows * ceil_div(bytes, CACHE_LINE), calls)};
  }

  void make(Range pixels, Range features) const {
    const i64 vectors = pixels.end - pixels.begin;
    for (i64 index = 0; index < chunks_; index++) {
      const Chunk chunk = chunk_at(index), next_chunk = chunk_at((index + 1) % chunks_);
      const i64 depth = ceil_div(chunk.count, Math::DEPTH);
      for (i64 v = 0; v < vectors; v++) {
        method_.pack_input(pixels.begin + v, chunk, input_ + v * Product::INPUT_STRIDE, input_stride(vectors));
      }
      Vec* sums = sums_;
      for (i64 first = features.begin; first < features.end; first += STRIP) {
        const i64 rows = std::min(STRIP, features.end - first);
        for (i64 r = 0; r < round_up(rows, Product::MAX_ROWS); r++) {
          method_.pack_weights(first + std::min(r, rows - 1), chunk, weights_ + r * Product::WEIGHT_STRIDE,
                               WEIGHTS_STRIDE);
        }
        const bool wraps = first + STRIP >= features.end;
        const i64 next = wraps ? features.begin : first + STRIP,
                  calls = POSITIONS * Product::fetches(rows, vectors, depth);
        auto fetcher = fetcher_for(wraps ? next_chunk : chunk, next, std::min(STRIP, features.end - next), calls);
        for (i64 p = 0; p < POSITIONS; p++) {
          Product::multiply(weights_ + p * WEIGHTS_STRIDE, rows, input_ + p * input_stride(vectors), vectors, depth,
                            sums + p * sum_stride(vectors), index > 0, fetcher);
        }
        for (i64 v = 0; v < vectors && index + 1 == chunks_; v++) {
          method_.finish(pixels.begin + v, first, rows, sums + v * STRIP, sum_stride(vectors));
        }
        if (chunks_ > 1) sums += POSITIONS * sum_stride(vectors);
      }
    }
  }

  const ConvArgs& args_;
  const Method method_;
  const i64 taps_;  // direct sums take them one by one, and Winograd's all at once
  const i64 step_, steps_, chunks_;
  const ConvBlocks blocks_;
  float* weights_;
  Vec *input_, *sums_;
};

// For size 3 and stride 1, on tiles of 2 by 2 or 4 by 4.
void run_winograd(const ConvArgs& args, i64 tile, const Worker& worker);

}  // namespace zoo
