// Picks each row's next token: repetition penalty, then argmax, or temperature, top-k, top-p, min-p and a draw.
//
// Nothing is sorted, and there are no atomics, so a seed gives the same tokens every time. Each filter is a
// threshold, found by bisection over scores that stay in L2. Grid: x over rows.
#include "block.cuh"

constexpr int NO_TOKEN = -1;
static_assert(WARPS == WARP, "each lane reads one warp's result");

struct Scores {
  const float* data;
  int count;
  float peak, sharpness;
  float floor;  // the lowest score that is still in the running

  ZOO_DEVICE float weight(float score) const {
    const float exponent = (score - peak) * sharpness;
    return score >= floor && exponent >= -87 ? expf(exponent) : 0;
  }

  // A warp's sum over [begin, end).
  ZOO_DEVICE float weight_of(int begin, int end) const {
    float total = 0;
#pragma unroll 8
    for (int i = begin + lane_index(); i < end; i += WARP) total += weight(data[i]);
    return warp_sum(total);
  }

  // Leaves in shared memory the weights of WARPS equal parts of [begin, end).
  ZOO_DEVICE const float* weigh_parts(int begin, int end) const {
    const int size = ceil_div(end - begin, WARPS), start = begin + warp_index() * size;
    return gather(weight_of(start, min(start + size, end)));
  }

  ZOO_DEVICE float total_weight() const { return warp_sum(weigh_parts(0, count)[lane_index()]); }

  // Raises the floor as far as leaves a weight (or else a number) of `target`. Both bounds move on to
  // real scores, so about a dozen passes find it.
  template <bool WEIGHED>
  ZOO_DEVICE void keep_best(float target) {
    for (float ceiling = peak; floor < ceiling;) {
      const float halfway = floor / 2 + ceiling / 2, middle = halfway > floor ? fminf(halfway, ceiling) : ceiling;
      float mass = 0, above = infinity(), below = floor;
#pragma unroll 8
      for (int i = threadIdx.x; i < count; i += THREADS) {
        const float score = data[i];
        if (score >= middle) {
          mass += WEIGHED ? weight(score) : 1;
          above = fminf(above, score);
        } else {
          below = fmaxf(below, score);
        }
      }
      if (block_reduce(mass, Add{}) >= target) {
        floor = block_reduce(above, Min{});
      } else {
        ceiling = block_reduce(below, Max{});
      }
    }
  }

  // Narrows down, WARPS ways at a time, to the token at which the running weight passes uniform x total.
  ZOO_DEVICE int draw(float uniform) const {
    float remaining = uniform * total_weight();
    int begin = 0;
    for (int end = count; end - begin > 1;) {
      const float* parts = weigh_parts(begin, end);
      int chosen = 0;
      float before = 0, sum = 0;
      // If rounding leaves a little over, it goes to the last part that has any weight.
      for (int part = 0; part < WARPS && sum <= remaining; sum += parts[part++]) {
        if (parts[part] > 0) chosen = part, before = sum;
      }
      const int size = ceil_div(end - begin, WARPS);
      remaining -= before;
      begin += chosen * size;
      end = min(begin + size, end);
    }
    return begin;
  }
};

ZOO_DEVICE int pick(const SampleArgs& args, const SampleSettings& settings) {
  const int vocab = args.vocab;
  const i64 offset = blockIdx.x * args.vocab;
  const float penalty = settings.penalty;
  float best = -infinity(), lowest = infinity(), nans = 0;
  int best_token = 0;
  // Loads come first, in batches: the compiler may not move them past the stores by itself.
  constexpr int BATCH = 8;
  for (int base = threadIdx.x; base < vocab; base += BATCH * THREADS) {
    float logits[BATCH];
    bool seen[BATCH], banned[BATCH];
    ZOO_UNROLL
    for (int u = 0; u < BATCH; u++) {
      const int i = min(base + u * THREADS, vocab - 1);
      logits[u] = args.logits[offset + i];
      seen[u] = penalty != 1 && args.seen[offset + i];
      banned[u] = settings.ban_stops && args.stops[i];
    }
    ZOO_UNROLL
    for (int u = 0; u < BATCH; u++) {
      const int i = base + u * THREADS;
      if (i >= vocab) continue;
      const float penalized = !seen[u] ? logits[u] : logits[u] < 0 ? logits[u] * penalty : logits[u] / penalty;
      const float score = banned[u] ? -infinity() : penalized;
      if (!settings.greedy) args.scores[offset + i] = score;
      if (score > best) best = score, best_token = i;
      if (score > -infinity()) lowest = fminf(lowest, score);
      nans += score != score;
    }
  }
  if (block_reduce(nans, Add{}) > 0) return NO_TOKEN;
  const float peak = block_reduce(best, Max{});
  // The first of equals. A float holds any token id exactly, as the plan refuses 2^24 of them.
  if (settings.greedy) return block_reduce(best == peak ? best_token : vocab, Min{});
  if (fabsf(peak) == infinity()) return NO_TOKEN;

  const float temperature = fmaxf(settings.temperature, 1e-37f);
  Scores scores{args.scores + offset, vocab, peak, 1 / temperature, block_reduce(lowest, Min{})};
  if (settings.top_k > 0 && settings.top_k < vocab) scores.keep_best<false>(settings.top_k);
  if (settings.top_p < 1) scores.keep_best<true>(float(settings.top_p) * scores.total_weight());
  if (settings.min_p > 0) scores.floor = fmaxf(scores.floor, peak + temperature * logf(settings.min_p));
  return scores.draw(args.uniform[blockIdx.x]);
}

ZOO_KERNEL(sample, THREADS, 1, SampleArgs) {
  const SampleSettings settings = *args.settings;
  const int row = blockIdx.x;
  const bool running = args.status[row] == ROW_RUNNING;
  // All threads have read the status and the flags by the time that thread 0 is through `pick`'s barriers.
  const int token = running ? pick(args, settings) : NO_TOKEN;
  if (threadIdx.x != 0) return;
  args.tokens[row] = token == NO_TOKEN ? settings.pad : token;
  if (token != NO_TOKEN) args.seen[row * args.vocab + token] = 1;
  if (running) args.status[row] = token == NO_TOKEN ? ROW_INVALID : args.stops[token] ? ROW_FINISHED : ROW_RUNNING;
}
