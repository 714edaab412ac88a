// A hash of each chunk of many tensors. zoo/ops/diffusion/hashing.py defines it.
#include "worker.h"

namespace zoo {
namespace {

constexpr i64 LINE = 64;  // a chunk is padded with zeros to a multiple of this
constexpr uint32_t KEY_STEP = 0x9e3779b2;

struct Hash {
  Bits keys = (Bits)lane_indices() * KEY_STEP + 1, plain{}, weighted{};

  ZOO_INLINE void add_line(const unsigned char* line) {
    ZOO_UNROLL
    for (i64 byte = 0; byte < LINE; byte += sizeof(Bits)) {
      Bits x = read_raw<Bits>(line + byte) ^ keys;
      x = (x ^ (x >> 16)) * 0x7feb352du;
      x = (x ^ (x >> 15)) * 0x846ca68bu;
      x ^= x >> 16;
      plain += x, weighted += x * keys, keys += uint32_t(LANES * KEY_STEP);
    }
  }
};

}  // namespace

void run(const FingerprintArgs& args, const Worker& worker) {
  worker.balance(args.chunks, [&](i64 chunk) {
    const auto is_past = [](i64 chunk, const ByteRun& run) { return chunk < run.first_chunk; };
    const ByteRun run = std::upper_bound(args.runs, args.runs + args.count, chunk, is_past)[-1];
    const i64 begin = (chunk - run.first_chunk) * args.chunk_bytes;
    const i64 bytes = std::min(args.chunk_bytes, run.bytes - begin), whole = bytes / LINE * LINE;
    const unsigned char* const data = run.data + begin;
    Hash hash;
    for (i64 byte = 0; byte < whole; byte += LINE) {
      prefetch(uintptr_t(data + byte) + 2048);
      hash.add_line(data + byte);
    }
    if (whole < bytes) {
      unsigned char last[LINE] = {};
      std::memcpy(last, data + whole, bytes - whole);
      hash.add_line(last);
    }
    uint32_t plain = bytes, weighted = 0;
    for (int lane = 0; lane < LANES; lane++) plain += hash.plain[lane], weighted += hash.weighted[lane];
    args.out[2 * chunk] = plain, args.out[2 * chunk + 1] = weighted;
  });
}

}  // namespace zoo
