// One launch over many tensors. Grid: x over the chunks of all of them.
#pragma once

#include "common.cuh"

struct Chunk {
  AdamTensor tensor;
  i64 begin;
  int count;
};

ZOO_DEVICE Chunk own_chunk(const TensorList& list) {
  int low = 0;
  for (int high = list.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (list.tensors[middle].first_chunk <= blockIdx.x ? low : high) = middle;
  }
  const AdamTensor tensor = list.tensors[low];
  const i64 begin = (blockIdx.x - tensor.first_chunk) * list.chunk_size, left = tensor.count - begin;
  return {tensor, begin, int(left < list.chunk_size ? left : list.chunk_size)};
}
