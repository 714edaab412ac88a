// Picks each row's next token: repetition penalty, then argmax, or temperature, top-k, top-p, min-p
// and a draw. Nothing is sorted: each filter is a threshold, found by bisection.
#include <cmath>

#include "functions.h"
#include "worker.h"

namespace zoo {
namespace {

constexpr i64 NO_TOKEN = -1;
constexpr i64 BLOCK = 4 * LANES;  // candidates are padded to a multiple of this

// Calls `body` with the index of each set flag. Nearly all are clear.
template <class Body>
void for_each_flag(const unsigned char* flags, i64 count, Body body) {
  const unsigned char* end = flags + count;
  for (auto* at = flags; (at = (const unsigned char*)std::memchr(at, 1, end - at)); at++) body(at - flags);
}

// Unsigned integers in the order of the floats that they stand for.
uint32_t rank_of(float x) {
  const auto bits = read_raw<uint32_t>(&x);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

float float_of(uint32_t rank) {
  const uint32_t bits = rank >> 31 ? rank & 0x7fffffff : ~rank;
  return read_raw<float>(&bits);
}

// The tokens still in the running, in vocabulary order.
struct Candidates {
  float *scores, *weights;
  int32_t* tokens;  // unset, and each token at its own index, until `keep` is first called
  i64 count;
  bool compacted = false;

  i64 token(i64 index) const { return compacted ? tokens[index] : index; }

  void pad() {
    std::fill(scores + count, scores + round_up(count, BLOCK), -INFINITY);
    std::fill(weights + count, weights + round_up(count, BLOCK), 0.0f);
  }

  // The highest score, or NaN if there is a NaN.
  float peak() const {
    Vec peaks = splat(-INFINITY), nans{};
    for (i64 i = 0; i < count; i += LANES) {
      const Vec x = load(scores + i);
      peaks = max(x, peaks);
      nans = x == x ? nans : x;
    }
    return largest(peaks) + sum(nans);
  }

  // The weight, or else the number, of the candidates that score at least `threshold`.
  template <bool WEIGHED>
  float mass(float threshold, i64 begin, i64 end) const {
    Vec totals[4] = {};
    for (i64 i = begin; i < end; i += BLOCK) {
      ZOO_UNROLL
      for (i64 v = 0; v < 4; v++) {
        const i64 at = i + v * LANES;
        totals[v] += load(scores + at) >= threshold ? (WEIGHED ? load(weights + at) : splat(1)) : Vec{};
      }
    }
    return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
  }

  void keep(float threshold) {
    i64 kept = 0;
    for (i64 first = 0; first < count; first += BLOCK) {
      if (mass<false>(threshold, first, first + BLOCK) == 0) continue;
      for (i64 i = first; i < std::min(count, first + BLOCK); i++) {
        tokens[kept] = token(i), weights[kept] = weights[i], scores[kept] = scores[i];
        kept += scores[kept] >= threshold;
      }
    }
    count = kept, compacted = true;
    pad();
  }

  // Keeps the fewest best candidates whose mass reaches `target`, and all that tie with the last.
  template <bool WEIGHED>
  void keep_best(float target, float peak) {
    // Most of a vocabulary lies far below the peak. Drop that first, and bisect what is left.
    float floor = -INFINITY;
    for (float gap = 2; gap <= 32; gap += 2 + gap / 8) {
      if (mass<WEIGHED>(peak - gap, 0, count) < target) continue;
      keep(floor = peak - gap);
      break;
    }
    uint32_t low = rank_of(floor), high = rank_of(peak);
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      if (mass<WEIGHED>(float_of(middle), 0, count) >= target) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    keep(float_of(low));
  }

  float total_weight() const { return mass<true>(-INFINITY, 0, count); }

  i64 draw(float uniform) const {
    double remaining = double(uniform) * total_weight();
    i64 first = 0;
    for (; first + BLOCK < count; first += BLOCK) {
      const float block = mass<true>(-INFINITY, first, first + BLOCK);
      if (block > remaining) break;
      remaining -= block;
    }
    for (i64 i = first; i < count; i++) {
      if ((remaining -= weights[i]) < 0) return token(i);
    }
    // Rounding left a little over: it goes to the last token that can be drawn.
    i64 last = count - 1;
    while (last > 0 && weights[last] == 0) last--;
    return token(last);
  }
};

i64 pick(const SampleArgs& args, i64 row, const Worker& worker) {
  const SampleSettings& settings = *args.settings;
  const i64 vocab = args.vocab, padded = round_up(vocab, BLOCK);
  float* scores = worker.scratch(3 * padded);
  Candidates candidates{scores, scores + padded, (int32_t*)(scores + 2 * padded), vocab};
  std::memcpy(scores, args.logits + row * vocab, vocab * sizeof(float));
  candidates.pad();

  if (const float penalty = settings.penalty; penalty != 1) {
    for_each_flag(args.seen + row * vocab, vocab,
                  [&](i64 i) { scores[i] = scores[i] < 0 ? scores[i] * penalty : scores[i] / penalty; });
  }
  if (settings.ban_stops) for_each_flag(args.stops, vocab, [&](i64 i) { scores[i] = -INFINITY; });

  const float peak = candidates.peak();
  if (std::isnan(peak)) return NO_TOKEN;
  if (settings.greedy) {
    i64 first = 0;
    while (candidates.mass<false>(peak, first, first + BLOCK) == 0) first += BLOCK;
    return std::find(scores + first, scores + vocab, peak) - scores;
  }
  if (std::isinf(peak)) return NO_TOKEN;

  if (settings.top_k > 0 && settings.top_k < vocab) candidates.keep_best<false>(settings.top_k, peak);
  const float sharpness = std::min(1 / settings.temperature, 1e38);
  for (i64 i = 0; i < candidates.count; i += LANES) {
    store(candidates.weights + i, exp((load(scores + i) - peak) * sharpness));
  }
  if (settings.top_p < 1) candidates.keep_best<true>(settings.top_p * candidates.total_weight(), peak);
  if (settings.min_p > 0) candidates.keep(peak + settings.temperature * std::log(settings.min_p));
  return candidates.draw(args.uniform[row]);
}

}  // namespace

void run(const SampleArgs& args, const Worker& worker) {
  const auto [begin, end] = worker.share(args.batch);
  for (i64 row = begin; row < end; row++) {
    args.tokens[row] = args.settings->pad;
    if (args.status[row] != ROW_RUNNING) continue;
    const i64 token = pick(args, row, worker);
    if (token == NO_TOKEN) {
      args.status[row] = ROW_INVALID;
      continue;
    }
    args.tokens[row] = token;
    args.seen[row * args.vocab + token] = 1;
    if (args.stops[token]) args.status[row] = ROW_FINISHED;
  }
}

}  // namespace zoo
