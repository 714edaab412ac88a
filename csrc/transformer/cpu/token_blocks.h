// Many tokens are bound by arithmetic. A thread prepares a block of them once, and then makes any strips from it.
#pragma once

#include "outputs.h"
#include "quantized.h"
#include "strips.h"
#include "worker.h"

namespace zoo {

constexpr i64 MAX_BLOCK_TOKENS = LANES == 16 ? 256 : 192;
constexpr i64 BAND_RUNS = 8;  // whose sums stay in L2, beside one chunk of the block

// For plain weights. Tokens lie in the lanes, and the summed dimension is cut into chunks.
template <class Math, class Op>
class PackedBlock {
 public:
  PackedBlock(const Op& op, const Input& input, Range tokens, const Worker& worker)
      : op_(op),
        tokens_(tokens),
        length_(input.width),
        units_(padded_length<Math>(length_) / Math::DEPTH),
        vectors_(ceil_div(tokens.end - tokens.begin, LANES)),
        step_(round_up(ceil_div(units_, ceil_div(units_, DEPTH)), LANES)),
        chunks_(ceil_div(units_, step_)) {
    const i64 packed = chunks_ * vectors_ * Product::INPUT_STRIDE, sums = BAND_RUNS * vectors_ * MAX_STRIP;
    weights_ = worker.scratch(MAX_STRIP * Product::WEIGHT_STRIDE + (packed + std::max(sums, units_)) * LANES);
    packed_ = (Vec*)(weights_ + MAX_STRIP * Product::WEIGHT_STRIDE), sums_ = packed_ + packed;
    for (i64 v = 0; v < vectors_; v++) pack(input, v, (float*)sums_);
  }

  void make(Range strips) const {
    const i64 count = strips.end - strips.begin, bands = ceil_div(count * op_.strip(0, MAX_STRIP).run_count, BAND_RUNS);
    for (i64 b = 0; b < bands; b++) {
      const Range band = split(count, bands, b);
      make_band(strips.begin + band.begin, strips.begin + band.end);
    }
  }

 private:
  static constexpr i64 DEPTH = 320;
  using Stored = typename Math::Stored;
  using Product = StripProduct<std::conditional_t<Math::DEPTH == 1, Widened<float>, Math>, DEPTH, MAX_STRIP>;

  Vec* chunk_of(i64 chunk, i64 vector = 0) const {
    return packed_ + (chunk * vectors_ + vector) * Product::INPUT_STRIDE;
  }
  i64 columns_of(i64 chunk) const { return std::min(step_ * Math::DEPTH, length_ - chunk * step_ * Math::DEPTH); }
  const Stored* start_of(const Run& run, i64 chunk) const {
    return weights_of<Math>(run, length_) + chunk * step_ * Math::DEPTH;
  }

  void pack(const Input& input, i64 vector, float* rows) const {
    const i64 first = tokens_.begin + vector * LANES, count = std::min(LANES, tokens_.end - first);
    for (i64 t = 0; t < count; t++) {
      read_row(input, op_.input_row(first + t), (typename Math::Operand*)(rows + t * units_), units_ * Math::DEPTH);
    }
    std::fill(rows + count * units_, rows + LANES * units_, 0.0f);
    for (i64 k = 0; k < units_; k += LANES) {
      Vec block[LANES];
      ZOO_UNROLL
      for (i64 t = 0; t < LANES; t++) block[t] = load(rows + t * units_ + k);
      transpose(block);
      Vec* const to = chunk_of(k / step_, vector) + k % step_;
      ZOO_UNROLL
      for (i64 i = 0; i < LANES; i++) to[i] = block[i];
    }
  }

  void make_band(i64 begin, i64 end) const {
    const i64 last = op_.strips(MAX_STRIP) - 1;
    for (i64 chunk = 0; chunk < chunks_; chunk++) {
      Vec* sums = sums_;
      for (i64 s = begin; s < end; s++) {
        const bool wraps = s + 1 == end, is_last = chunk + 1 == chunks_;
        const Strip strip = op_.strip(s, MAX_STRIP);
        const Strip next = op_.strip(wraps && !is_last ? begin : std::min(s + 1, last), MAX_STRIP);
        for (i64 r = 0; r < strip.run_count; r++) {
          const Stored* ahead = r + 1 < strip.run_count ? start_of(strip.runs[r + 1], chunk)
                                                        : start_of(next.runs[0], (chunk + wraps) % chunks_);
          multiply(strip.runs[r], strip.width, chunk, sums + r * vectors_ * MAX_STRIP, ahead);
        }
        if (is_last) finish(strip, sums);
        sums += strip.run_count * vectors_ * MAX_STRIP;
      }
    }
  }

