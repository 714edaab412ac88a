// All inline PTX, and the one declaration of shared memory. The kernels include no CUDA header, so NVRTC
// needs no include path. The executor in tests/cuda has host versions of what only a GPU can run.
#pragma once

#define ZOO_DEVICE __device__ __forceinline__

struct Bf16 {
  unsigned short bits;
};
struct Fp16 {
  unsigned short bits;
};

#if defined(__CUDA_ARCH__)

// `blocks` must fit on a multiprocessor at once. Left to guess, the compiler spills to fit more.
#define ZOO_KERNEL(name, threads, blocks, Args) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Args args)

ZOO_DEVICE float* shared_memory() {
  extern __shared__ __align__(16) float dynamic_shared[];
  return dynamic_shared;
}

// For data that is read once: it leaves L1 to the activations.
ZOO_DEVICE uint4 load_streaming(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// The same, but the compiler may not put it off past a __syncwarp.
ZOO_DEVICE uint4 load_streaming_now(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

ZOO_DEVICE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" : : "l"(from)); }

ZOO_DEVICE float fp16_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

ZOO_DEVICE unsigned short float_to_fp16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// d += a x b for a warp, with a 16 x 16 and b 16 x 8. For lane 4 g + t:
//   a[0], a[2] hold row g and a[1], a[3] row g + 8, at columns 2 t, 2 t + 1 and then 2 t + 8, 2 t + 9;
//   b[0], b[1] hold column g at those same rows;
//   d[0], d[1] hold row g and d[2], d[3] row g + 8, at columns 2 t and 2 t + 1.
#define ZOO_MMA(Type, name)                                                                           \
  ZOO_DEVICE void mma_m16n8k16(Type, float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                               \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                 \
  }

// a + b for two halves in each word. sm_80 has no plain sum in bfloat16.
#define ZOO_ADD_HALVES(Type, name, ones)                                            \
  ZOO_DEVICE unsigned add_halves(Type, unsigned a, unsigned b) {                    \
    unsigned sum;                                                                   \
    asm("fma.rn." name " %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(ones), "r"(b)); \
    return sum;                                                                     \
  }
#if __CUDA_ARCH__ >= 800
ZOO_MMA(Bf16, "bf16")
ZOO_MMA(Fp16, "f16")
ZOO_ADD_HALVES(Bf16, "bf16x2", 0x3f803f80)
ZOO_ADD_HALVES(Fp16, "f16x2", 0x3c003c00)
#endif

#endif

ZOO_DEVICE unsigned short float_to_bf16(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const unsigned bits = __float_as_uint(x);
  return x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : 0x7fff;
#endif
}
