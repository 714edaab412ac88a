// Rows of a quantized matrix as floats: a table lookup + residual.
// Without `ids` it takes the rows in order, and `out` is in `dtype`: a piece of a weight for cuBLAS.
//
// A warp takes a group of eight rows at a time, which is whole sectors to read and to write.
// Grid: x over 16 rows, y over 16 groups.
#include "codes.cuh"

constexpr int N = ZOO_N, THREADS = 256, AT_ONCE = THREADS / (PANEL * PARTS), UNROLL = 4;

ZOO_KERNEL(widen, THREADS, 4, EmbedArgs) {
  const int width = args.width, groups = count_groups(args.coding, width), part = threadIdx.x % PARTS;
  const int first_group = blockIdx.y * UNROLL * AT_ONCE + threadIdx.x / (PANEL * PARTS);
  const i64 row = i64(blockIdx.x) * PANEL + threadIdx.x / PARTS % PANEL;
  if (row >= args.rows) return;
  const i64 id = (args.ids ? args.ids[row] : row) - args.first;
  const bool is_here = id >= 0 && id < args.count;
  const Place stored = stored_row(args.table, args.coding, width, is_here ? id : 0).at_part(part);

  unsigned words[UNROLL][PART_WORDS];
  float scales[UNROLL];
  ZOO_UNROLL
  for (int u = 0; u < UNROLL; u++) {
    const Place place = stored.after(min(first_group + u * AT_ONCE, groups - 1));
    scales[u] = is_here ? Pack<Fp16, 1>::load(place.scale)[0] : 0;
    ZOO_UNROLL
    for (int i = 0; i < PART_WORDS; i++) words[u][i] = *place.word(i);
  }
  ZOO_UNROLL
  for (int piece = 0; piece < UNROLL * RUNS; piece++) {
    const int u = piece / RUNS, run = piece % RUNS;
    const int start = (first_group + u * AT_ONCE) * GROUP + first_column_of(part, run) - args.coding.first_column;
    ZOO_UNROLL
    for (int i = 0; i < 4; i += N) {
      if (start + i < 0 || start + i >= width) continue;
      float x[N];
      ZOO_UNROLL
      for (int j = 0; j < N; j++) x[j] = scales[u] * unpack(codes_of(words[u], part, run), i + j);
      add_optional<float>(args.residual, row * width + start + i, x);
      store((ZOO_OUT*)args.out + row * width + start + i, x);
    }
  }
}
