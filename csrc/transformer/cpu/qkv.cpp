// Norm + query, key and value projections + bias + RoPE + cache write.
#include "cache.h"
#include "projection.h"

namespace zoo {
namespace {

// Heads are numbered through the queries, then the keys, then the values.
struct Qkv {
  const QkvArgs& args;
  const i64 head_dim = args.cache.head_dim;
  const i64 span = args.rope ? head_dim / 2 : head_dim;  // with RoPE a strip takes from both halves of a head
  const i64 first_key = args.query.count, first_value = first_key + args.key.count;

  i64 strips(i64 width) const { return (first_value + args.value.count) * ceil_div(span, width); }
  i64 input_row(i64 token) const { return token; }

  Strip strip(i64 index, i64 width) const {
    const i64 per_head = ceil_div(span, width), head = index / per_head, offset = index % per_head * width;
    const Heads& heads = head < first_key ? args.query : head < first_value ? args.key : args.value;
    const i64 run = head < first_key ? args.query_run : 1, own = within_kind(head);
    const i64 first = heads.first + own / run * heads.stride + own % run * head_dim + offset;
    const Run low{&heads.projection, first}, high{&heads.projection, first + span};
    return {{low, high}, args.rope ? 2 : 1, std::min(width, span - offset), head, offset};
  }

  void finish(const Strip& strip, const Tile& tile) const {
    const i64 dtype = args.dtype, tokens = args.input.rows / args.cache.batch;
    void* out = strip.owner < first_key ? args.out : args.cache.state->data;
    i64 sequence = tile.first_token / tokens, token = tile.first_token % tokens;
    for (i64 t = 0; t < tile.tokens; t++) {
      const i64 at = destination(strip.owner, sequence, token, tokens) + strip.offset;
      for (i64 c = 0; c < strip.width; c += LANES) {
        const i64 left = strip.width - c;
        Vec low = load(tile.values[0][t] + c) + bias_of(strip.runs[0], dtype, c, left);
        if (args.rope) {
          Vec high = load(tile.values[1][t] + c) + bias_of(strip.runs[1], dtype, c, left);
          if (strip.owner < first_value) {
            const float* angles = args.rope + (tile.first_token + t) * head_dim + strip.offset + c;
            const Vec cos = load(angles, left), sin = load(angles + span, left), rotated = low * cos - high * sin;
            high = high * cos + low * sin;
            low = rotated;
          }
          store_as(dtype, out, at + span + c, high, left);
        }
        store_as(dtype, out, at + c, low, left);
      }
      if (++token == tokens) token = 0, sequence++;
    }
  }

  i64 within_kind(i64 head) const {
    return head - (head < first_key ? 0 : head < first_value ? first_key : first_value);
  }

  i64 destination(i64 head, i64 sequence, i64 token, i64 tokens) const {
    if (head < first_key) return ((sequence * tokens + token) * args.query.count + head) * head_dim;
    return cache_offset(args.cache, head < first_value ? KEYS : VALUES, sequence, within_kind(head)) +
           (args.cache.state->past + token) * head_dim;
  }
};

}  // namespace

Preview preview(const QkvArgs& args, const Worker& worker) {
  return preview_strips(Qkv{args}, args.input, args.dtype, worker);
}

void run(const QkvArgs& args, const Worker& worker) { project(Qkv{args}, args.input, args.dtype, worker); }

}  // namespace zoo
