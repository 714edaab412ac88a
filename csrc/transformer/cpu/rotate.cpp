// Norms of the query and key heads, and the kinds of RoPE that qkv.cpp does not apply itself.
#include "cache.h"
#include "norm.h"
#include "worker.h"

namespace zoo {
namespace {

// Heads are numbered through the queries, then the keys.
template <class T>
T* head_of(const RotateArgs& args, i64 row, i64 head) {
  const CacheLayer& cache = args.cache;
  if (head < args.heads) return (T*)args.query + (row * args.heads + head) * cache.head_dim;
  return (T*)cache.state->data + cache_offset(cache, KEYS, row / args.tokens, head - args.heads) +
         (cache.state->past + row % args.tokens) * cache.head_dim;
}

template <class T>
void read_normed(const RotateArgs& args, i64 row, i64 head, const T* x, float* out) {
  const bool is_key = head >= args.heads;
  const i64 dim = args.cache.head_dim;
  Input input{x, args.dtype, 1, dim, args.norm, args.query_weight, args.query_bias, args.dtype, args.eps, nullptr};
  if (is_key) input.norm_weight = args.key_weight, input.norm_bias = args.key_bias;
  if (!args.squares) return read_row(input, 0, out, dim);
  const T* weight = (const T*)input.norm_weight + (is_key ? head - args.heads : head) * dim;
  const float scale = 1 / std::sqrt(args.squares[2 * row + is_key] + float(args.eps));
  for (i64 i = 0; i < dim; i += LANES)
    store(out + i, load(x + i, dim - i) * scale * load(weight + i, dim - i), dim - i);
}

void turn(float* x, const float* cosines, i64 pairs, bool neighbours) {
  const float* sines = cosines + pairs;
  if (neighbours) {
    for (i64 i = 0; i < pairs; i++) {
      const float low = x[2 * i], high = x[2 * i + 1];
      x[2 * i] = low * cosines[i] - high * sines[i], x[2 * i + 1] = high * cosines[i] + low * sines[i];
    }
    return;
  }
  for (i64 i = 0; i < pairs; i += LANES) {
    const i64 left = pairs - i;
    const Vec low = load(x + i, left), high = load(x + pairs + i, left);
    const Vec cos = load(cosines + i, left), sin = load(sines + i, left);
    store(x + i, low * cos - high * sin, left);
    store(x + pairs + i, high * cos + low * sin, left);
  }
}

template <class T>
void rotate(const RotateArgs& args, const Worker& worker) {
  const i64 dim = args.cache.head_dim, heads = args.heads + args.cache.kv_heads;
  const auto [begin, end] = worker.share(args.cache.batch * args.tokens * heads);
  float* wide = worker.scratch(dim);
  for (i64 item = begin; item < end; item++) {
    const i64 row = item / heads, head = item % heads;
    T* x = head_of<T>(args, row, head);
    read_normed(args, row, head, x, wide);
    if (args.rope) turn(wide, args.rope + row * 2 * args.pairs, args.pairs, args.neighbours);
    convert(wide, x, dim);
  }
}

template <class T>
void add_squares(const RotateArgs& args, const Worker& worker) {
  const i64 dim = args.cache.head_dim;
  const auto [begin, end] = worker.share(2 * args.cache.batch * args.tokens);
  for (i64 item = begin; item < end; item++) {
    const bool of_keys = item % 2;
    Vec total{};
    for (i64 head = of_keys * args.heads; head < args.heads + of_keys * args.cache.kv_heads; head++) {
      const T* x = head_of<T>(args, item / 2, head);
      for (i64 i = 0; i < dim; i += LANES) total += load(x + i, dim - i) * load(x + i, dim - i);
    }
    args.squares[item] = sum(total) * float(of_keys ? args.key_share : args.query_share);
  }
}

}  // namespace

void run(const RotateArgs& args, const Worker& worker) {
  with_type(args.dtype, [&](auto type) {
    args.op == OP_ROTATE ? rotate<decltype(type)>(args, worker) : add_squares<decltype(type)>(args, worker);
  });
}

}  // namespace zoo
