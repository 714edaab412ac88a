// Attention for training. A thread takes one head of one sequence, a block of queries at a time. The backward
// pass makes the scores again, so that only each query's log-sum is kept.
#include <cmath>
#include <numeric>

#include "dropout.h"
#include "functions.h"
#include "norm.h"
#include "tiles.h"

namespace zoo {
namespace {

constexpr i64 QUERIES = 48, KEY_STEP = std::lcm(TILE_ROWS, TILE_COLUMNS);
constexpr float HIDDEN = -INFINITY;

// A thread's working memory. With a null `memory` it only adds up the size.
struct Workspace {
  i64 keys, width, stride, used = 0;
  float *key_bias, *scores, *score_grads, *block, *by_rows, *by_features, *keys_by_rows, *values_by_rows;
  float *all_by_features, *key_grads, *value_grads;

  Workspace(const SelfAttentionArgs& args, float* memory)
      : keys(round_up(args.tokens, KEY_STEP)), width(round_up(args.head_dim, TILE_COLUMNS)), stride(keys + 16) {
    const auto take = [&](i64 floats, bool wanted = true) {
      const i64 start = std::exchange(used, used + (wanted ? round_up(floats, 16) : 0));
      return memory ? memory + start : nullptr;
    };
    key_bias = take(keys), scores = take(QUERIES * stride), block = take(QUERIES * width);
    by_rows = take(RowPanels::floats(QUERIES, args.head_dim));
    keys_by_rows = take(ColumnPanels::floats(keys, args.head_dim));
    all_by_features = take(ColumnPanels::floats(width, args.tokens));
    score_grads = take(QUERIES * stride, args.out_grad);
    by_features = take(ColumnPanels::floats(width, QUERIES), args.out_grad);
    values_by_rows = take(ColumnPanels::floats(keys, args.head_dim), args.out_grad);
    key_grads = take(keys * width, args.out_grad), value_grads = take(keys * width, args.out_grad);
  }
};

Matrix turned(const Matrix& x) { return {x.data, x.dtype, x.depth_stride, x.stride}; }

class Head {
 public:
  Head(const SelfAttentionArgs& args, const Workspace& memory, i64 index)
      : args_(args),
        memory_(memory),
        index_(index),
        first_(args.bounds ? args.bounds[index / args.heads] : index / args.heads * args.tokens),
        tokens_(args.bounds ? args.bounds[index / args.heads + 1] - first_ : args.tokens),
        head_(index % args.heads) {
    const i64 kv_head = head_ / (args.heads / args.kv_heads);
    query_ = view(args.query, head_), key_ = view(args.key, kv_head), value_ = view(args.value, kv_head);
    ColumnPanels{memory.keys_by_rows, args.head_dim}.pack(key_, 0, tokens_);
    for (i64 key = 0; key < memory.keys; key++) {
      const int position = key >= tokens_ ? -1 : args.key_positions ? args.key_positions[first_ + key] : key;
      memory.key_bias[key] = position < 0 ? HIDDEN : args.slopes ? position : 0;
    }
  }

  void forward() const {
    ColumnPanels{memory_.all_by_features, tokens_}.pack(turned(value_), 0, args_.head_dim);
    for (i64 top = 0; top < tokens_; top += QUERIES) {
      const i64 rows = std::min(QUERIES, tokens_ - top);
      const Range keys = keys_of(top, rows);
      compare(query_, top, rows, memory_.keys_by_rows, keys, memory_.scores);
      for (i64 r = 0; r < rows; r++) softmax(top + r, keys, memory_.scores + r * memory_.stride);
      mix(memory_.scores, top, rows, keys, args_.out);
    }
  }

