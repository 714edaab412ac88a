// Unscaling, clipping, decay and the Adam step, in one pass over memory.
#include "tensor_list.cuh"

constexpr int THREADS = ZOO_THREADS;

// Steps the elements [begin, end) of the chunk, N at a time.
template <int N>
ZOO_DEVICE void step(const AdamArgs& args, const Chunk& chunk, int begin, int end) {
  const AdamTensor& tensor = chunk.tensor;
  const float grad_scale = args.grad_scale, l2 = args.l2, shrink = args.shrink, eps = args.eps;
  const float fresh1 = 1 - args.beta1, beta2 = args.beta2, fresh2 = 1 - args.beta2;
  const float step_size = tensor.step_size, root_correction = tensor.root_correction;
  for (int index = begin + threadIdx.x * N; index < end; index += THREADS * N) {
    const i64 at = chunk.begin + index;
    float weight[N], grad[N], mean[N], square[N];
    load(tensor.weight + at, weight), load(tensor.grad + at, grad);
    load(tensor.mean + at, mean), load(tensor.square + at, square);
    ZOO_UNROLL
    for (int i = 0; i < N; i++) {
      const float g = grad[i] * grad_scale + weight[i] * l2;
      mean[i] += (g - mean[i]) * fresh1;
      square[i] = square[i] * beta2 + g * g * fresh2;
      weight[i] = weight[i] * shrink - step_size * mean[i] / (sqrtf(square[i]) * root_correction + eps);
    }
    store(tensor.weight + at, weight), store(tensor.mean + at, mean), store(tensor.square + at, square);
  }
}

ZOO_KERNEL(adam, THREADS, 1024 / THREADS, AdamArgs) {
  const Chunk chunk = own_chunk(args.list);
  const AdamTensor& tensor = chunk.tensor;
  const bool aligned = ((i64)tensor.weight | (i64)tensor.grad | (i64)tensor.mean | (i64)tensor.square) % 16 == 0;
  const int in_packs = aligned ? chunk.count / 4 * 4 : 0;
  step<4>(args, chunk, 0, in_packs);
  step<1>(args, chunk, in_packs, chunk.count);
}
