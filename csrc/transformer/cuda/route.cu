// Chooses each row's experts, a warp to a row, and then chains the slots of each expert. Grid: one block.
#include "common.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP;

ZOO_DEVICE void choose(const RouteArgs& args, int row) {
  const int experts = args.routing.experts, top_k = args.routing.top_k;
  const float* const scores = args.scores + i64(row) * experts;
  float* const shares = args.routing.shares + row * top_k;
  float best = 0, total = 0, last_score = infinity();
  for (int i = 0, last = -1; i < top_k; i++) {
    // The best of those that rank behind the last choice. The order is total, so there always is one.
    float score = -infinity();
    int choice = experts;
    for (int expert = lane_index(); expert < experts; expert += WARP) {
      const float own = scores[expert] == scores[expert] ? scores[expert] : infinity();
      const bool is_left = own < last_score || (own == last_score && expert > last);
      if (is_left && (own > score || choice == experts)) score = own, choice = expert;
    }
    last_score = warp_reduce(score, Max{});
    last = int(warp_reduce(score == last_score ? choice : experts, Min{}));
    if (i == 0) best = last_score;
    const float share = expf(last_score - best);
    total += share;
    if (lane_index() == i % WARP) args.routing.choices[row * top_k + i] = last, shares[i] = share;
  }
  if (!args.normalizes) {
    total = 0;
    for (int expert = lane_index(); expert < experts; expert += WARP) total += expf(scores[expert] - best);
    total = warp_sum(total);
  }
  for (int i = lane_index(); i < top_k; i += WARP) shares[i] /= total;
}

ZOO_KERNEL(route, THREADS, 1, RouteArgs) {
  const Routing& routing = args.routing;
  const int experts = routing.experts, slots = routing.rows * routing.top_k;
  for (int row = warp_index(); row < routing.rows; row += WARPS) choose(args, row);
  for (int group = threadIdx.x; group < min(slots, experts); group += THREADS) routing.firsts[group] = -1;
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
    int first = -1;
    for (int slot = slots - 1; slot >= 0; slot--) {
      if (routing.choices[slot] == expert) routing.nexts[slot] = first, first = slot;
    }
    if (first >= 0) routing.firsts[slots < experts ? first : expert] = first;
  }
}
