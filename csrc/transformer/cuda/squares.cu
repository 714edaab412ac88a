// The sum of the squares of each chunk of the gradients.
#include "sweep.cuh"
#include "tensor_list.cuh"

ZOO_KERNEL(squares, THREADS, 1024 / THREADS, SquaresArgs) {
  const Chunk chunk = own_chunk(args.list);
  float total = 0;
  sweep(chunk.tensor.grad + chunk.begin, chunk.count, [&](int, auto& x) {
    ZOO_UNROLL
    for (const float grad : x) total += grad * grad;
  });
  total = block_reduce(total, Add{});
  if (threadIdx.x == 0) args.sums[blockIdx.x] = total;
}
