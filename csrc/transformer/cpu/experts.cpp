// A mixture of experts: the choice, and the two projections over the rows that chose each expert.
#include <vector>

#include "functions.h"
#include "projection.h"

namespace zoo {
namespace {

// The slots that chose one expert.
struct Group {
  i64 expert, count;
  const int* slots;
};

// By expert, so that sums keep one order. Each thread sorts for itself, which is cheaper than a barrier.
const std::vector<Group>& groups_of(const Routing& routing, Range rows) {
  thread_local std::vector<Group> groups;
  thread_local std::vector<int> sorted, places;
  const i64 first = rows.begin * routing.top_k, last = rows.end * routing.top_k;
  groups.clear(), sorted.resize(last - first), places.assign(routing.experts, 0);
  for (i64 slot = first; slot < last; slot++) places[routing.choices[slot]]++;
  for (i64 expert = 0, place = 0; expert < routing.experts; expert++) {
    const i64 count = places[expert];
    if (count) groups.push_back({expert, count, sorted.data() + place});
    places[expert] = place, place += count;
  }
  for (i64 slot = first; slot < last; slot++) sorted[places[routing.choices[slot]]++] = slot;
  return groups;
}

i64 size_of(i64 dtype) {
  return with_type(dtype, [](auto type) { return sizeof type; });
}

Projection matrix_of(const ExpertsArgs& args, i64 first_row, i64 rows) {
  Projection matrix{args.weights, nullptr, nullptr, rows, args.coding};
  if (args.coding.bits) {
    matrix.coding.first_row += first_row;
  } else {
    matrix.weight = (const char*)args.weights + first_row * args.input.width * size_of(args.dtype);
  }
  return matrix;
}

// One expert's matrix, as an op of projection.h whose tokens are a group's slots.
template <bool UP>
struct Expert {
  static constexpr i64 RUNS = UP ? 2 : 1;
  const ExpertsArgs& args;
  const Group group;
  const Projection matrix = matrix_of(args, group.expert * RUNS * args.features, RUNS* args.features);

  i64 strips(i64 width) const { return ceil_div(args.features, width); }
  i64 input_row(i64 token) const { return UP ? group.slots[token] / args.routing.top_k : group.slots[token]; }

  Strip strip(i64 index, i64 width) const {
    const i64 first = index * width;
    return {
        {{&matrix, first}, {&matrix, args.features + first}}, RUNS, std::min(width, args.features - first), 0, first};
  }

  void finish(const Strip& strip, const Tile& tile) const {
    for (i64 t = 0; t < tile.tokens; t++) {
      const i64 slot = group.slots[tile.first_token + t];
      const i64 at = (UP ? slot : slot / args.routing.top_k) * args.features + strip.offset;
      for (i64 c = 0; c < strip.width; c += LANES) {
        const i64 left = strip.width - c;
        const Vec y = load(tile.values[0][t] + c);
        if constexpr (UP) {
          store_as(args.dtype, args.out, at + c, activate(args.activation, y) * load(tile.values[1][t] + c), left);
        } else {
          float* const sum = (float*)args.out + at + c;
          store(sum, load(sum, left) + y * args.routing.shares[slot], left);
        }
      }
    }
  }
};

template <class Math, bool UP>
struct Mixture {
  using Operand = typename Math::Operand;
  const ExpertsArgs& args;
  const Worker& worker;
  const i64 length = args.input.width, padded = padded_length<Math>(length), rows = args.routing.rows;

  i64 strips(i64 width) const { return ceil_div(args.features, width); }
  Operand* room_for(i64 tokens) const { return (Operand*)worker.scratch(tokens * padded / Math::DEPTH); }

  void read(const Expert<UP>& expert, Operand* x) const {
    for (i64 t = 0; t < expert.group.count; t++) read_row(args.input, expert.input_row(t), x + t * padded, padded);
  }

  void multiply_few(const Expert<UP>& expert, const Operand* x, i64 index, i64 width) const {
    const Strip strip = expert.strip(index, width);
    Tile tile;
    tile.first_token = 0, tile.tokens = expert.group.count;
    for (i64 r = 0; r < strip.run_count; r++) {
      dots<Math>(weights_of<Math>(strip.runs[r], length), strip.width, length, x, tile.tokens, tile.values[r][0],
                 MAX_STRIP);
    }
    expert.finish(strip, tile);
  }

  template <class Block>
  void multiply_many(const Expert<UP>& expert, Range part) const {
    for (i64 b = 0, blocks = ceil_div(expert.group.count, MAX_BLOCK_TOKENS); b < blocks; b++) {
      Block(expert, args.input, split(expert.group.count, blocks, b), worker).make(part);
    }
  }

