// The ops that treat each row alone: embedding, norm, the RoPE table, and moving on to the next token.
#include "norm.h"
#include "quantized.h"
#include "worker.h"

namespace zoo {

void run(const EmbedArgs& args, const Worker& worker) {
  const auto [begin, end] = worker.share(args.rows);
  for (i64 row = begin; row < end; row++) {
    const i64 id = args.ids[row] - args.first;
    const bool is_own = id >= 0 && id < args.count, is_coded = args.coding.bits;
    if (is_own && is_coded) widen_row(args.table, args.coding, id, args.width, args.out + row * args.width);
    for (i64 i = 0; i < args.width; i += LANES) {
      const i64 at = row * args.width + i, left = args.width - i;
      Vec x{};
      if (is_own) x = is_coded ? load(args.out + at, left) : load_as(args.dtype, args.table, id * args.width + i, left);
      if (args.residual) x += load(args.residual + at, left);
      store(args.out + at, x, left);
    }
  }
}

void run(const NormArgs& args, const Worker& worker) {
  const Range rows = worker.share(args.input.rows);
  const i64 width = args.input.width;
  float* const normed = args.residual || args.scale != 1 ? worker.scratch(width) : nullptr;
  with_type(args.out_dtype, [&](auto type) {
    for (i64 row = rows.begin; row < rows.end; row++) {
      auto* out = (decltype(type)*)args.out + row * width;
      if (!normed) {
        read_row(args.input, row, out, width);
        continue;
      }
      read_row(args.input, row, normed, width);
      for (i64 i = 0; i < width; i += LANES) {
        const Vec y = load(normed + i, width - i) * float(args.scale);
        store(out + i, args.residual ? y + load(args.residual + row * width + i, width - i) : y, width - i);
      }
    }
  });
}

void run(const RopeTableArgs& args, const Worker& worker) {
  const auto [begin, end] = worker.share(args.rows);
  for (i64 row = begin; row < end; row++) {
    float* out = args.out + row * 2 * args.pairs;
    for (i64 i = 0; i < args.pairs; i++) {
      // Rounded to float, as transformers rounds it: at far positions that shows in the result.
      const float angle = float(args.positions[row]) * args.frequencies[i];
      out[i] = std::cos(angle) * float(args.scale);
      out[args.pairs + i] = std::sin(angle) * float(args.scale);
    }
  }
}

void run(const AdvanceArgs& args, const Worker& worker) {
  if (worker.index != 0) return;
  for (i64 row = 0; row < args.batch; row++) args.positions[row]++;
  args.cache->past++;
}

}  // namespace zoo
