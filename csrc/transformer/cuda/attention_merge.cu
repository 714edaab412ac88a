// Joins the splits of attention.cu. A launch of its own, so that blocks never hand data to one another.
// Grid: x over rows, y over heads.
#include "attention.cuh"

ZOO_KERNEL(attention_merge, THREADS, 8, AttentionArgs) {
  const Query query{args, int(blockIdx.x)};
  for (int d = threadIdx.x; d < query.dim; d += THREADS) {
    const Merged merged = merge_partials(query.partial(blockIdx.y, 0), query.busy_splits, WEIGHTED + query.dim, d);
    query.write<ZOO_T>(blockIdx.y, d, merged.total, merged.weighted);
  }
}
