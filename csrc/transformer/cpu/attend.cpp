// Attention without a cache. A thread takes several panels of one head's queries through the keys together, so that
// each block of keys and values is gathered and widened once for all of them.
#include "running_softmax.h"
#include "worker.h"

namespace zoo {
namespace {

constexpr i64 KEY_BLOCK = 96;
constexpr i64 MAX_PANELS = 16;
constexpr i64 ITEMS_PER_THREAD = 4;

// One head of one sequence.
template <class Math>
class Head {
  using T = typename Math::Stored;
  using Operand = typename Math::Operand;

 public:
  Head(const AttendArgs& args, i64 index) : args_(args), sequence_(index / args.heads), head_(index % args.heads) {}

  void attend(i64 parts, i64 part, const Worker& worker) const {
    const Range panels = split(ceil_div(query_.count, PANEL_TOKENS), parts, part);
    if (panels.begin == panels.end) return;
    const i64 count = panels.end - panels.begin, block_floats = KEY_BLOCK * stride_;
    float* memory = worker.scratch(2 * block_floats + (1 + 2 * count) * padded_ * PANEL_TOKENS);
    float* staging = memory + 2 * block_floats;
    Across scores[KEY_BLOCK];
    RunningSoftmax softmax[MAX_PANELS];
    fetch(query_, panels.begin * PANEL_TOKENS, PANEL_TOKENS);
    fetch(key_, 0, KEY_BLOCK), fetch(value_, 0, KEY_BLOCK);
    for (i64 first = 0, end = end_key((panels.end - 1) * PANEL_TOKENS); first < end; first += KEY_BLOCK) {
      const i64 block = std::min(KEY_BLOCK, end - first);
      Units keys = pack_keys(first, block, memory);
      Units values = pack_values<Math>(value_[first], value_.stride, block, dim_, memory + block_floats, stride_);
      for (i64 p = 0; p < count; p++) {
        const auto [from, to] = split(KEY_BLOCK, count, p);
        fetch(key_, first + block + from, to - from), fetch(value_, first + block + from, to - from);
        const i64 top = (panels.begin + p) * PANEL_TOKENS, tokens = tokens_from(top), left = end_key(top) - first;
        if (left <= 0) continue;
        Across *queries = (Across*)staging + (1 + 2 * p) * padded_, *weighted = queries + padded_;
        if (first == 0) {
          read_queries(top, staging, queries);
          std::fill_n(weighted, padded_, Across{});
          fetch(query_, top + PANEL_TOKENS, PANEL_TOKENS);
        }
        if (left <= block) fetch(out_, top, tokens);

        keys.rows = std::min(block, left), values.depth = ceil_div(keys.rows, Math::DEPTH);
        outer<Math>(keys, queries, tokens, scores, values.data);
        with_score(top, first, keys.rows, [&](auto score) {
          softmax[p].template weigh<Math>(scores, keys.rows, tokens, weighted, dim_, score);
        });
        outer<Math, true>(values, scores, tokens, weighted);
        if (left <= block) write(top, weighted, softmax[p], staging);
      }
    }
  }

 private:
  struct Rows {
    const T* data;
    i64 stride, count;

    const T* operator[](i64 token) const { return data + token * stride; }
  };

  Rows rows(const HeadRows& x, i64 count) const {
    const i64 first = args_.bounds ? args_.bounds[sequence_] : sequence_ * count;
    if (args_.bounds) count = args_.bounds[sequence_ + 1] - first;
    return {(const T*)x.data + first * x.row_stride + head_ * x.head_stride, x.row_stride, count};
  }

  // A head's rows lie too far apart for the processor to foresee them.
  ZOO_INLINE void fetch(const Rows& x, i64 first, i64 count) const {
    for (i64 token = first; token < std::min(first + count, x.count); token++) {
      const uintptr_t start = uintptr_t(x[token]), end = start + dim_ * sizeof(T);
      for (uintptr_t line = start & -CACHE_LINE; line < end; line += CACHE_LINE) prefetch_to_l2(line);
    }
  }

