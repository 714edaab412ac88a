// The gradient norm and the Adam step, over many tensors at once.
#include <cmath>

#include "worker.h"

namespace zoo {
namespace {

// Calls body(chunk, tensor, elements) for this thread's chunks.
template <class Body>
void for_chunks(const TensorList& list, const Worker& worker, Body body) {
  worker.balance(list.chunks, [&](i64 chunk) {
    const auto is_past = [](i64 chunk, const AdamTensor& tensor) { return chunk < tensor.first_chunk; };
    const AdamTensor tensor = std::upper_bound(list.tensors, list.tensors + list.count, chunk, is_past)[-1];
    const i64 begin = (chunk - tensor.first_chunk) * list.chunk_size;
    body(chunk, tensor, Range{begin, std::min(tensor.count, begin + list.chunk_size)});
  });
}

ZOO_INLINE Vec root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return Vec{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

}  // namespace

void run(const SquaresArgs& args, const Worker& worker) {
  for_chunks(args.list, worker, [&](i64 chunk, const AdamTensor tensor, Range range) {
    Vec squares{};
    for (i64 i = range.begin; i < range.end; i += LANES) {
      const Vec grad = load(tensor.grad + i, range.end - i);
      squares += grad * grad;
    }
    args.sums[chunk] = sum(squares);
  });
}

void run(const AdamArgs& args, const Worker& worker) {
  for_chunks(args.list, worker, [&](i64, const AdamTensor tensor, Range range) {
    const float grad_scale = args.grad_scale, l2 = args.l2, shrink = args.shrink, eps = args.eps;
    const float fresh1 = 1 - args.beta1, beta2 = args.beta2, fresh2 = 1 - args.beta2;
    const float step_size = tensor.step_size, root_correction = tensor.root_correction;
    for (i64 i = range.begin; i < range.end; i += LANES) {
      const i64 left = range.end - i;
      const Vec weight = load(tensor.weight + i, left), grad = load(tensor.grad + i, left) * grad_scale + weight * l2;
      const Vec old_mean = load(tensor.mean + i, left), mean = old_mean + (grad - old_mean) * fresh1;
      const Vec square = load(tensor.square + i, left) * beta2 + grad * grad * fresh2;
      store(tensor.mean + i, mean, left);
      store(tensor.square + i, square, left);
      store(tensor.weight + i, weight * shrink - step_size * mean / (root(square) * root_correction + eps), left);
    }
  });
}

}  // namespace zoo
