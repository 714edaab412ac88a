// Runs norm, matrix product and epilogue as one pass, shared out over the team.
//
// An op cuts its outputs into strips. A strip is one run of consecutive features, or two runs that
// the epilogue needs together: gate and up, or the two halves that RoPE rotates. The op supplies
//   i64 strips(width), Strip strip(index, width), void finish(strip, tile).
#pragma once

#include "products.h"
#include "quantized.h"
#include "worker.h"

namespace zoo {

constexpr i64 MAX_STRIP = 32;
constexpr i64 MAX_DOT_TOKENS = LANES == 16 ? 8 : 4;
constexpr i64 PANEL_BUDGET_BYTES = 400 << 10;  // packed activations that stay in a core's L2 cache

struct Run {
  const Projection* projection;
  i64 first;
};

struct Strip {
  Run runs[2];
  i64 run_count, width;
  i64 owner, offset;  // the op's own notes: a head, and the place in it
};

// A strip's products for some consecutive tokens.
struct Tile {
  i64 first_token, tokens;
  alignas(CACHE_LINE) float values[2][PANEL_TOKENS][MAX_STRIP];
};

inline Vec bias_of(const Run& run, i64 dtype, i64 column, i64 left) {
  return run.projection->bias ? load_as(dtype, run.projection->bias, run.first + column, left) : Vec{};
}

template <class Math>
const typename Math::Stored* weights_of(const Run& run, i64 length) {
  return (const typename Math::Stored*)run.projection->weight + run.first * length;
}

template <class Op>
const Projection& first_projection(const Op& op) {
  return *op.strip(0, MAX_STRIP).runs[0].projection;
}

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
  return {{start(strip.runs[0]), start(strip.runs[1])}, apart ? 2 : 1};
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

template <class Math, class Op>
void project_block(const Op& op, const Input& input, Range tokens, Range strips, const Worker& worker) {
  const i64 length = input.width, padded = padded_length<Math>(length), units = padded / Math::DEPTH;
  const i64 panel_count = ceil_div(tokens.end - tokens.begin, PANEL_TOKENS);
  const bool widens = !std::is_same_v<typename Math::Stored, typename Math::Operand>;
  const i64 spare_floats = (widens ? 2 * MAX_STRIP : LANES) * units;
  float* spare = worker.scratch(spare_floats + panel_count * PANEL_TOKENS * units);
  Across* panels = (Across*)(spare + spare_floats);

  for (i64 p = 0; p < panel_count; p++) {
    const i64 first = tokens.begin + p * PANEL_TOKENS;
    pack_panel<Math>(std::min(PANEL_TOKENS, tokens.end - first), length, spare, panels + p * units,
                     [&](i64 t, auto* to) { read_row(input, first + t, to, padded); });
  }
  Tile tile;
  Across products[MAX_STRIP];
  for (i64 s = strips.begin; s < strips.end; s++) {
    const Strip strip = op.strip(s, MAX_STRIP), next = op.strip(std::min(s + 1, strips.end - 1), MAX_STRIP);
    Units weights[2];
    for (i64 r = 0; r < strip.run_count; r++) {
      weights[r] = as_units<Math>(weights_of<Math>(strip.runs[r], length), strip.width, length,
                                  spare + (widens ? r * MAX_STRIP * units : 0));
    }
    for (i64 p = 0; p < panel_count; p++) {
      tile.first_token = tokens.begin + p * PANEL_TOKENS;
      tile.tokens = std::min(PANEL_TOKENS, tokens.end - tile.first_token);
      for (i64 r = 0; r < strip.run_count; r++) {
        outer<Math>(weights[r], panels + p * units, tile.tokens, products, weights_of<Math>(next.runs[r], length));
        unpack_panel(products, strip.width, tile.tokens, tile.values[r][0], MAX_STRIP);
      }
      op.finish(strip, tile);
    }
  }
}

// Threads split the tokens first, as each then packs only its own, and the strips where tokens are too few.
template <class Op, class Body>
void for_each_block(const Op& op, const Input& input, i64 token_bytes, const Worker& worker, Body body) {
  const i64 vectors = ceil_div(input.rows, LANES);
  i64 token_parts = std::clamp<i64>(input.rows / (2 * PANEL_TOKENS), 1, worker.team_size);
  while (worker.team_size % token_parts) token_parts--;
  const Range mine = split(vectors, token_parts, worker.index % token_parts);
  const Range strips = split(op.strips(MAX_STRIP), worker.team_size / token_parts, worker.index / token_parts);
  if (strips.begin == strips.end) return;

  const i64 panel_bytes = PANEL_TOKENS * token_bytes;
  const i64 panels = ceil_div(mine.end - mine.begin, PANEL_VECS);
  const i64 blocks = ceil_div(panels, std::max<i64>(1, PANEL_BUDGET_BYTES / panel_bytes));
  const i64 begin = mine.begin * LANES, end = std::min(mine.end * LANES, input.rows);
  for (i64 b = 0; b < blocks; b++) {
    const Range part = split(panels, blocks, b);
    const Range tokens{begin + part.begin * PANEL_TOKENS, std::min(begin + part.end * PANEL_TOKENS, end)};
    body(tokens, strips);
  }
}

template <class Op>
void finish_rounded(const Op& op, const Strip& strip, const RoundedTokens& x, Tile& tile) {
  static_assert(MAX_STRIP == 2 * CODED_ROWS && PANEL_TOKENS <= MAX_ROUNDED_TOKENS);
  for (i64 r = 0; r < strip.run_count; r++) {
    x.multiply(*strip.runs[r].projection, strip.runs[r].first, strip.width, tile.values[r][0]);
  }
  op.finish(strip, tile);
}

// `row_of(token)` is the token's row of the input.
template <class Op, class RowOf>
void project_rounded_block(const Op& op, const Input& input, Range tokens, Range strips, const Worker& worker,
                           RowOf row_of) {
  const Coding& coding = first_projection(op).coding;
  const i64 floats = RoundedTokens::floats(coding, input.width, PANEL_TOKENS);
  float* const memory = worker.scratch(ceil_div(tokens.end - tokens.begin, PANEL_TOKENS) * floats);
  Tile tile;
  for (i64 s = strips.begin; s < strips.end; s++) {
    for (i64 p = 0; (tile.first_token = tokens.begin + p * PANEL_TOKENS) < tokens.end; p++) {
      tile.tokens = std::min(PANEL_TOKENS, tokens.end - tile.first_token);
      const RoundedTokens x(coding, input.width, tile.tokens, memory + p * floats);
      for (i64 t = 0; s == strips.begin && t < tile.tokens; t++) x.read(t, input, row_of(tile.first_token + t));
      finish_rounded(op, op.strip(s, MAX_STRIP), x, tile);
    }
  }
}

template <class Op>
void project_rounded(const Op& op, const Input& input, const Worker& worker) {
  const Coding& coding = first_projection(op).coding;
  if (input.rows > PANEL_TOKENS) {
    const i64 token_bytes = count_groups(coding, input.width) * sizeof(Rounded) << coding.exact;
    return for_each_block(op, input, token_bytes, worker, [&](Range tokens, Range strips) {
      project_rounded_block(op, input, tokens, strips, worker, [](i64 token) { return token; });
    });
  }
  const RoundedTokens x(coding, input.width, input.rows,
                        worker.scratch(RoundedTokens::floats(coding, input.width, input.rows)));
  for (i64 t = 0; t < input.rows; t++) x.read(t, input, t);
  const i64 width = dot_strip_width(op, worker, CODED_ROWS);
  Tile tile;
  tile.first_token = 0, tile.tokens = input.rows;
  worker.balance(op.strips(width), [&](i64 index) { finish_rounded(op, op.strip(index, width), x, tile); });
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
  if (first_projection(op).coding.bits) return project_rounded(op, input, worker);
  with_math(dtype, input.width, [&](auto math) {
    using Math = decltype(math);
    if (input.rows <= MAX_DOT_TOKENS) return project_few<Math>(op, input, worker);
    for_each_block(op, input, input.width * sizeof(typename Math::Operand), worker,
                   [&](Range tokens, Range strips) { project_block<Math>(op, input, tokens, strips, worker); });
  });
}

}  // namespace zoo