  // `top` is a panel's first query.
  i64 tokens_from(i64 top) const { return std::min(PANEL_TOKENS, query_.count - top); }
  i64 end_key(i64 top) const { return args_.causal ? std::min(key_.count, top + tokens_from(top)) : key_.count; }

  void read_queries(i64 top, float* staging, Across* panel) const {
    pack_panel<Math>(tokens_from(top), dim_, staging, panel, [&](i64 t, Operand* to) {
      convert(query_[top + t], to, dim_);
      std::fill(to + dim_, to + padded_, Operand{});
    });
  }

  Units pack_keys(i64 first, i64 count, float* to) const {
    for (i64 k = 0; k < count; k++) convert(key_[first + k], (Operand*)(to + k * stride_), dim_);
    return {to, count, dim_ / Math::DEPTH, stride_, 1};
  }

  // Calls `body` with the least that turns this panel's products with `count` keys from `first` into scores.
  template <class Body>
  void with_score(i64 top, i64 first, i64 count, Body body) const {
    const float scale = args_.scale;
    if (args_.bias) {
      const float* bias = args_.bias + sequence_ * args_.bias_batch_stride + head_ * args_.bias_head_stride + first;
      float staging[LANES * KEY_BLOCK];
      Across biases[KEY_BLOCK];
      pack_panel<Widened<float>>(tokens_from(top), count, staging, biases, [&](i64 t, float* to) {
        std::fill(std::copy_n(bias + (top + t) * args_.bias_query_stride, count, to), to + round_up(count, LANES), 0);
      });
      body([&, scale](Vec product, i64 k, i64 v) { return product * scale + biases[k].v[v]; });
    } else if (args_.causal && first + count > top + 1) {
      const Ints last = lane_indices() + int(top - first);
      body([=](Vec product, i64 k, i64 v) { return last >= int(k - v * LANES) ? product * scale : splat(-INFINITY); });
    } else {
      body([=](Vec product, i64, i64) { return product * scale; });
    }
  }

  void write(i64 top, const Across* weighted, const RunningSoftmax& softmax, float* staging) const {
    unpack_panel(weighted, dim_, tokens_from(top), staging, padded_);
    for (i64 t = 0; t < tokens_from(top); t++) {
      T* out = (T*)out_[top + t];
      const float total = softmax.total_of(t), inverse = total == 0 ? 0 : 1 / total;  // a query may see no key
      for (i64 d = 0; d < dim_; d += LANES) store(out + d, load(staging + t * padded_ + d) * inverse, dim_ - d);
    }
  }

  const AttendArgs& args_;
  const i64 sequence_, head_, dim_ = args_.head_dim, padded_ = padded_length<Math>(dim_);
  // Of packed keys and values: an odd number of cache lines, or a column would crowd into a few sets of the cache.
  const i64 stride_ = round_up(dim_, 16) | 16;
  const Rows query_ = rows(args_.query, args_.queries), key_ = rows(args_.key, args_.keys);
  const Rows value_ = rows(args_.value, args_.keys), out_ = rows({args_.out, args_.heads * dim_, dim_}, args_.queries);
};

}  // namespace

void run(const AttendArgs& args, const Worker& worker) {
  const i64 heads = args.batch * args.heads, panels = ceil_div(args.queries, PANEL_TOKENS);
  // A head is cut into as few parts as keep all threads busy. The result does not depend on the cuts.
  const i64 wanted = worker.team_size > 1 ? ceil_div(ITEMS_PER_THREAD * worker.team_size, heads) : 1;
  const i64 parts = std::clamp(wanted, ceil_div(panels, MAX_PANELS), panels);
  with_math(args.dtype, args.head_dim, [&](auto math) {
    worker.balance(heads * parts,
                   [&](i64 item) { Head<decltype(math)>(args, item / parts).attend(parts, item % parts, worker); });
  });
}

}  // namespace zoo
