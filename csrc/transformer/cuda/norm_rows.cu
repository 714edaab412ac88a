// LayerNorm, RMSNorm or a cast, with a scale and a residual. Grid: x over rows.
#include "input.cuh"

ZOO_KERNEL(norm_rows, THREADS, 4, NormArgs) {
  const Rows<ZOO_IN, ZOO_T, ZOO_N> rows{args.input, int(blockIdx.x), 1, shared_memory()};
  rows.measure();
  rows.write((ZOO_OUT*)args.out, args.scale, args.residual);
}