  void multiply(const Group& group, Range part) const {
    const Expert<UP> expert{args, group};
    if (args.coding.bits) return multiply_many<RoundedBlock<Expert<UP>>>(expert, part);
    if (group.count > MAX_DOT_TOKENS) return multiply_many<PackedBlock<Math, Expert<UP>>>(expert, part);
    Operand* const x = room_for(group.count);
    read(expert, x);
    for (i64 index = part.begin; index < part.end; index++) multiply_few(expert, x, index, MAX_STRIP);
  }

  // Quantized weights take one loop for any number of rows.
  bool is_bound_by_memory(const std::vector<Group>& groups) const {
    return !args.coding.bits && rows <= PANEL_TOKENS &&
           rows * args.routing.top_k <= MAX_DOT_TOKENS * i64(groups.size());
  }

  void up() const {
    const auto& groups = groups_of(args.routing, {0, rows});
    const i64 count = strips(MAX_STRIP);
    if (!is_bound_by_memory(groups)) {
      const i64 parts = std::min(count, ceil_div(4 * worker.team_size, groups.size()));
      return worker.balance(groups.size() * parts,
                            [&](i64 item) { multiply(groups[item / parts], split(count, parts, item % parts)); });
    }
    Operand* const x = room_for(rows);
    i64 held = -1;
    worker.balance(groups.size() * count, [&](i64 item) {
      const Expert<UP> expert{args, groups[item / count]};
      if (held != item / count) read(expert, x), held = item / count;
      multiply_few(expert, x, item % count, MAX_STRIP);
    });
  }

  void start_sums(Range own_rows, i64 first, i64 last) const {
    const i64 count = std::min(last, args.features) - first;
    for (i64 row = own_rows.begin; row < own_rows.end; row++) {
      const i64 at = row * args.features + first;
      float* const sums = (float*)args.out + at;
      args.residual ? std::copy_n(args.residual + at, count, sums) : std::fill_n(sums, count, 0.f);
    }
  }

  // One thread adds up all the experts of a piece of the output.
  void down() const {
    const auto& groups = groups_of(args.routing, {0, rows});
    const i64 slots = rows * args.routing.top_k;
    if (is_bound_by_memory(groups)) {
      Operand* const x = room_for(slots);
      const auto input_of = [&](const Group& group) { return x + (group.slots - groups[0].slots) * padded; };
      for (const Group& group : groups) read({args, group}, input_of(group));
      const i64 width = dot_strip_width(*this, worker);
      return worker.balance(strips(width), [&](i64 index) {
        start_sums({0, rows}, index * width, (index + 1) * width);
        for (const Group& group : groups) multiply_few({args, group}, input_of(group), index, width);
      });
    }
    // Rows are split first, as a thread then packs only its own. By the mean group, which is the same for all threads.
    i64 row_parts = std::clamp<i64>(slots / groups.size() / (2 * PANEL_TOKENS), 1, worker.team_size);
    while (worker.team_size % row_parts) row_parts--;
    const Range mine = split(rows, row_parts, worker.index % row_parts);
    const Range part = split(strips(MAX_STRIP), worker.team_size / row_parts, worker.index / row_parts);
    if (part.begin == part.end) return;
    start_sums(mine, part.begin * MAX_STRIP, part.end * MAX_STRIP);
    for (const Group& group : groups_of(args.routing, mine)) multiply(group, part);
  }
};

}  // namespace

void run(const RouteArgs& args, const Worker& worker) {
  const Routing& routing = args.routing;
  const i64 experts = routing.experts, top_k = routing.top_k;
  const auto [begin, end] = worker.share(routing.rows);
  for (i64 row = begin; row < end; row++) {
    const float* const scores = args.scores + row * experts;
    int* const choices = routing.choices + row * top_k;
    float* const shares = routing.shares + row * top_k;
    // An insertion sort that keeps only the best. Its first entries are taken whatever the scores are.
    for (i64 expert = 0; expert < experts; expert++) {
      const float score = scores[expert] == scores[expert] ? scores[expert] : INFINITY;
      i64 place = std::min(expert, top_k);
      for (; place > 0 && shares[place - 1] < score; place--) {
        if (place < top_k) shares[place] = shares[place - 1], choices[place] = choices[place - 1];
      }
      if (place < top_k) shares[place] = score, choices[place] = expert;
    }
    const float best = shares[0];
    float total = 0;
    for (i64 i = 0; i < top_k; i++) total += shares[i] = std::exp(shares[i] - best);
    if (!args.normalizes) {
      total = 0;
      for (i64 expert = 0; expert < experts; expert++) total += std::exp(scores[expert] - best);
    }
    for (i64 i = 0; i < top_k; i++) shares[i] /= total;
  }
}

void run(const ExpertsArgs& args, const Worker& worker) {
  with_math(args.dtype, args.input.width, [&](auto math) {
    if (args.op == OP_EXPERTS_UP) return Mixture<decltype(math), true>{args, worker}.up();
    Mixture<decltype(math), false>{args, worker}.down();
  });
}

}  // namespace zoo
