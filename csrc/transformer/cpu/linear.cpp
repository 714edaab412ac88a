// Norm + projection + bias + (gated) activation + residual.
#include "functions.h"
#include "projection.h"

namespace zoo {
namespace {

struct Linear {
  const LinearArgs& args;

  i64 strips(i64 width) const { return ceil_div(args.up.features, width); }
  i64 input_row(i64 token) const { return token; }

  Strip strip(i64 index, i64 width) const {
    const i64 first = index * width, run_count = args.gate.weight ? 2 : 1;
    return {{{&args.up, first}, {&args.gate, first}}, run_count, std::min(width, args.up.features - first), 0, first};
  }

  void finish(const Strip& strip, const Tile& tile) const {
    const LinearArgs op = args;  // a copy, which the stores below cannot alias
    // A strip touches a line or two of each row, which the processor does not see coming.
    for (i64 t = 0; tile.tokens > MAX_DOT_TOKENS && t < tile.tokens; t++) {
      const i64 next = (tile.first_token + t) * op.up.features + strip.offset + MAX_STRIP;
      for (i64 c = next; c < next + MAX_STRIP; c += CACHE_LINE / 4) {
        prefetch_to_l2(uintptr_t(op.out) + c * (op.out_dtype == FLOAT32 ? 4 : 2));
        if (op.residual) prefetch_to_l2(uintptr_t(op.residual) + c * 4);
      }
    }
    for (i64 c = 0; c < strip.width; c += LANES) {
      const i64 left = strip.width - c;
      const Vec up_bias = bias_of(strip.runs[0], op.dtype, c, left);
      const Vec gate_bias = bias_of(strip.runs[1], op.dtype, c, left);
      for (i64 t = 0; t < tile.tokens; t++) {
        const i64 at = (tile.first_token + t) * op.up.features + strip.offset + c;
        Vec y = load(tile.values[0][t] + c) + up_bias;
        y = op.gate.weight ? y * activate(op.activation, load(tile.values[1][t] + c) + gate_bias)
                           : activate(op.activation, y);
        y *= float(op.scale);
        if (op.cap) y = capped(y, op.cap);
        if (op.residual) y += load(op.residual + at, left);
        store_as(op.out_dtype, op.out, at, y, left);
      }
    }
  }
};

}  // namespace

Preview preview(const LinearArgs& args, const Worker& worker) {
  return preview_strips(Linear{args}, args.input, args.dtype, worker);
}

void run(const LinearArgs& args, const Worker& worker) { project(Linear{args}, args.input, args.dtype, worker); }

}  // namespace zoo