  void backward() const {
    const i64 dim = args_.head_dim;
    const Matrix out_grad = view({args_.out_grad, args_.heads * dim, dim}, head_);
    ColumnPanels{memory_.values_by_rows, dim}.pack(value_, 0, tokens_);
    ColumnPanels{memory_.all_by_features, tokens_}.pack(turned(key_), 0, dim);
    for (float* grads : {memory_.key_grads, memory_.value_grads})
      std::fill_n(grads, memory_.keys * memory_.width, 0.0f);
    for (i64 top = 0; top < tokens_; top += QUERIES) {
      const i64 rows = std::min(QUERIES, tokens_ - top);
      const Range keys = keys_of(top, rows);
      compare(query_, top, rows, memory_.keys_by_rows, keys, memory_.scores);
      compare(out_grad, top, rows, memory_.values_by_rows, keys, memory_.score_grads);
      for (i64 r = 0; r < rows; r++) {
        softmax_backward(top + r, keys, memory_.scores + r * memory_.stride, memory_.score_grads + r * memory_.stride);
      }
      mix(memory_.score_grads, top, rows, keys, args_.query_grad);
      spread(memory_.score_grads, query_, top, rows, keys, memory_.key_grads);
      spread(memory_.scores, out_grad, top, rows, keys, memory_.value_grads);
    }
    write(memory_.key_grads, 0, tokens_, args_.key_grad);
    write(memory_.value_grads, 0, tokens_, args_.value_grad);
  }

 private:
  Matrix view(const HeadRows& x, i64 head) const {
    const i64 bytes = args_.dtype == FLOAT32 ? 4 : 2;
    return {(const char*)x.data + (first_ * x.row_stride + head * x.head_stride) * bytes, args_.dtype, x.row_stride, 1};
  }

  i64 start_of(i64 query) const { return args_.starts ? args_.starts[first_ + query] : 0; }

  // How far the queries before `end` see.
  i64 seen_by(i64 end) const { return args_.bidirectional ? tokens_ : end; }

  // In whole steps. Scores past the last token are never made, and `finish_scores` hides them.
  Range keys_of(i64 top, i64 rows) const {
    return {start_of(top) / KEY_STEP * KEY_STEP, round_up(seen_by(top + rows), KEY_STEP)};
  }

  // out[row][key] = x[top + row] . panels[key]
  void compare(const Matrix& x, i64 top, i64 rows, float* panels, Range keys, float* out) const {
    const RowPanels packed{memory_.by_rows, args_.head_dim};
    packed.pack(x, top, rows);
    const Range made{keys.begin, seen_by(top + rows)};
    multiply_panels(packed, rows, {panels, args_.head_dim}, made, out, memory_.stride, false);
    for (i64 r = 0; r < round_up(rows, TILE_ROWS); r++) {
      std::fill(out + r * memory_.stride + made.end, out + r * memory_.stride + keys.end, 0.0f);
    }
  }

  // out[top + row] = the sum over keys of weights[row][key] * all_by_features[key]
  void mix(const float* weights, i64 top, i64 rows, Range keys, void* out) const {
    const ColumnPanels features{memory_.all_by_features, tokens_};
    for (i64 c = 0; c < memory_.width; c += TILE_COLUMNS) {
      for (i64 r = 0; r < rows; r += TILE_ROWS) {
        const i64 depth = seen_by(top + std::min(rows, r + TILE_ROWS)) - keys.begin;
        multiply_tile(weights + r * memory_.stride + keys.begin, memory_.stride, 1, features.at(c, keys.begin), depth,
                      memory_.block + r * memory_.width + c, memory_.width, false);
      }
    }
    write(memory_.block, top, rows, out);
  }

  // out[key] += the sum over rows of weights[row][key] * x[top + row]
  void spread(const float* weights, const Matrix& x, i64 top, i64 rows, Range keys, float* out) const {
    const ColumnPanels features{memory_.by_features, rows};
    features.pack(turned(x), 0, args_.head_dim, top);
    for (i64 key = keys.begin; key < seen_by(top + rows); key += TILE_ROWS) {
      for (i64 c = 0; c < memory_.width; c += TILE_COLUMNS) {
        multiply_tile(weights + key, 1, memory_.stride, features.at(c), rows, out + key * memory_.width + c,
                      memory_.width, true);
      }
    }
  }

