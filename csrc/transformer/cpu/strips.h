// The inner loop of large products: a strip of packed weights times some vectors of tokens or pixels. Unlike `outer`,
// its strides are fixed, a single vector fills the pipeline too, and it fetches weights that do not lie in one run.
#pragma once

#include "products.h"

namespace zoo {

constexpr i64 PRODUCT_UNROLL = 4;

// Fetches the weights that are packed next a few lines at a time, while the products hide the wait.
struct WeightFetcher {
  uintptr_t row;
  i64 rows, bytes, stride, burst, done = 0;

  ZOO_INLINE void fetch_some() {
    for (i64 line = 0; rows > 0 && line < burst; line++) {
      prefetch_to_l2(row + done);
      if ((done += CACHE_LINE) >= bytes) done = 0, row += stride, rows--;
    }
  }
};

// Operands hold up to DEPTH units, padded with zeros to a multiple of PRODUCT_UNROLL. Rows are padded to MAX_ROWS.
template <class Math, i64 DEPTH, i64 STRIP>
struct StripProduct {
  static constexpr i64 MAX_ROWS = 8, FETCH_EVERY = 16;
  // Rows that are a power of two apart would share cache sets.
  static constexpr i64 WEIGHT_STRIDE = DEPTH + 16, INPUT_STRIDE = DEPTH + 2;

  // How often `multiply` calls the fetcher.
  static i64 fetches(i64 rows, i64 vectors, i64 depth) {
    return ceil_div(vectors, 3) * ceil_div(rows, vectors == 1 ? MAX_ROWS : OUTER_ROWS) * ceil_div(depth, FETCH_EVERY);
  }

  // sums[vector][row] = (or +=) weights[row] . input[vector]
  static void multiply(const float* weights, i64 rows, const Vec* input, i64 vectors, i64 depth, Vec* sums, bool add,
                       WeightFetcher& fetcher) {
    for (i64 left = vectors, count; left > 0; left -= count, input += count * INPUT_STRIDE, sums += count * STRIP) {
      count = left == 4 ? 2 : std::min<i64>(left, 3);
      const auto loop = count == 3 ? panel<OUTER_ROWS, 3> : count == 2 ? panel<OUTER_ROWS, 2> : panel<MAX_ROWS, 1>;
      loop(weights, rows, input, depth, sums, add, fetcher);
    }
  }

 private:
  template <int ROWS, int VECS>
  static ZOO_INLINE void step(Vec (&totals)[VECS][ROWS], const float* weights, const Vec* input) {
    Vec pixels[VECS];
    ZOO_UNROLL
    for (i64 v = 0; v < VECS; v++) pixels[v] = input[v * INPUT_STRIDE], hold(pixels[v]);
    ZOO_UNROLL
    for (i64 r = 0; r < ROWS; r++) {
      const Vec unit = (Vec)(Bits{} + read_raw<uint32_t>(weights + r * WEIGHT_STRIDE));
      ZOO_UNROLL
      for (i64 v = 0; v < VECS; v++) {
#if defined(__AVX512F__)
        // Some rows broadcast within the multiply-add, which saves instructions. If all did, the loads would queue.
        if (Math::DEPTH == 1 && r < 6 - VECS) {
          asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(totals[v][r]) : "v"(pixels[v]), "m"(weights[r * WEIGHT_STRIDE]));
          continue;
        }
#endif
        totals[v][r] = Math::multiply_add(totals[v][r], unit, pixels[v]);
        hold(totals[v][r]);
      }
    }
  }

  template <int ROWS, int VECS>
  static void panel(const float* weights, i64 rows, const Vec* input, i64 depth, Vec* sums, bool add,
                    WeightFetcher& shared_fetcher) {
    WeightFetcher fetcher = shared_fetcher;
    uintptr_t next_input = uintptr_t(input + VECS * INPUT_STRIDE);
    for (i64 row = 0; row < rows; row += ROWS, weights += ROWS * WEIGHT_STRIDE, sums += ROWS) {
      Vec totals[VECS][ROWS];
      ZOO_UNROLL
      for (i64 v = 0; v < VECS; v++) {
        ZOO_UNROLL
        for (i64 r = 0; r < ROWS; r++) {
          totals[v][r] = Vec{};
          if (r * sizeof(Vec) % CACHE_LINE == 0) prefetch(uintptr_t(sums + v * STRIP + r));
        }
      }
      for (i64 k = 0; k < depth; k += PRODUCT_UNROLL, next_input += CACHE_LINE) {
        if (k % FETCH_EVERY == 0) fetcher.fetch_some();
        prefetch_to_l2(next_input);
        prefetch(uintptr_t(weights + ROWS * WEIGHT_STRIDE) + k * ROWS * sizeof(float));
        ZOO_UNROLL
        for (i64 i = 0; i < PRODUCT_UNROLL; i++) step(totals, weights + k + i, input + k + i);
      }
      ZOO_UNROLL
      for (i64 v = 0; v < VECS; v++) {
        ZOO_UNROLL
        for (i64 r = 0; r < ROWS; r++) sums[v * STRIP + r] = add ? sums[v * STRIP + r] + totals[v][r] : totals[v][r];
      }
    }
    shared_fetcher = fetcher;
  }
};

}  // namespace zoo
