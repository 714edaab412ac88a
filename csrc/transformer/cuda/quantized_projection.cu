// Norm + product with quantized weights + epilogue.
//
// Grid: x over tiles of PAIRS pairs, and within each over batches of ROWS rows, which so find the weights in L2.
#include "outputs.cuh"
#include "quantized.cuh"

using Outputs = ZOO_OUTPUTS<T, ZOO_OUT, PANEL>;

ZOO_KERNEL(quantized_projection, THREADS, RESIDENT_BLOCKS, Outputs::Args) {
  const Outputs outputs{args};
  const int width = args.input.width, batches = ceil_div(args.input.rows, ROWS);
  const int tile = blockIdx.x / batches * PAIRS, first_row = blockIdx.x % batches * ROWS;
  const InputRows rows{args.input, first_row, min(ROWS, int(args.input.rows) - first_row), shared_memory()};
  const Quad quad(outputs.coding(), width, [&](int local, bool is_second) {
    const Pair pair = outputs.pair(tile + local < outputs.pairs() ? tile + local : 0);
    const Feature feature = is_second ? pair.second : pair.first;
    return stored_row(feature.projection->weight, feature.projection->coding, width, feature.index);
  });

  if (NORM != NORM_NONE) quad.prefetch();  // memory works on these while the block takes the statistics
  rows.measure();
  Reader readers[Sums::READS];
  ZOO_UNROLL
  for (int i = 0; i < Sums::READS; i++) {
    const int row = min(Sums::row_to_read(i), rows.count - 1);
    readers[i] = {row, rows.moments(row)};
  }
  multiply(quad, rows, readers, [&](int local, float (&first)[1], float (&second)[1]) {
    if (row_to_finish() >= rows.count || tile + local >= outputs.pairs()) return;
    outputs.finish(tile + local, first_row + row_to_finish(), first, second);
  });
  if (ZOO_WRITES_NORMED && tile == 0) rows.write(args.input.normed);
}
