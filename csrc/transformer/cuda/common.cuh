// Loads, stores and reductions that all kernels share.
//
// Each .cu file is one kernel, specialized by macros that its plan in zoo/ops/cuda sets. N is the number of
// elements that a thread moves at once: 8 or a multiple of 16 bytes, or 1 where sizes or addresses forbid that.
// Offsets into tensors are 64-bit. No block depends on another block of the same launch.
#pragma once

#include "../ops.h"
#include "intrinsics.cuh"

#define ZOO_UNROLL _Pragma("unroll")

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

template <class A, class B>
constexpr bool IS_SAME = false;
template <class A>
constexpr bool IS_SAME<A, A> = true;

ZOO_DEVICE float infinity() { return __uint_as_float(0x7f800000); }
ZOO_DEVICE int lane_index() { return threadIdx.x % WARP; }
ZOO_DEVICE int warp_index() { return threadIdx.x / WARP; }
ZOO_DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
ZOO_DEVICE float capped(float x, float cap) { return cap ? cap * tanhf(x / cap) : x; }

ZOO_DEVICE float from_bits(float, unsigned bits) { return __uint_as_float(bits); }
ZOO_DEVICE float from_bits(Bf16, unsigned bits) { return __uint_as_float(bits << 16); }
ZOO_DEVICE float from_bits(Fp16, unsigned bits) { return fp16_to_float(bits); }
ZOO_DEVICE unsigned to_bits(float, float x) { return __float_as_uint(x); }
ZOO_DEVICE unsigned to_bits(Bf16, float x) { return float_to_bf16(x); }
ZOO_DEVICE unsigned to_bits(Fp16, float x) { return float_to_fp16(x); }

// N elements as they are stored, in registers.
template <class T, int N>
struct Pack {
  static_assert(N == 1 || N * sizeof(T) == 8 || N * sizeof(T) % 16 == 0, "a pack is one element, or whole loads");
  static constexpr int PER_WORD = 4 / sizeof(T), WORDS = (N + PER_WORD - 1) / PER_WORD;
  unsigned words[WORDS];

  template <bool STREAMING = false>
  static ZOO_DEVICE Pack load(const T* from) {
    Pack pack;
    if constexpr (WORDS == 2) {
      const uint2 both = *(const uint2*)from;
      pack.words[0] = both.x, pack.words[1] = both.y;
    } else if constexpr (N > 1) {
      ZOO_UNROLL
      for (int i = 0; i < WORDS; i += 4) {
        const uint4* at = (const uint4*)from + i / 4;
        const uint4 quad = STREAMING ? load_streaming(at) : *at;
        pack.words[i] = quad.x, pack.words[i + 1] = quad.y, pack.words[i + 2] = quad.z, pack.words[i + 3] = quad.w;
      }
    } else if constexpr (PER_WORD == 1) {
      pack.words[0] = __float_as_uint(*from);
    } else {
      pack.words[0] = from->bits;
    }
    return pack;
  }

  // Zeros, and no memory is touched, unless `wanted`.
  static ZOO_DEVICE Pack stream(const T* from, bool wanted) { return wanted ? load<true>(from) : Pack{}; }

  // Zeros if `data` is null. Nothing waits for the load until the pack is used.
  static ZOO_DEVICE Pack optional(const void* data, i64 offset) {
    return data ? load((const T*)data + offset) : Pack{};
  }

  static ZOO_DEVICE Pack round(const float (&x)[N]) {
    Pack pack{};
    ZOO_UNROLL
    for (int i = 0; i < N; i++) pack.words[i / PER_WORD] |= to_bits(T{}, x[i]) << (i % PER_WORD * 16);
    return pack;
  }

  ZOO_DEVICE void store(T* to) const {
    if constexpr (WORDS == 2) {
      *(uint2*)to = uint2{words[0], words[1]};
    } else if constexpr (N > 1) {
      ZOO_UNROLL
      for (int i = 0; i < WORDS; i += 4) {
        ((uint4*)to)[i / 4] = uint4{words[i], words[i + 1], words[i + 2], words[i + 3]};
      }
    } else if constexpr (PER_WORD == 1) {
      *to = __uint_as_float(words[0]);
    } else {
      to->bits = words[0];
    }
  }

  ZOO_DEVICE float operator[](int i) const { return from_bits(T{}, words[i / PER_WORD] >> (i % PER_WORD * 16)); }

  ZOO_DEVICE void add_to(float (&x)[N]) const {
    ZOO_UNROLL
    for (int i = 0; i < N; i++) x[i] += (*this)[i];
  }
};

template <class T, int N>
ZOO_DEVICE void load(const T* from, float (&x)[N]) {
  const auto pack = Pack<T, N>::load(from);
  ZOO_UNROLL
  for (int i = 0; i < N; i++) x[i] = pack[i];
}

template <class T, int N>
ZOO_DEVICE void store(T* to, const float (&x)[N]) {
  Pack<T, N>::round(x).store(to);
}

template <class T, int N>
ZOO_DEVICE void add(const void* data, i64 offset, float (&x)[N]) {
  Pack<T, N>::load((const T*)data + offset).add_to(x);
}

template <class T, int N>
ZOO_DEVICE void add_optional(const void* data, i64 offset, float (&x)[N]) {
  if (data) add<T>(data, offset, x);
}

// Combines over each group of LANES neighbouring lanes. All of them get the same result.
template <int LANES = WARP, class Combine>
ZOO_DEVICE float warp_reduce(float x, Combine combine) {
  ZOO_UNROLL
  for (int offset = LANES / 2; offset > 0; offset /= 2) {
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, offset));
  }
  return x;
}

struct Add {
  ZOO_DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Max {
  ZOO_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min {
  ZOO_DEVICE float operator()(float a, float b) const { return fminf(a, b); }
};

template <int LANES = WARP>
ZOO_DEVICE float warp_sum(float x) {
  return warp_reduce<LANES>(x, Add{});
}