  void multiply(const Run& run, i64 rows, i64 chunk, Vec* sums, const Stored* ahead) const {
    constexpr i64 STEP = LANES * Math::DEPTH;
    const i64 columns = columns_of(chunk), depth = ceil_div(columns, Math::DEPTH);
    for (i64 r = 0; r < round_up(rows, Product::MAX_ROWS); r++) {
      const Stored* const from = start_of(run, chunk) + std::min(r, rows - 1) * length_;
      float* to = weights_ + r * Product::WEIGHT_STRIDE;
      i64 c = 0;
#pragma GCC unroll 4
      for (; c + STEP <= columns; c += STEP, to += LANES) store(to, Math::units(from + c));
      if (c < columns) store(to, Math::units(from + c, columns - c));
    }
    const i64 skew = uintptr_t(ahead) % CACHE_LINE, bytes = step_ * Math::DEPTH * sizeof(Stored) + skew;
    const i64 burst = ceil_div(MAX_STRIP * ceil_div(bytes, CACHE_LINE), Product::fetches(rows, vectors_, depth));
    WeightFetcher fetcher{uintptr_t(ahead) - skew, MAX_STRIP, bytes, length_ * i64(sizeof(Stored)), burst};
    Product::multiply(weights_, rows, chunk_of(chunk), vectors_, depth, sums, chunk > 0, fetcher);
  }

  void finish(const Strip& strip, const Vec* sums) const {
    Tile tile;
    for (i64 first = 0; first < vectors_; first += PANEL_VECS) {
      tile.first_token = tokens_.begin + first * LANES,
      tile.tokens = std::min(PANEL_TOKENS, tokens_.end - tile.first_token);
      for (i64 r = 0; r < strip.run_count; r++) {
        for (i64 t = 0; t < tile.tokens; t += LANES) {
          for (i64 c = 0; c < strip.width; c += LANES) {
            const Vec* const from = sums + (r * vectors_ + first + t / LANES) * MAX_STRIP;
            Vec block[LANES];
            ZOO_UNROLL
            for (i64 i = 0; i < LANES; i++) block[i] = from[std::min(c + i, strip.width - 1)];
            transpose(block);
            ZOO_UNROLL
            for (i64 i = 0; i < LANES; i++) store(tile.values[r][t + i] + c, block[i]);
          }
        }
      }
      op_.finish(strip, tile);
    }
  }

  const Op& op_;
  const Range tokens_;
  const i64 length_, units_, vectors_, step_, chunks_;
  float* weights_;
  Vec *packed_, *sums_;
};

// For quantized weights, and any number of tokens.
template <class Op>
class RoundedBlock {
 public:
  RoundedBlock(const Op& op, const Input& input, Range tokens, const Worker& worker)
      : op_(op),
        coding_(first_projection(op).coding),
        tokens_(tokens),
        width_(input.width),
        floats_(RoundedTokens::floats(coding_, width_, count_from(tokens.begin))),
        memory_(worker.scratch(ceil_div(tokens.end - tokens.begin, PANEL_TOKENS) * floats_)) {
    for (i64 first = tokens.begin; first < tokens.end; first += PANEL_TOKENS) {
      const RoundedTokens x = panel_from(first);
      for (i64 t = 0; t < count_from(first); t++) x.read(t, input, op.input_row(first + t));
    }
  }

  void make(Range strips, i64 width = MAX_STRIP) const {
    static_assert(MAX_STRIP == 2 * CODED_ROWS && PANEL_TOKENS <= MAX_ROUNDED_TOKENS);
    Tile tile;
    for (i64 s = strips.begin; s < strips.end; s++) {
      const Strip strip = op_.strip(s, width);
      for (tile.first_token = tokens_.begin; tile.first_token < tokens_.end; tile.first_token += PANEL_TOKENS) {
        tile.tokens = count_from(tile.first_token);
        for (i64 r = 0; r < strip.run_count; r++) {
          const Run& run = strip.runs[r];
          panel_from(tile.first_token).multiply(*run.projection, run.first, strip.width, tile.values[r][0]);
        }
        op_.finish(strip, tile);
      }
    }
  }

 private:
  i64 count_from(i64 first) const { return std::min(PANEL_TOKENS, tokens_.end - first); }

  RoundedTokens panel_from(i64 first) const {
    return {coding_, width_, count_from(first), memory_ + (first - tokens_.begin) / PANEL_TOKENS * floats_};
  }

  const Op& op_;
  const Coding& coding_;
  const Range tokens_;
  const i64 width_, floats_;
  float* const memory_;
};

}  // namespace zoo
