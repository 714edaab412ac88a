// The mean squares for a norm that spans all heads. Grid: x over rows, y over queries and keys.
#include "heads.cuh"

ZOO_KERNEL(head_squares, THREADS, 8, RotateArgs) {
  const int row = blockIdx.x, of_keys = blockIdx.y;
  const int end = is_filler(args, row) ? 0 : args.heads + of_keys * args.cache.kv_heads;
  float total = 0;
  for (int head = of_keys * args.heads + warp_index(); head < end; head += WARPS) {
    total += lane_squares(head_of(args, row, head), args.cache.head_dim, 0);
  }
  total = block_reduce(total, Add{});
  if (threadIdx.x == 0)
    args.squares[2 * i64(row) + of_keys] = total * float(of_keys ? args.key_share : args.query_share);
}
