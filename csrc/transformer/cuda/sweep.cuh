// A block's pass over a run of any length at any address, in 16-byte loads but for its two ends.
#pragma once

#include "block.cuh"

template <class T, int N, class Visit>
ZOO_DEVICE void visit_pack(int index, const Pack<T, N>& pack, Visit visit) {
  float x[N];
  ZOO_UNROLL
  for (int i = 0; i < N; i++) x[i] = pack[i];
  visit(index, x);
}

// Calls visit(index, x), where the array x holds the elements from `index` on. It may overwrite those.
template <bool BACKWARDS = false, class T, class Visit>
ZOO_DEVICE void sweep(const T* data, int count, Visit visit) {
  constexpr int N = 16 / sizeof(T), BATCH = 4;
  const int head = min(count, int(-(i64)data & 15) / int(sizeof(T))), packs = (count - head) / N;
  const auto index_of = [&](int pack) { return head + (BACKWARDS ? packs - 1 - pack : pack) * N; };
  for (int base = threadIdx.x; base < packs; base += BATCH * THREADS) {
    Pack<T, N> loaded[BATCH] = {};  // first, as the compiler may not move a load past a store by itself
    ZOO_UNROLL
    for (int u = 0; u < BATCH; u++) {
      if (base + u * THREADS < packs) loaded[u] = Pack<T, N>::load(data + index_of(base + u * THREADS));
    }
    ZOO_UNROLL
    for (int u = 0; u < BATCH; u++) {
      if (base + u * THREADS < packs) visit_pack(index_of(base + u * THREADS), loaded[u], visit);
    }
  }
  const int end = threadIdx.x + (int(threadIdx.x) < head ? 0 : packs * N);
  if (end < count) visit_pack(end, Pack<T, 1>::load(data + end), visit);
}
