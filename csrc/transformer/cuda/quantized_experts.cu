// A projection of the chosen experts, with quantized weights. Grid: x over tiles of PAIRS pairs, y over groups.
//
// Going up, a pair is a feature's gate and up. Going down it is two features, and experts_sum.cu adds up the slots.
// A block takes its expert's slots ROWS at a time: beyond those the weights come from L2.
#include "activations.cuh"
#include "quantized.cuh"

constexpr bool UP = ZOO_UP;

ZOO_KERNEL(quantized_experts, THREADS, RESIDENT_BLOCKS, ExpertsArgs) {
  int next = args.routing.firsts[blockIdx.y];
  if (next < 0) return;
  const int width = args.input.width, features = args.features, top_k = args.routing.top_k;
  const int tile = blockIdx.x * PAIRS * (UP ? 1 : 2);
  const i64 matrix = args.routing.choices[next] * (UP ? 2 : 1) * args.features;
  const Quad quad(args.coding, width, [&](int local, bool is_second) {
    const int feature = tile + local + (!UP && is_second ? PAIRS : 0), half = UP && is_second ? features : 0;
    return stored_row(args.weights, args.coding, width, matrix + half + (feature < features ? feature : 0));
  });
  const InputRows rows{args.input, 0, 1, nullptr};

  while (next >= 0) {
    Reader readers[Sums::READS] = {};
    int slot = -1;
    for (int row = 0; row < ROWS && next >= 0; row++, next = ROWS == 1 ? -1 : args.routing.nexts[next]) {
      ZOO_UNROLL
      for (int i = 0; i < Sums::READS; i++) readers[i].row = row == Sums::row_to_read(i) ? next : readers[i].row;
      if (row == row_to_finish()) slot = next;
    }
    ZOO_UNROLL
    for (int i = 0; i < Sums::READS; i++) readers[i].row /= UP ? top_k : 1;
    multiply(quad, rows, readers, [&](int local, float (&first)[1], float (&second)[1]) {
      if (slot < 0 || tile + local >= features) return;
      const i64 at = i64(slot) * features + tile + local;
      if (UP) {
        const float y[1] = {activate(args.activation, first[0]) * second[0]};
        store((T*)args.out + at, y);
      } else {
        args.partials[at] = first[0];
        if (tile + local + PAIRS < features) args.partials[at + PAIRS] = second[0];
      }
    });
    if (ROWS == 1) return;  // a single row has no other slot here
    __syncthreads();        // before the next slots write over the partial sums
  }
}
