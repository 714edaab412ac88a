// A hash of each chunk of many tensors, as zoo/ops/diffusion/hashing.py defines it. Grid: x over the chunks.
#include "block.cuh"
#include "tensor_list.cuh"

constexpr int LINE = 64, BATCH = 4;  // a chunk is padded with zeros to whole lines
constexpr unsigned KEY_STEP = 0x9e3779b2;

struct Hash {
  unsigned plain = 0, weighted = 0;

  ZOO_DEVICE void add(unsigned place, unsigned word) {
    const unsigned key = place * KEY_STEP + 1;
    unsigned x = word ^ key;
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    x ^= x >> 16;
    plain += x, weighted += x * key;
  }
};

// The reduction only moves its floats, so they can carry any bits.
ZOO_DEVICE unsigned block_sum(unsigned x) {
  const auto add = [](float a, float b) { return __uint_as_float(__float_as_uint(a) + __float_as_uint(b)); };
  return __float_as_uint(block_reduce(__uint_as_float(x), add));
}

ZOO_KERNEL(fingerprint, THREADS, 1024 / THREADS, FingerprintArgs) {
  const ByteRun run = own_entry(args.runs, args.count);
  const i64 begin = (blockIdx.x - run.first_chunk) * args.chunk_bytes, left = run.bytes - begin;
  const unsigned char* const data = run.data + begin;
  const int bytes = left < args.chunk_bytes ? left : args.chunk_bytes, quads = (i64)data % 16 ? 0 : bytes / 16;
  Hash hash;
  for (int base = threadIdx.x; base < quads; base += BATCH * THREADS) {
    uint4 loaded[BATCH] = {};
    ZOO_UNROLL
    for (int u = 0; u < BATCH; u++) {
      if (base + u * THREADS < quads) loaded[u] = load_streaming((const uint4*)data + base + u * THREADS);
    }
    ZOO_UNROLL
    for (int u = 0; u < BATCH; u++) {
      const int quad = base + u * THREADS;
      if (quad >= quads) continue;
      hash.add(4 * quad, loaded[u].x), hash.add(4 * quad + 1, loaded[u].y);
      hash.add(4 * quad + 2, loaded[u].z), hash.add(4 * quad + 3, loaded[u].w);
    }
  }
  for (int place = 4 * quads + threadIdx.x; 4 * place < ceil_div(bytes, LINE) * LINE; place += THREADS) {
    unsigned word = 0;
    for (int i = 0; i < 4 && 4 * place + i < bytes; i++) word |= unsigned(data[4 * place + i]) << 8 * i;
    hash.add(place, word);
  }
  const unsigned plain = block_sum(hash.plain) + bytes, weighted = block_sum(hash.weighted);
  if (threadIdx.x == 0) args.out[2 * i64(blockIdx.x)] = plain, args.out[2 * i64(blockIdx.x) + 1] = weighted;
}
