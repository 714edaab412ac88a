// One launch over many tensors. Grid: x over the chunks of all of them.
#pragma once

#include "common.cuh"

struct Chunk {
  AdamTensor tensor;
  i64 begin;
  int count;
};

// The one that this block's chunk is part of.
template <class Entry>
ZOO_DEVICE Entry own_entry(const Entry* entries, int count) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (entries[middle].first_chunk <= blockIdx.x ? low : high) = middle;
  }
  return entries[low];
}

ZOO_DEVICE Chunk own_chunk(const TensorList& list) {
  const AdamTensor tensor = own_entry(list.tensors, list.count);
  const i64 begin = (blockIdx.x - tensor.first_chunk) * list.chunk_size, left = tensor.count - begin;
  return {tensor, begin, int(left < list.chunk_size ? left : list.chunk_size)};
}