  void write(const float* from, i64 top, i64 rows, void* out) const {
    with_type(args_.dtype, [&](auto type) {
      for (i64 r = 0; r < rows; r++) {
        convert(from + r * memory_.width, (decltype(type)*)out + offset_of(top + r), args_.head_dim);
      }
    });
  }

  i64 offset_of(i64 token) const { return ((first_ + token) * args_.heads + head_) * args_.head_dim; }

  // Scales, biases and masks a row of products in place, and returns the highest score.
  float finish_scores(i64 query, Range keys, float* scores) const {
    const int start = start_of(query), last = seen_by(query + 1) - 1;
    const float scale = args_.scale, slope = args_.slopes ? args_.slopes[head_] : 0;
    const float origin = std::max(memory_.key_bias[query], 0.0f);  // so that the nearest keys keep their digits
    Vec highest = splat(HIDDEN);
    for (i64 key = keys.begin; key < keys.end; key += LANES) {
      const Ints at = lane_indices() + int(key);
      const Vec bias = load(memory_.key_bias + key), product = load(scores + key) * scale;
      const Vec score = args_.cap ? capped(product, args_.cap) : product + (bias - origin) * slope;
      const Vec masked = (at >= start) & (at <= last) & (bias != HIDDEN) ? score : splat(HIDDEN);
      store(scores + key, masked);
      highest = max(highest, masked);
    }
    return largest(highest);
  }

  void softmax(i64 query, Range keys, float* scores) const {
    const float highest = finish_scores(query, keys, scores), shift = highest == HIDDEN ? 0 : highest;
    Vec totals{};
    for (i64 key = keys.begin; key < keys.end; key += LANES) {
      const Vec weight = exp(load(scores + key) - shift);
      store(scores + key, weight);
      totals += weight;
    }
    const float total = sum(totals) == 0 ? 1 : sum(totals), inverse = 1 / total;  // a query may see no key
    args_.log_sums[index_ * args_.tokens + query] = shift + std::log(total);
    const RowMask mask(args_.dropout, index_ * args_.tokens + query);
    for (i64 key = keys.begin; key < keys.end; key += LANES) {
      store(scores + key, mask.apply(load(scores + key) * inverse, key));
    }
  }

  // Leaves the weights of the values in `scores`, and turns their gradients into those of the products.
  void softmax_backward(i64 query, Range keys, float* scores, float* grads) const {
    finish_scores(query, keys, scores);
    Vec products{};
    for (i64 i = 0, at = offset_of(query), dim = args_.head_dim; i < dim; i += LANES) {
      products +=
          load_as(args_.dtype, args_.out, at + i, dim - i) * load_as(args_.dtype, args_.out_grad, at + i, dim - i);
    }
    const float mean = sum(products), log_sum = args_.log_sums[index_ * args_.tokens + query], scale = args_.scale;
    const RowMask mask(args_.dropout, index_ * args_.tokens + query);
    for (i64 key = keys.begin; key < keys.end; key += LANES) {
      const Vec score = load(scores + key), weight = exp(score - log_sum), kept = mask.apply(weight, key);
      const Vec tanh = args_.cap ? max(score / float(args_.cap), splat(-1)) : Vec{};
      store(scores + key, kept);
      store(grads + key, (kept * load(grads + key) - weight * mean) * (scale - scale * tanh * tanh));
    }
  }

  const SelfAttentionArgs args_;
  const Workspace memory_;
  const i64 index_, first_, tokens_, head_;  // `first_` is the row at which the sequence starts
  Matrix query_, key_, value_;
};

}  // namespace

void run(const SelfAttentionArgs& args, const Worker& worker) {
  const Workspace memory(args, worker.scratch(Workspace(args, nullptr).used));
  worker.balance(args.batch * args.heads, [&](i64 index) {
    const Head head(args, memory, index);
    args.out_grad ? head.backward() : head.forward();
  });
}

}  // namespace zoo
