// The matrix product of training, whose backward pass needs each operand in both orientations.
#include "tiles.h"

namespace zoo {
namespace {

// A column panel stays in L1 while BAND_ROWS rows pass by it from L2.
constexpr i64 DEPTH_STEP = 256, BAND_ROWS = 96, MAX_BLOCK = 768, MIN_BLOCK = 64;

// The output is cut into blocks, each of which one thread makes alone.
struct Blocks {
  i64 rows, columns, down, across;

  Blocks(const MatmulArgs& args, i64 threads)
      : down(ceil_div(args.rows, MAX_BLOCK)), across(ceil_div(args.columns, MAX_BLOCK)) {
    const auto is_even = [&] { return down * across % threads == 0 || down * across >= 8 * threads; };
    while (!is_even() && std::max(args.rows / down, args.columns / across) > MIN_BLOCK) {
      (args.rows / down > args.columns / across ? down : across)++;
    }
    rows = round_up(ceil_div(args.rows, down), TILE_ROWS);
    columns = round_up(ceil_div(args.columns, across), TILE_COLUMNS);
    down = ceil_div(args.rows, rows), across = ceil_div(args.columns, columns);
  }
};

void write_rows(const MatmulArgs& args, const float* sums, i64 stride, Range rows, Range columns) {
  with_type(args.out_dtype, [&, args](auto type) {
    for (i64 row = rows.begin; row < rows.end; row++, sums += stride) {
      auto* out = (decltype(type)*)args.out + row * args.columns;
      for (i64 c = columns.begin; c < columns.end; c += LANES) {
        Vec y = load(sums + c - columns.begin);
        if (args.bias) y += load_as(args.bias_dtype, args.bias, c, columns.end - c);
        if (args.accumulate) y += load(out + c, columns.end - c);
        store(out + c, y, columns.end - c);
      }
    }
  });
}

}  // namespace

void run(const MatmulArgs& args, const Worker& worker) {
  const Blocks blocks(args, worker.team_size);
  const i64 step = round_up(ceil_div(args.depth, ceil_div(args.depth, DEPTH_STEP)), LANES);
  const i64 stride = blocks.columns + 16;  // or a power of two would put a tile's rows in one cache set
  const i64 b_floats = ColumnPanels::floats(blocks.columns, step);
  float* const sums = worker.scratch(blocks.rows * stride + b_floats + RowPanels::floats(BAND_ROWS, step));

  worker.balance(blocks.down * blocks.across, [&](i64 block) {
    const i64 top = block / blocks.across * blocks.rows, left = block % blocks.across * blocks.columns;
    const i64 rows = std::min(blocks.rows, args.rows - top), columns = std::min(blocks.columns, args.columns - left);
    for (i64 k = 0; k < args.depth; k += step) {
      const ColumnPanels b{sums + blocks.rows * stride, std::min(step, args.depth - k)};
      const RowPanels a{b.data + b_floats, b.depth};
      b.pack(args.b, left, columns, k);
      for (i64 row = 0; row < rows; row += BAND_ROWS) {
        const i64 count = std::min(BAND_ROWS, rows - row);
        a.pack(args.a, top + row, count, k);
        multiply_panels(a, count, b, {0, columns}, sums + row * stride, stride, k > 0);
        if (k + step < args.depth) continue;
        write_rows(args, sums + row * stride, stride, {top + row, top + row + count}, {left, left + columns});
      }
    }
  });
}

}  // namespace zoo
