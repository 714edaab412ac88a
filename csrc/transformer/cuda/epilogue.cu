// The epilogue alone, over products that cuBLAS made. Grid: x over rows, y over pairs.
#include "outputs.cuh"

using T = ZOO_T;
using Outputs = ZOO_OUTPUTS<T, ZOO_OUT>;
constexpr int N = ZOO_N, THREADS = 128;

ZOO_DEVICE void load_product(const Feature& feature, int row, float (&x)[N]) {
  load((const T*)feature.projection->product + row * feature.projection->features + feature.index, x);
}

ZOO_KERNEL(epilogue, THREADS, 8, Outputs::Args) {
  const Outputs outputs{args};
  const int row = blockIdx.x, index = (blockIdx.y * THREADS + threadIdx.x) * N;
  if (index >= outputs.pairs()) return;
  const Pair pair = outputs.pair(index);
  float first[N], second[N];
  load_product(pair.first, row, first);
  load_product(pair.second, row, second);
  outputs.finish(index, row, first, second);
}
