// The ops that treat each row alone: embedding, norm, the RoPE table, and moving on to the next token.
#include "norm.h"
#include "worker.h"

namespace zoo {

void run(const EmbedArgs& args, const Worker& worker) {
  const auto [begin, end] = worker.share(args.rows);
  for (i64 row = begin; row < end; row++) {
    const i64 id = args.ids[row] - args.first;
    for (i64 i = 0; i < args.width; i += LANES) {
      const i64 at = row * args.width + i, left = args.width - i;
      Vec x = id >= 0 && id < args.count ? load_as(args.dtype, args.table, id * args.width + i, left) : Vec{};
      if (args.residual) x += load(args.residual + at, left);
      store(args.out + at, x, left);
    }
  }
}

void run(const NormArgs& args, const Worker& worker) {
  const Range rows = worker.share(args.input.rows);
  const i64 width = args.input.width;
  with_type(args.out_dtype, [&](auto type) {
    for (i64 row = rows.begin; row < rows.end; row++) {
      read_row(args.input, row, (decltype(type)*)args.out + row * width, width);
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
