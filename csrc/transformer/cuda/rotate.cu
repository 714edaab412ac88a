// Norms of the query and key heads, and the kinds of RoPE that a projection does not apply itself.
// Grid: x over rows, y over groups of heads, one head a warp.
#include "heads.cuh"

ZOO_KERNEL(rotate, THREADS, 8, RotateArgs) {
  const int row = blockIdx.x, head = blockIdx.y * WARPS + warp_index(), dim = args.cache.head_dim;
  if (head >= args.heads + args.cache.kv_heads || is_filler(args, row)) return;
  const bool is_key = head >= args.heads;
  T* const x = head_of(args, row, head);

  float mean = 0, scale = 1;
  if (args.norm == NORM_LAYER) {
    for (int i = lane_index(); i < dim; i += WARP) mean += element(x, i);
    mean = warp_sum(mean) / dim;
  }
  if (args.norm != NORM_NONE) {
    const float square =
        args.squares ? args.squares[2 * i64(row) + is_key] : warp_sum(lane_squares(x, dim, mean)) / dim;
    scale = rsqrtf(square + float(args.eps));
  }
  const void *weight = is_key ? args.key_weight : args.query_weight, *bias = is_key ? args.key_bias : args.query_bias;
  const int first = args.squares ? (is_key ? head - args.heads : head) * dim : 0;
  const auto normed = [&](int i) {
    const float gain = weight ? element(weight, first + i) + (args.norm == NORM_RMS_PLUS_ONE) : 1;
    return (element(x, i) - mean) * scale * gain + (bias ? element(bias, i) : 0);
  };
  const auto put = [&](int i, float value) { Pack<T, 1>::round({value}).store(x + i); };

  const int pairs = args.pairs;
  for (int pair = lane_index(); pair < pairs; pair += WARP) {
    const int i = args.neighbours ? 2 * pair : pair, j = args.neighbours ? i + 1 : i + pairs;
    const float* angle = args.rope + i64(row) * 2 * pairs + pair;
    const float low = normed(i), high = normed(j), cos = angle[0], sin = angle[pairs];
    put(i, low * cos - high * sin);
    put(j, high * cos + low * sin);
  }
  for (int i = 2 * pairs + lane_index(); i < dim && args.norm != NORM_NONE; i += WARP) put(i, normed(i));
}
