// Attention for many queries, which is bound by arithmetic. Each has a lane, and panels share the widened keys.
#pragma once

#include "attention_group.h"
#include "functions.h"
#include "running_softmax.h"

namespace zoo {

template <class Math>
class PanelAttention {
  using T = typename Math::Stored;

 public:
  static constexpr i64 MAX_PANELS = 8;

  PanelAttention(const Group<T>& group, Range queries, const Worker& worker)
      : group_(group), queries_(queries), count_(ceil_div(queries.end - queries.begin, PANEL_TOKENS)) {
    const i64 block_floats = BLOCK * width_, panel_floats = width_ * PANEL_TOKENS;
    const i64 bias_floats = group.args.bucket_bias ? (BLOCK + 1) * group.heads + PANEL_TOKENS : 0;
    keys_ = worker.scratch(2 * block_floats + 2 * count_ * panel_floats + bias_floats);
    values_ = keys_ + block_floats;
    float* memory = values_ + block_floats;
    for (i64 p = 0; p < count_; p++, memory += 2 * panel_floats) {
      start(panels_[p], queries.begin + p * PANEL_TOKENS, (Across*)memory);
    }
    biases_ = memory;
  }

  void attend(Range keys) {
    const i64 dim = group_.dim;
    // Blocks start at the same keys however panels are grouped, so results do not depend on the number of threads.
    for (i64 next = keys.begin; next < keys.end;) {
      const i64 first = next;
      next = std::min(keys.end, (first / BLOCK + 1) * BLOCK);
      const i64 count = next - first;
      if (next <= panels_[0].seen.begin || group_.without_leading_padding({first, next}).begin == next) continue;
      if (first >= panels_[count_ - 1].seen.end) break;
      Units key_units = as_units<Math>(group_.keys + first * dim, count, dim, keys_);
      Units value_units = as_values(group_.values + first * dim, count);
      for (i64 p = 0; p < count_; p++) {
        Panel& panel = panels_[p];
        if (next <= panel.seen.begin || first >= panel.seen.end) continue;
        key_units.rows = std::min(count, panel.seen.end - first);
        value_units.depth = ceil_div(key_units.rows, Math::DEPTH);
        outer<Math>(key_units, panel.queries, panel.lanes, scores_, (p % 2 ? group_.values : group_.keys) + next * dim);
        weigh(panel, first, key_units.rows);
        outer<Math, true>(value_units, scores_, panel.lanes, panel.weighted);
      }
    }
  }

  // For each query in turn.
  Attended result(i64 q) {
    const Panel& panel = panels_[(q - queries_.begin) / PANEL_TOKENS];
    const i64 lane = q - panel.first;
    if (lane == 0) unpack_panel(panel.weighted, group_.dim, panel.lanes, keys_, width_);
    return {keys_ + lane * width_, panel.softmax.peak_of(lane), panel.softmax.total_of(lane)};
  }

 private:
  static constexpr i64 BLOCK = 96;
  static_assert(BLOCK >= PANEL_TOKENS && BLOCK % OUTER_ROWS == 0);

  struct Panel {
    RunningSoftmax softmax;
    Bits last_keys[PANEL_VECS];
    Vec slopes[PANEL_VECS];
    Across *queries, *weighted;
    i64 first, lanes, origin;
    Range seen, seen_by_all;
  };

  void start(Panel& panel, i64 first, Across* memory) const {
    panel.first = first, panel.lanes = std::min(PANEL_TOKENS, queries_.end - first);
    panel.queries = memory, panel.weighted = memory + width_;
    std::fill_n(panel.last_keys, PANEL_VECS, Bits{});
    std::fill_n(panel.slopes, PANEL_VECS, Vec{});
    pack_panel<Math>(panel.lanes, group_.dim, keys_, panel.queries, [&](i64 lane, auto* to) {
      const auto query = group_.query(first + lane);
      group_.fetch_later_row(group_.args.query, query.row);
      convert((const T*)group_.args.query + query.row, to, group_.dim);
      std::fill(to + group_.dim, to + width_, typename Math::Operand{});
      panel.last_keys[lane / LANES][lane % LANES] = query.keys.end - 1;
      panel.slopes[lane / LANES][lane % LANES] = group_.slope(query.head);
    });
    std::fill_n(panel.weighted, width_, Across{});
    const auto earliest = group_.query(first), latest = group_.query(first + panel.lanes - 1);
    panel.seen = {earliest.keys.begin, latest.keys.end}, panel.seen_by_all = {latest.keys.begin, earliest.keys.end};
    panel.origin = group_.origin(latest);
  }

  // As units along the keys: in place where they are floats already.
  Units as_values(const T* values, i64 count) const {
    const i64 dim = group_.dim;
    if constexpr (std::is_same_v<T, float>) return {values, dim, count, 1, dim};
    return pack_values<Math>(values, dim, count, dim, values_, round_up(dim, LANES));
  }

  // Scales and caps a panel's products, and adds the learned bias.
  void shape(const Panel& panel, i64 first, i64 count) {
    const AttentionArgs& args = group_.args;
    // A key later is a token earlier, so each key's biases are a stretch of one table: [distance][head].
    const i64 heads = group_.heads, skipped = panel.first % heads, nearest = panel.seen_by_all.end - first - count;
    for (i64 i = 0; args.bucket_bias && i < count * heads + PANEL_TOKENS; i++) {
      biases_[i] = group_.learned_bias(group_.kv_head * heads + i % heads, nearest + i / heads);
    }
    for (i64 k = 0; k < count; k++) {
      for (i64 v = 0; v * LANES < panel.lanes; v++) {
        Vec score = scores_[k].v[v] * float(args.scale);
        if (args.cap) score = capped(score, args.cap);
        if (args.bucket_bias) score += load(biases_ + (count - 1 - k) * heads + skipped + v * LANES);
        scores_[k].v[v] = score;
      }
    }
  }

  void weigh(Panel& panel, i64 first, i64 count) {
    const AttentionArgs& args = group_.args;
    const bool is_shaped = args.cap || args.bucket_bias;
    if (is_shaped) shape(panel, first, count);
    const float scale = is_shaped ? 1 : args.scale;
    const auto weigh_by = [&](auto score) {
      panel.softmax.template weigh<Math>(scores_, count, panel.lanes, panel.weighted, group_.dim, score);
    };
    const bool all_see = panel.seen_by_all.begin <= first && first + count <= panel.seen_by_all.end;
    if (all_see && !args.slopes && !group_.has_padding(first, count)) {
      return weigh_by([=](Vec product, i64, i64) { return product * scale; });
    }
    float hidden[BLOCK], places[BLOCK];
    for (i64 k = 0; k < count; k++) {
      hidden[k] = group_.position(first + k) < 0 ? -INFINITY : 0;
      places[k] = group_.position(first + k) - panel.origin;
    }
    const uint32_t window = args.window ? args.window : INT32_MAX;
    weigh_by([&, scale, window, first](Vec product, i64 k, i64 v) {
      const Bits distance = panel.last_keys[v] - uint32_t(first + k);  // unsigned, so future keys are far away too
      return distance < window ? product * scale + (panel.slopes[v] * places[k] + hidden[k]) : splat(-INFINITY);
    });
  }

  const Group<T>& group_;
  const Range queries_;
  const i64 count_, width_ = padded_length<Math>(group_.dim);
  float *keys_, *values_, *biases_;
  Panel panels_[MAX_PANELS];
  Across scores_[BLOCK];
};

}  // namespace zoo
