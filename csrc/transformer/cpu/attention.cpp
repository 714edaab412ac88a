// Attention over the cache, with grouped heads, padding, ALiBi or a learned bias, a cap and a sliding window.
// Keys are taken block by block under a running softmax, so memory does not grow with the length.
// This file shares the work out among the threads, and writes the results.
#include "attention_panels.h"
#include "attention_rows.h"

namespace zoo {
namespace {

constexpr i64 MIN_SPLIT_KEYS = 128;
constexpr i64 TASKS_A_THREAD = 4;

// Takes a group's results. If its keys are split, the thread that finishes the last part merges them all, in order.
template <class T>
class Results {
 public:
  Results(const Group<T>& group, i64 part, i64 parts) : group_(group), part_(part), parts_(parts) {}

  template <class Attention>
  void take(Attention& attention, Range queries, i64 tasks_a_part) {
    for (i64 q = queries.begin; q < queries.end; q++) {
      parts_ == 1 ? write(q, attention.result(q)) : keep(q, attention.result(q));
    }
    if (parts_ == 1) return;
    int* arrivals = args_.arrivals + group_.index;
    if (__atomic_add_fetch(arrivals, 1, __ATOMIC_ACQ_REL) < parts_ * tasks_a_part) return;
    __atomic_store_n(arrivals, 0, __ATOMIC_RELAXED);
    for (i64 q = 0; q < queries_; q++) write(q, merged(q));
  }

 private:
  // [dim + 2]: the weighted values, the peak and the total.
  float* partial(i64 q, i64 part) const {
    return args_.partials + ((group_.index * args_.splits + part) * queries_ + q) * (dim_ + 2);
  }

  void keep(i64 q, const Attended& attended) const {
    float* to = partial(q, part_);
    std::copy_n(attended.weighted, dim_, to);
    to[dim_] = attended.peak, to[dim_ + 1] = attended.total;
  }

  Attended merged(i64 q) const {
    float peak = -FLT_MAX, total = 0;
    for (i64 part = 0; part < parts_; part++) peak = std::max(peak, partial(q, part)[dim_]);
    float* weighted = partial(q, 0);
    for (i64 part = 0; part < parts_; part++) {
      const float* from = partial(q, part);
      const Vec factor = exp_of_negative(splat(from[dim_] - peak));
      total += factor[0] * from[dim_ + 1];
      for (i64 d = 0; d < dim_; d += LANES) {
        const Vec before = part ? load(weighted + d, dim_ - d) : Vec{};
        store(weighted + d, before + factor * load(from + d, dim_ - d), dim_ - d);
      }
    }
    return {weighted, peak, total};
  }

  void write(i64 q, const Attended& attended) {
    const i64 row = group_.query(q).row;
    group_.fetch_later_row(args_.out, row);
    T* out = (T*)args_.out + row;
    if (attended.total == 0) return write_blind(out);
    const float factor = 1 / attended.total;
    for (i64 d = 0; d < dim_; d += LANES) store(out + d, load(attended.weighted + d, dim_ - d) * factor, dim_ - d);
  }

  void write_blind(T* out) {
    if (blind_) return void(std::copy_n(blind_, dim_, out));
    const i64 count = args_.average_when_blind ? Group<T>::keys_of(args_, args_.tokens - 1).end : 0;
    for (i64 d = 0; d < dim_; d += LANES) {
      Vec total{};
      for (i64 key = 0; key < count; key++) total += load(group_.values + key * dim_ + d, dim_ - d);
      store(out + d, count ? total / float(count) : total, dim_ - d);
    }
    blind_ = out;
  }

  const Group<T>& group_;
  const AttentionArgs& args_ = group_.args;
  const i64 part_, parts_, dim_ = group_.dim, queries_ = group_.heads * args_.tokens;
  const T* blind_ = nullptr;  // what a query that sees no key gets
};

// The keys that any query sees, in parts. How many depends on the length alone, so results do not on the threads.
template <class T>
struct Parts {
  const AttentionArgs& args;
  const i64 begin = Group<T>::keys_of(args, 0).begin, end = Group<T>::keys_of(args, args.tokens - 1).end;
  const i64 count = std::max<i64>(1, std::min((end - begin) / MIN_SPLIT_KEYS, args.splits));
  const i64 length = round_up(quotient(end - begin + count - 1, count), LANES);

  Range keys(i64 part) const {
    return {std::min(end, begin + part * length), std::min(end, begin + (part + 1) * length)};
  }
};

template <class T>
void attend_in_rows(const AttentionArgs& args, i64 queries, const Worker& worker) {
  const Parts<T> parts{args};
  const i64 groups = args.cache.batch * args.cache.kv_heads;
  worker.balance(groups * parts.count, [&](i64 task) {
    const Group<T> group{args, quotient(task, parts.count)};
    const i64 part = task - group.index * parts.count;
    const Range keys = group.without_leading_padding(parts.keys(part));
    const T* next = group.keys + keys.end * group.dim;
    if (part + 1 == parts.count) {
      const Group<T> following{args, std::min(group.index + 1, groups - 1)};
      next = following.keys + following.without_leading_padding(parts.keys(0)).begin * group.dim;
    }
    RowAttention<T> attention(group, worker);
    attention.attend(keys, next);
    Results<T>(group, part, parts.count).take(attention, {0, queries}, 1);
  });
}

template <class Math>
void attend_in_panels(const AttentionArgs& args, i64 queries, const Worker& worker) {
  using T = typename Math::Stored;
  const Parts<T> parts{args};
  const i64 sweeps = args.cache.batch * args.cache.kv_heads * parts.count, team = worker.team_size;
  const i64 panels = sweeps * ceil_div(queries, PANEL_TOKENS) / (TASKS_A_THREAD * team);
  const i64 run = std::clamp<i64>(panels, 1, PanelAttention<Math>::MAX_PANELS) * PANEL_TOKENS;
  const i64 runs = ceil_div(queries, run), each = ceil_div(sweeps * runs, team);
  // Later queries see more keys. They come first and are dealt out in turn, which leaves small tasks to take over.
  worker.balance(each * team, [&](i64 item) {
    const i64 task = item % each * team + item / each, first = (runs - 1 - task / sweeps) * run;
    if (first < 0) return;
    const Group<T> group{args, task % sweeps / parts.count};
    const i64 part = task % parts.count;
    const Range own{first, std::min(queries, first + run)};
    PanelAttention<Math> attention(group, own, worker);
    attention.attend(parts.keys(part));
    Results<T>(group, part, parts.count).take(attention, own, runs);
  });
}

}  // namespace

void run(const AttentionArgs& args, const Worker& worker) {
  const i64 queries = args.tokens * quotient(args.heads, args.cache.kv_heads);
  if (queries <= RowAttention<float>::MAX_QUERIES) {
    return with_type(args.dtype, [&](auto type) { attend_in_rows<decltype(type)>(args, queries, worker); });
  }
  with_math(args.dtype, args.cache.head_dim,
            [&](auto math) { attend_in_panels<decltype(math)>(args, queries, worker); });
}

}  // namespace zoo
