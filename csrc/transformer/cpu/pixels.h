// Moves pixels between an image, where channels lie side by side, and vectors, where each lane is a pixel.
#pragma once

#include "products.h"

namespace zoo {

// For each lane, the index of a pixel in its image, or NOWHERE.
using Pixels = i64[LANES];
constexpr i64 NOWHERE = -1;
constexpr i64 MAX_GATHER = 512;  // units

// The corners of LANES consecutive square tiles of the result.
struct Corners {
  i64 count, image[LANES], y[LANES], x[LANES];

  static i64 total(const ConvArgs& args, i64 tile) {
    return args.batch * ceil_div(args.out_height, tile) * ceil_div(args.out_width, tile);
  }

  Corners(const ConvArgs& args, i64 tile, i64 vector) : count(std::min(LANES, total(args, tile) - vector * LANES)) {
    const i64 down = ceil_div(args.out_height, tile), across = ceil_div(args.out_width, tile), first = vector * LANES;
    i64 n = first / across / down, row = first / across % down, column = first % across;
    for (i64 lane = 0; lane < LANES; lane++) {
      image[lane] = n, y[lane] = row * tile, x[lane] = column * tile;
      if (++column == across) column = 0, row++;
      if (row == down) row = 0, n++;
    }
  }

  void inputs(const ConvArgs& args, i64 dy, i64 dx, Pixels& pixels) const {
    for (i64 lane = 0; lane < LANES; lane++) {
      const i64 row = (y[lane] * args.stride + dy - args.padding) >> args.doubles;
      const i64 column = (x[lane] * args.stride + dx - args.padding) >> args.doubles;
      pixels[lane] = locate(lane, row, column, args.height, args.width);
    }
  }

  void outputs(const ConvArgs& args, i64 dy, i64 dx, Pixels& pixels) const {
    for (i64 lane = 0; lane < LANES; lane++) {
      pixels[lane] = locate(lane, y[lane] + dy, x[lane] + dx, args.out_height, args.out_width);
    }
  }

 private:
  i64 locate(i64 lane, i64 row, i64 column, i64 height, i64 width) const {
    const bool inside = lane < count && uint64_t(row) < uint64_t(height) && uint64_t(column) < uint64_t(width);
    return inside ? (image[lane] * height + row) * width + column : NOWHERE;
  }
};

// `transpose` in half the shuffles on AVX2, which has no single one that interleaves whole vectors.
ZOO_INLINE void turn(Vec (&rows)[LANES]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  Vec pairs[8], quads[8];
  ZOO_UNROLL
  for (i64 i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]), pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  ZOO_UNROLL
  for (i64 i = 0; i < 4; i++) {
    const Vec a = pairs[i / 2 * 4 + i % 2], b = pairs[i / 2 * 4 + i % 2 + 2];
    quads[2 * i] = _mm256_shuffle_ps(a, b, 0x44), quads[2 * i + 1] = _mm256_shuffle_ps(a, b, 0xee);
  }
  ZOO_UNROLL
  for (i64 i = 0; i < 4; i++) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
#else
  transpose(rows);
#endif
}

// to[k] = unit k of each pixel's `count` channels from `first` on. Writes whole groups of LANES.
template <class Math>
void gather(const ConvArgs& args, const Pixels& pixels, i64 first, i64 count, Vec* to) {
  using Stored = typename Math::Stored;
  constexpr i64 STEP = LANES * Math::DEPTH;
  static constexpr Stored ZEROS[MAX_GATHER * Math::DEPTH] = {};
  const Stored* from[LANES];
  for (i64 i = 0; i < LANES; i++) {
    from[i] = pixels[i] == NOWHERE ? ZEROS : (const Stored*)args.input + pixels[i] * args.channels + first;
  }
  for (const Stored* pixel : from) prefetch_to_l2(uintptr_t(pixel + count));  // for the next call
  Vec block[LANES];
  i64 c = 0;
  if constexpr (std::is_same_v<Math, Widened<Bf16>>) {  // turned as pairs, which halves the shuffles
    for (; c + 2 * LANES <= count; c += 2 * LANES) {
      ZOO_UNROLL
      for (i64 i = 0; i < LANES; i++) block[i] = read_raw<Vec>(from[i] + c);
      turn(block);
      ZOO_UNROLL
      for (i64 i = 0; i < LANES; i++) *to++ = (Vec)((Bits)block[i] << 16), *to++ = (Vec)((Bits)block[i] & 0xffff0000);
    }
  }
  for (; c < count; c += STEP) {
    ZOO_UNROLL
    for (i64 i = 0; i < LANES; i++) block[i] = Math::units(from[i] + c, count - c);
    turn(block);
    ZOO_UNROLL
    for (i64 i = 0; i < LANES; i++) *to++ = block[i];
  }
}

// Each pixel's `count` features from `first` on = sums + bias + residual. Reads whole groups of LANES.
void scatter(const ConvArgs& args, const Pixels& pixels, i64 first, i64 count, const Vec* sums);

}  // namespace zoo
