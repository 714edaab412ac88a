// The loss of each row of logits, and in their place its gradient.
#include <cmath>

#include "functions.h"
#include "worker.h"

namespace zoo {
namespace {

constexpr i64 RUN = 1024;  // a float sum over a whole vocabulary would lose its smallest terms

template <class T>
float cross_entropy(T* logits, i64 vocab, i64 label, const float* scale, float* weights) {
  Vec highest = splat(-INFINITY);
  for (i64 i = 0; i < vocab; i += LANES) {
    const Vec x = lane_indices() < int(vocab - i) ? load(logits + i, vocab - i) : splat(-INFINITY);
    store(weights + i, x);
    highest = max(highest, x);
  }
  const float shift = largest(highest), wanted = weights[label] - shift;
  double total = 0;
  for (i64 first = 0; first < vocab; first += RUN) {
    Vec totals{};
    for (i64 i = first; i < std::min(vocab, first + RUN); i += LANES) {
      const Vec weight = exp(load(weights + i) - shift);
      store(weights + i, weight);
      totals += weight;
    }
    total += sum(totals);
  }
  if (scale) {
    weights[label] -= total;
    const float factor = *scale / total;
    for (i64 i = 0; i < vocab; i += LANES) store(logits + i, load(weights + i) * factor, vocab - i);
  }
  return std::log(total) - wanted;
}

}  // namespace

void run(const CrossEntropyArgs& args, const Worker& worker) {
  float* const weights = worker.scratch(round_up(args.vocab, LANES));
  with_type(args.dtype, [&](auto type) {
    worker.balance(args.rows, [&](i64 row) {
      auto* logits = (decltype(type)*)args.logits + row * args.vocab;
      args.losses[row] = cross_entropy(logits, args.vocab, args.labels[row], args.scale, weights);
    });
  });
}

}  // namespace zoo
