// Rounds weights to their codes, with a group in each lane.
#include <cmath>

#include "quantized.h"
#include "worker.h"

namespace zoo {
namespace {

struct Groups {
  Vec values[GROUP];
  float half;  // of the range of codes

  Vec code(i64 i, Vec inverse) const {
    const Vec x = values[i] * inverse, limited = x < -half ? splat(-half) : x > half - 1 ? splat(half - 1) : x;
    return (limited + 0x1.8p23f) - 0x1.8p23f;
  }
};

Vec inverse_of(Vec scale) { return max(scale, -scale) < 1e-30f ? Vec{} : 1 / scale; }

Vec best_scale(const Groups& groups, const QuantizeArgs& args) {
  Vec peak{}, best{}, least = splat(INFINITY);
  for (const Vec x : groups.values) peak = max(x, -x) > max(peak, -peak) ? x : peak;
  for (i64 trial = 0; trial < args.trial_count; trial++) {
    const Vec inverse = inverse_of(peak / (args.trials[trial] - groups.half));
    Vec codes[GROUP], products{}, squares{}, error{};
    for (i64 i = 0; i < GROUP; i++) {
      codes[i] = groups.code(i, inverse);
      products += groups.values[i] * codes[i], squares += codes[i] * codes[i];
    }
    Fp16 narrowed[LANES];
    store(narrowed, products / max(squares, splat(1)));
    const Vec scale = load(narrowed);
    for (i64 i = 0; i < GROUP; i++)
      error += (codes[i] * scale - groups.values[i]) * (codes[i] * scale - groups.values[i]);
    best = error < least ? scale : best, least = error < least ? error : least;
  }
  return best;
}

}  // namespace

void run(const QuantizeArgs& args, const Worker& worker) {
  const auto [begin, end] = worker.share(ceil_div(args.groups, LANES));
  for (i64 first = begin * LANES; first < end * LANES; first += LANES) {
    const i64 count = std::min(LANES, args.groups - first);
    Groups groups;
    groups.half = 1 << (args.bits - 1);
    for (i64 i = 0; i < GROUP; i += LANES) {
      Vec block[LANES];
      for (i64 g = 0; g < LANES; g++) block[g] = g < count ? load(args.matrix + (first + g) * GROUP + i) : Vec{};
      transpose(block);
      std::copy_n(block, LANES, groups.values + i);
    }
    const Vec scale = best_scale(groups, args), inverse = inverse_of(scale);
    store((Fp16*)args.scales + first, scale, count);

    Bits quads[QUADS] = {};
    for (i64 i = 0; i < GROUP; i++) {
      quads[i / 4] |= (Bits) __builtin_convertvector(groups.code(i, inverse) + groups.half, Ints) << i % 4 * 8;
    }
    for (i64 i = 0; i < args.bits; i++) {
      if (args.bits == 4) quads[i] |= quads[4 + i] << 4;
      if (args.bits == 6) quads[i] |= (quads[6 + i / 3] >> i % 3 * 2 & 0x03030303) << 6;
      for (i64 g = 0; g < count; g++) write_raw<uint32_t>(args.words + ((first + g) * args.bits + i) * 4, quads[i][g]);
    }
  }
}

}  // namespace zoo
