// The pieces of a general matrix product. Operands of any type and orientation are widened to floats as they are
// packed, so half types run at float32's speed on a processor that has no arithmetic for them.
#pragma once

#include "worker.h"

namespace zoo {

// As many sums as the registers hold.
constexpr i64 TILE_ROWS = LANES == 16 ? 12 : LANES == 8 ? 6 : 4;
constexpr i64 TILE_COLUMNS = 2 * LANES;

// Panels of WIDTH rows of a matrix, each laid out as [depth][WIDTH]. Rows past the end are zeros.
template <i64 WIDTH>
struct Panels {
  float* data;
  i64 depth;

  // A narrow panel is written in whole vectors, each over the tail of the one before. The last needs a margin.
  static constexpr i64 floats(i64 rows, i64 depth) { return ceil_div(rows, WIDTH) * (depth * WIDTH + LANES); }

  float* at(i64 row, i64 k = 0) const { return data + row / WIDTH * (depth * WIDTH + LANES) + k * WIDTH + row % WIDTH; }

  void pack(const Matrix& matrix, i64 first_row, i64 rows, i64 first_k = 0) const {
    with_type(matrix.dtype, [&](auto type) {
      const auto* from = (const decltype(type)*)matrix.data + first_row * matrix.stride + first_k * matrix.depth_stride;
      matrix.depth_stride == 1 ? pack_turning(from, matrix.stride, rows)
                               : pack_straight(from, matrix.depth_stride, rows);
    });
  }

 private:
  static constexpr i64 STEP = std::min(WIDTH, LANES), GROUP = 8;

  template <class T>
  void pack_straight(const T* from, i64 stride, i64 rows) const {
    for (i64 first = 0; first < depth; first += GROUP) {
      const i64 count = std::min(GROUP, depth - first);
      for (i64 row = 0; row < round_up(rows, WIDTH); row += STEP) {
        float* to = at(row, first);
        for (i64 k = 0; k < count; k++) {
          prefetch(uintptr_t(from) + ((first + k + GROUP) * stride + row) * sizeof(T));
          store(to + k * WIDTH, row < rows ? load(from + (first + k) * stride + row, rows - row) : Vec{});
        }
      }
    }
  }

  template <class T>
  void pack_turning(const T* from, i64 stride, i64 rows) const {
    for (i64 row = 0; row < round_up(rows, WIDTH); row += STEP) {
      float* to = at(row);
      for (i64 k = 0, left = depth; left > 0; k += LANES, left -= LANES) {
        Vec block[LANES];
        ZOO_UNROLL
        for (i64 i = 0; i < LANES; i++) {
          if (i < STEP) prefetch(uintptr_t(from) + ((row + i + STEP) * stride + k) * sizeof(T));
          block[i] = i < STEP && row + i < rows ? load(from + (row + i) * stride + k, left) : Vec{};
        }
        transpose(block);
        ZOO_UNROLL
        for (i64 i = 0; i < LANES; i++) {
          if (i < left) store(to + (k + i) * WIDTH, block[i]);
        }
      }
    }
  }
};

using RowPanels = Panels<TILE_ROWS>;
using ColumnPanels = Panels<TILE_COLUMNS>;

// out[r][c] = (or +=) the sum over k of a[r * row_step + k * depth_step] * b[k][c], for one tile.
ZOO_INLINE void multiply_tile(const float* a, i64 row_step, i64 depth_step, const float* b, i64 depth, float* out,
                              i64 out_stride, bool add) {
  Vec totals[TILE_ROWS][2] = {};
  ZOO_UNROLL
  for (i64 r = 0; r < TILE_ROWS; r++) prefetch(uintptr_t(out + r * out_stride));
#pragma GCC unroll 4
  for (i64 k = 0; k < depth; k++) {
    const Vec low = load(b + k * TILE_COLUMNS), high = load(b + k * TILE_COLUMNS + LANES);
    ZOO_UNROLL
    for (i64 r = 0; r < TILE_ROWS; r++) {
      const Vec x = splat(a[r * row_step + k * depth_step]);
      totals[r][0] += x * low;
      totals[r][1] += x * high;
    }
  }
  ZOO_UNROLL
  for (i64 r = 0; r < TILE_ROWS; r++) {
    ZOO_UNROLL
    for (i64 v = 0; v < 2; v++) {
      float* to = out + r * out_stride + v * LANES;
      store(to, add ? load(to) + totals[r][v] : totals[r][v]);
    }
  }
}

// The same for whole panels. `out` has room for whole tiles.
inline void multiply_panels(const RowPanels& a, i64 rows, const ColumnPanels& b, Range columns, float* out,
                            i64 out_stride, bool add) {
  for (i64 c = columns.begin; c < columns.end; c += TILE_COLUMNS) {
    for (i64 r = 0; r < rows; r += TILE_ROWS) {
      multiply_tile(a.at(r), 1, TILE_ROWS, b.at(c), a.depth, out + r * out_stride + c, out_stride, add);
    }
  }
}

}  // namespace zoo
