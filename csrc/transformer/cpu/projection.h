// Runs norm, matrix product and epilogue as one pass, shared out over the team. outputs.h says what an op supplies.
#pragma once

#include <optional>

#include "token_blocks.h"

namespace zoo {

constexpr i64 MAX_DOT_TOKENS = LANES == 16 ? 16 : 4;

// Wide strips read memory in longer runs; narrow ones keep a large team busy.
template <class Op>
i64 dot_strip_width(const Op& op, const Worker& worker, i64 narrowest = 2 * DOT_ROWS) {
  i64 width = MAX_STRIP;
  while (width > narrowest && op.strips(width) < 4 * worker.team_size) width /= 2;
  return width;
}

template <class Op>
Preview preview_strips(const Op& op, const Input& input, i64 dtype, const Worker& worker) {
  const bool is_coded = first_projection(op).coding.bits;
  const i64 width = is_coded ? dot_strip_width(op, worker, CODED_ROWS) : dot_strip_width(op, worker);
  const Range mine = worker.share(op.strips(width));
  if (input.rows > (is_coded ? PANEL_TOKENS : MAX_DOT_TOKENS) || mine.begin == mine.end) return {};
  const Strip strip = op.strip(mine.begin, width);
  const i64 row_bytes = input.width * with_type(dtype, [](auto type) { return sizeof type; });
  const auto start = [&](const Run& run) -> uintptr_t {
    if (!is_coded) return uintptr_t(run.projection->weight) + run.first * row_bytes;
    const CodedPanel panel(run.projection->weight, run.projection->coding, run.first, input.width);
    prefetch(panel.scales, std::min(2 * input.width, 16 * CACHE_LINE));
    return uintptr_t(panel.words);
  };
  for (const void* small : {input.norm_weight, input.norm_bias}) {
    if (small) prefetch(small, row_bytes);
  }
  const bool apart = strip.run_count == 2 && strip.runs[0].projection != strip.runs[1].projection;
  return {{start(strip.runs[0]), apart ? start(strip.runs[1]) : 0}, apart ? 2 : 1};
}

template <class Math, class Op>
void project_few(const Op& op, const Input& input, const Worker& worker) {
  const i64 length = input.width, padded = padded_length<Math>(length);
  // Each thread norms the input for itself, which is cheaper than a barrier.
  auto* x = (typename Math::Operand*)worker.scratch(input.rows * padded / Math::DEPTH);
  for (i64 t = 0; t < input.rows; t++) read_row(input, t, x + t * padded, padded);

  const i64 width = dot_strip_width(op, worker);
  Tile tile;
  tile.first_token = 0, tile.tokens = input.rows;
  worker.balance(op.strips(width), [&](i64 index) {
    const Strip strip = op.strip(index, width);
    for (i64 r = 0; r < strip.run_count; r++) {
      dots<Math>(weights_of<Math>(strip.runs[r], length), strip.width, length, x, input.rows, tile.values[r][0],
                 MAX_STRIP);
    }
    op.finish(strip, tile);
  });
}

template <class Op>
void project_few_rounded(const Op& op, const Input& input, const Worker& worker) {
  const RoundedBlock<Op> block(op, input, {0, input.rows}, worker);
  const i64 width = dot_strip_width(op, worker, CODED_ROWS);
  worker.balance(op.strips(width), [&](i64 index) { block.make({index, index + 1}, width); });
}

// Threads split the tokens first, as each then prepares only its own, and the strips where tokens are too few.
template <class Block, class Op>
void project_many(const Op& op, const Input& input, const Worker& worker) {
  const i64 vectors = ceil_div(input.rows, LANES), strips = op.strips(MAX_STRIP);
  const i64 blocks =
      std::max(ceil_div(input.rows, MAX_BLOCK_TOKENS), std::min(input.rows / (2 * PANEL_TOKENS), worker.team_size));
  const i64 bands = ceil_div(strips * op.strip(0, MAX_STRIP).run_count, BAND_RUNS);
  const i64 parts = std::min(strips, round_up(bands, ceil_div(4 * worker.team_size, blocks)));
  std::optional<Block> block;
  i64 held = -1;
  worker.balance(blocks * parts, [&](i64 item) {
    if (std::exchange(held, item / parts) != item / parts) {
      const Range own = split(vectors, blocks, held);
      block.emplace(op, input, Range{own.begin * LANES, std::min(own.end * LANES, input.rows)}, worker);
    }
    block->make(split(strips, parts, item % parts));
  });
}

// The epilogue alone, over products that a library made.
template <class Op>
void finish_products(const Op& op, i64 rows, i64 dtype, const Worker& worker) {
  const Range mine = worker.share(rows);
  Tile tile;
  for (tile.first_token = mine.begin; tile.first_token < mine.end; tile.first_token += LANES) {
    tile.tokens = std::min(LANES, mine.end - tile.first_token);
    for (i64 s = 0; s < op.strips(MAX_STRIP); s++) {
      const Strip strip = op.strip(s, MAX_STRIP);
      for (i64 r = 0; r < strip.run_count; r++) {
        const Projection& projection = *strip.runs[r].projection;
        for (i64 t = 0; t < tile.tokens; t++) {
          const i64 at = (tile.first_token + t) * projection.features + strip.runs[r].first;
          for (i64 c = 0; c < strip.width; c += LANES) {
            store(tile.values[r][t] + c, load_as(dtype, projection.product, at + c, strip.width - c));
          }
        }
      }
      op.finish(strip, tile);
    }
  }
}

template <class Op>
void project(const Op& op, const Input& input, i64 dtype, const Worker& worker) {
  if (first_projection(op).product) return finish_products(op, input.rows, dtype, worker);
  if (first_projection(op).coding.bits) {
    if (input.rows <= PANEL_TOKENS) return project_few_rounded(op, input, worker);
    return project_many<RoundedBlock<Op>>(op, input, worker);
  }
  with_math(dtype, input.width, [&](auto math) {
    if (input.rows <= MAX_DOT_TOKENS) return project_few<decltype(math)>(op, input, worker);
    project_many<PackedBlock<decltype(math), Op>>(op, input, worker);
  });
}

}  // namespace zoo
