// Sums of products of bytes. Each lane takes four unsigned ones, times the same four signed ones.
#pragma once

#include "simd.h"

namespace zoo {

typedef uint16_t Shorts __attribute__((vector_size(LANES * 4)));

// One instruction, which the compiler need not know of: it only runs where `has_vnni` says so.
#if defined(__AVX512F__)
#define ZOO_VNNI "vpdpbusd %2, %1, %0"
inline bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
#elif defined(ZOO_KNOWS_AVX_VNNI) && defined(__AVX2__)
#define ZOO_VNNI "%{vex%} vpdpbusd %2, %1, %0"
inline bool has_vnni() { return __builtin_cpu_supports("avxvnni"); }
#else
inline bool has_vnni() { return false; }
#endif

#if defined(ZOO_VNNI)
ZOO_INLINE Bits add_quads(Bits total, Bits weights, Bits x) {
  asm(ZOO_VNNI : "+v"(total) : "v"(weights), "v"(x));
  return total;
}
#endif

// The sums of neighbouring products. The caller sees to it that they fit in 16 bits.
ZOO_INLINE Shorts multiply_pairs(Bits weights, Bits x) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
#elif defined(__AVX2__)
  return (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
#else
  typedef int16_t Signed __attribute__((vector_size(LANES * 4)));
  const Shorts w = (Shorts)weights;
  return (w & 255) * (Shorts)((Signed)((Shorts)x << 8) >> 8) + (w >> 8) * (Shorts)((Signed)x >> 8);
#endif
}

ZOO_INLINE Bits add_halves(Shorts pairs) {
#if defined(__AVX512F__)
  return (Bits)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  return (Bits)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#else
  return (Bits)(((Ints)((Bits)pairs << 16) >> 16) + ((Ints)pairs >> 16));
#endif
}

// The low byte of each lane.
ZOO_INLINE void store_bytes(void* to, Bits x) {
#if defined(__AVX512F__)
  write_raw(to, _mm512_cvtepi32_epi8((__m512i)x));
#elif defined(__AVX2__)
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64((__m128i*)to,
                   _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1)));
#else
  typedef uint8_t Bytes __attribute__((vector_size(LANES)));
  write_raw(to, __builtin_convertvector(x, Bytes));
#endif
}

}  // namespace zoo
