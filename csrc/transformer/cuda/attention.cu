// Split-KV decode attention, with grouped heads, padding, ALiBi or a learned bias, a cap and a sliding window.
//
// ZOO_LANES neighbouring lanes read one key together and keep a running softmax for ZOO_HEADS query heads,
// so a group's keys and values are read once. Each lane fetches UNROLL keys and values at a time.
// Grid: x over rows, y over KV heads and the parts of their groups, z over splits.
#include "attention.cuh"

using T = ZOO_T;
constexpr int N = ZOO_N, LANES = ZOO_LANES, CHUNKS = ZOO_CHUNKS, HEADS = ZOO_HEADS;
constexpr int STREAMS = THREADS / LANES, UNROLL = CHUNKS == 1 ? 4 : 2;

ZOO_KERNEL(attention, THREADS, 2, AttentionArgs) {
  const Query query{args, int(blockIdx.x)};
  const int split = blockIdx.z;
  if (args.splits > 1 && split >= query.busy_splits) return;
  const int dim = query.dim, stream = threadIdx.x / LANES, column = threadIdx.x % LANES * N;
  const int parts = ceil_div(query.group, HEADS), kv_head = blockIdx.y / parts, skipped = blockIdx.y % parts * HEADS;
  const int first_head = kv_head * query.group + skipped, heads = min(HEADS, query.group - skipped);
  const int begin = query.first_key + split * query.split_keys, end = min(begin + query.split_keys, query.end_key);

  const int sequence = query.is_filler ? 0 : query.sequence;
  const T* const keys = cache_matrix<T>(args.cache, KEYS, sequence, kv_head);
  const T* const values = cache_matrix<T>(args.cache, VALUES, sequence, kv_head);
  const int* positions = query.state.key_positions;
  if (positions) positions += sequence * query.state.capacity;
  // ALiBi counts from the query: softmax ignores the shift, and the sum keeps its precision.
  const int last = max(0, query.end_key - 1), origin = positions ? positions[last] : last;

  float q[HEADS][CHUNKS][N], weighted[HEADS][CHUNKS][N] = {}, slopes[HEADS], peaks[HEADS], totals[HEADS] = {};
  ZOO_UNROLL
  for (int h = 0; h < HEADS; h++) {
    const int head = first_head + min(h, heads - 1);
    slopes[h] = args.slopes ? args.slopes[head] : 0;
    peaks[h] = LOWEST;
    ZOO_UNROLL
    for (int c = 0; c < CHUNKS; c++) {
      const int d = c * LANES * N + column;
      // No branch, so that all heads' loads are in flight together. Past the end, the key is zero.
      load((const T*)args.query + (query.row * args.heads + head) * dim + min(d, dim - N), q[h][c]);
    }
  }

  const float scale = args.scale;
  for (int base = begin; base < end; base += UNROLL * STREAMS) {
    Pack<T, N> k[UNROLL][CHUNKS], v[UNROLL][CHUNKS];
    int position[UNROLL];
    ZOO_UNROLL
    for (int u = 0; u < UNROLL; u++) {
      const int key = base + u * STREAMS + stream;
      position[u] = key >= end ? -1 : positions ? positions[key] : key;
      ZOO_UNROLL
      for (int c = 0; c < CHUNKS; c++) {
        const int d = c * LANES * N + column;
        k[u][c] = Pack<T, N>::stream(keys + i64(key) * dim + d, key < end && d < dim);
        // The compiler sinks the values' loads down to their use, but leaves a prefetch where it is.
        if (key < end && d < dim) prefetch_to_l2(values + i64(key) * dim + d);
        v[u][c] = Pack<T, N>::stream(values + i64(key) * dim + d, key < end && d < dim);
      }
    }
    ZOO_UNROLL
    for (int h = 0; h < HEADS; h++) {
      float scores[UNROLL], peak = peaks[h];
      ZOO_UNROLL
      for (int u = 0; u < UNROLL; u++) {
        float dot = 0;
        ZOO_UNROLL
        for (int i = 0; i < CHUNKS * N; i++) dot += q[h][i / N][i % N] * k[u][i / N][i % N];
        dot = warp_sum<LANES>(dot) * scale;
        if (ZOO_CAPPED) dot = capped(dot, args.cap);
        if (ZOO_LEARNED) dot += query.learned_bias<T>(first_head + min(h, heads - 1), base + u * STREAMS + stream);
        scores[u] = position[u] < 0 ? -infinity() : dot + slopes[h] * (position[u] - origin);
        peak = fmaxf(peak, scores[u]);
      }
      const float decay = __expf(peaks[h] - peak);
      peaks[h] = peak;
      totals[h] *= decay;
      ZOO_UNROLL
      for (int i = 0; i < CHUNKS * N; i++) weighted[h][i / N][i % N] *= decay;
      ZOO_UNROLL
      for (int u = 0; u < UNROLL; u++) {
        const float weight = __expf(scores[u] - peak);
        totals[h] += weight;
        ZOO_UNROLL
        for (int i = 0; i < CHUNKS * N; i++) weighted[h][i / N][i % N] += weight * v[u][i / N][i % N];
      }
    }
  }

  const int size = WEIGHTED + dim;
  float* const partials = shared_memory();  // [HEADS, STREAMS, size]
  ZOO_UNROLL
  for (int h = 0; h < HEADS; h++) {
    float* const mine = partials + (h * STREAMS + stream) * size;
    if (column == 0) mine[PEAK] = peaks[h], mine[TOTAL] = totals[h];
    ZOO_UNROLL
    for (int i = 0; i < CHUNKS * N; i++) {
      const int d = i / N * LANES * N + column + i % N;
      if (d < dim) mine[WEIGHTED + d] = weighted[h][i / N][i % N];
    }
  }
  __syncthreads();
  for (int item = threadIdx.x; item < heads * dim; item += THREADS) {
    const int h = item / dim, d = item % dim;
    const Merged merged = merge_partials(partials + h * STREAMS * size, STREAMS, size, d);
    if (args.splits == 1) {
      query.write<T>(first_head + h, d, merged.total, merged.weighted);
      continue;
    }
    float* const out = query.partial(first_head + h, split);
    if (d == 0) out[PEAK] = merged.peak, out[TOTAL] = merged.total;
    out[WEIGHTED + d] = merged.weighted;
  }
}
