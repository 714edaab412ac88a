// A block's product of PAIRS pairs of quantized rows with ROWS rows of the input.
//
// One 16-byte load is a word of each of four neighbouring rows: a quad. Lane 4 g + t takes part t of quad g % QUADS,
// and the first half of the quads hold the pairs' first features. With only four quads, which makes twice the blocks,
// the two halves of a warp are slices that take different groups. So do the warps. In each round a lane loads UNROLL
// groups, its steps. A group's sum is taken over the bare integers, and then scaled in float32.
#pragma once

#include "codes.cuh"
#include "input.cuh"

using T = ZOO_T;
using In = ZOO_IN;
constexpr int N = ZOO_N;                // 4 if the input is aligned and is just the stored groups, else 1
constexpr int TOGETHER = ZOO_TOGETHER;  // rows in one load: 4, or 1 if a quad's rows may lie anywhere
constexpr int QUADS = ZOO_QUADS, SLICES = 8 / QUADS, PAIRS = 2 * QUADS, SHARES = WARPS * SLICES;
constexpr int ROWS = ZOO_ROWS, UNROLL = ZOO_UNROLLED;
constexpr int RESIDENT_BLOCKS = ZOO_TENSOR_CORES || ROWS == 1 ? 2 : 1;
static_assert(PAIRS * ROWS <= THREADS && ROWS <= MAX_ROWS, "a thread finishes one pair for one row");

using InputRows = Rows<In, T, N>;

ZOO_DEVICE int own_part() { return lane_index() % PARTS; }
ZOO_DEVICE int own_quad() { return lane_index() / PARTS % QUADS; }
ZOO_DEVICE int own_slice() { return lane_index() / PARTS / QUADS; }
ZOO_DEVICE int own_share() { return warp_index() * SLICES + own_slice(); }
ZOO_DEVICE int row_to_finish() { return threadIdx.x / PAIRS; }

// A lane's part of one group, for the four rows of its quad.
struct Piece {
  unsigned words[4][PART_WORDS];
  Pack<Fp16, TOGETHER> scales[4 / TOGETHER];

  ZOO_DEVICE unsigned codes(int r, int run) const { return codes_of(words[r], own_part(), run); }
  ZOO_DEVICE float scale(int r) const { return scales[r / TOGETHER][r % TOGETHER]; }
};

// A lane's place in the weights, at the first step of a round.
struct Quad {
  Place places[4 / TOGETHER];
  int group = own_share();
  const int groups, first_column;

  // locate(pair, is_second) gives the start of the stored row for one of the block's features.
  template <class Locate>
  ZOO_DEVICE Quad(const Coding& coding, int width, Locate locate)
      : groups(count_groups(coding, width)), first_column(N > 1 ? 0 : coding.first_column) {
    ZOO_UNROLL
    for (int r = 0; r < 4 / TOGETHER; r++) {
      places[r] = locate(4 * own_quad() % PAIRS + r, 4 * own_quad() >= PAIRS).at_part(own_part()).after(group);
    }
  }

  ZOO_DEVICE bool has(int step) const { return group + step * SHARES < groups; }

  // The input's column at which a run starts. Past the last group the scales are zero, so any group will do.
  ZOO_DEVICE int column(int step, int run) const {
    return min(group + step * SHARES, groups - 1) * GROUP - first_column + first_column_of(own_part(), run);
  }

  ZOO_DEVICE Piece load(int step) const {
    Piece piece;
    ZOO_UNROLL
    for (int r = 0; r < 4 / TOGETHER; r++) {
      const Place place = places[r].after(step * SHARES);
      ZOO_UNROLL
      for (int i = 0; i < PART_WORDS; i++) {
        if (TOGETHER == 1) {
          piece.words[r][i] = has(step) ? *place.word(i) : 0;
        } else {
          const uint4 four = has(step) ? load_streaming_now((const uint4*)place.word(i)) : uint4{};
          piece.words[0][i] = four.x, piece.words[1][i] = four.y, piece.words[2][i] = four.z,
          piece.words[3][i] = four.w;
        }
      }
      piece.scales[r] = Pack<Fp16, TOGETHER>::stream(place.scale, has(step));
    }
    return piece;
  }

  ZOO_DEVICE void prefetch() const {
    ZOO_UNROLL
    for (int step = 0; step < UNROLL; step++) {
      if (!has(step)) return;
      const Place place = places[0].after(step * SHARES);
      ZOO_UNROLL
      for (int i = 0; i < PART_WORDS; i++) prefetch_to_l2(place.word(i));
      prefetch_to_l2(place.scale);
    }
  }

  ZOO_DEVICE void next_round() {
    group += UNROLL * SHARES;
    ZOO_UNROLL
    for (int r = 0; r < 4 / TOGETHER; r++) places[r] = places[r].after(UNROLL * SHARES);
  }
};

// A row of the input that a lane reads. Stored columns that it lacks count as zero.
struct Reader {
  int row;
  Moments moments;

  ZOO_DEVICE void read(const InputRows& rows, int k, float (&x)[4]) const {
    ZOO_UNROLL
    for (int i = 0; i < 4; i += N) {
      float some[N] = {};
      if (N > 1 || (k + i >= 0 && k + i < rows.width)) rows.read(row, moments, k + i, some);
      ZOO_UNROLL
      for (int j = 0; j < N; j++) x[i + j] = some[j];
    }
  }
};

#if ZOO_TENSOR_CORES

// Rows g and g + 8 of the 16 x 16 operand are two rows of the lane's quad. Lanes 4 g to 4 g + 3 also make column g of
// the other operand: a row of the input, at their slice's group. With fewer rows than quads, the spare columns hold
// the next steps, so FOLD steps share that work. A result is dropped unless its row and column are of the same group.
struct Sums {
  static constexpr int COLUMNS = ROWS < QUADS ? ROWS : QUADS, FOLD = QUADS / COLUMNS, READS = ROWS / COLUMNS;
  float totals[READS][2][4] = {};  // for the results' columns 2 t and 2 t + 1, and the rows of the quad

  static ZOO_DEVICE int row_to_read(int i) { return i * COLUMNS + own_quad() % COLUMNS; }

  static ZOO_DEVICE Pack<T, 4> operand(const InputRows& rows, const Reader& reader, int k) {
    if (N > 1 && NORM == NORM_NONE && IS_SAME<In, T>) return Pack<T, 4>::load((const T*)rows.row(reader.row) + k);
    float x[4];
    reader.read(rows, k, x);
    return Pack<T, 4>::round(x);
  }

  ZOO_DEVICE void add(const Quad& quad, const Piece (&pieces)[UNROLL], const InputRows& rows, const Reader* readers) {
    Pack<T, 4> inputs[(UNROLL + FOLD - 1) / FOLD][RUNS][READS];
    ZOO_UNROLL
    for (int step = 0; step < UNROLL; step += FOLD) {
      ZOO_UNROLL
      for (int i = 0; i < RUNS * READS; i++) {
        const int k = quad.column(step + own_quad() / COLUMNS, i / READS);
        inputs[step / FOLD][i / READS][i % READS] = operand(rows, readers[i % READS], k);
      }
    }
    ZOO_UNROLL
    for (int step = 0; step < UNROLL; step++) {
      float sums[READS][2][4] = {};
      ZOO_UNROLL
      for (int i = 0; i < RUNS * 2; i++) {
        const int run = i / 2, two = i % 2;
        const unsigned top = pieces[step].codes(2 * two, run), bottom = pieces[step].codes(2 * two + 1, run);
        const unsigned a[4] = {unpack_two<T>(top, 0), unpack_two<T>(bottom, 0), unpack_two<T>(top, 1),
                               unpack_two<T>(bottom, 1)};
        ZOO_UNROLL
        for (int j = 0; j < READS; j++) mma_m16n8k16(T{}, sums[j][two], a, inputs[step / FOLD][run][j].words);
      }
      ZOO_UNROLL
      for (int i = 0; i < READS * 8; i++) {
        const int j = i / 8, c = i / 4 % 2, r = i % 4;
        if (COLUMNS == 1 && c != step % 2) continue;  // the next line's answer, but known when compiling
        const bool counts = (2 * own_part() + c) / COLUMNS == own_slice() * FOLD + step % FOLD;
        const float scaled = totals[j][c][r] + pieces[step].scale(r) * sums[j][r / 2][r % 2 * 2 + c];
        totals[j][c][r] = counts ? scaled : totals[j][c][r];
      }
    }
  }

  // One lane of each four calls put(row, the totals of the quad).
  template <class Put>
  ZOO_DEVICE void collect(Put put) {
    ZOO_UNROLL
    for (int i = 0; i < READS * (COLUMNS > 1 ? 2 : 1); i++) {
      const int j = i / 2, c = i % 2, column = 2 * own_part() + c;
      ZOO_UNROLL
      for (int r = 0; r < 4; r++) {
        float& total = totals[j][c][r];
        if (COLUMNS == 1) total += totals[j][1][r];
        if (COLUMNS <= 2) total += __shfl_xor_sync(ALL_LANES, total, 1);
        if (COLUMNS <= 4) total += __shfl_xor_sync(ALL_LANES, total, 2);
      }
      if (column < COLUMNS) put(j * COLUMNS + column, totals[j][c]);
    }
  }
};

#else

struct Sums {
  static constexpr int READS = ROWS;
  float totals[ROWS][4] = {};

  static ZOO_DEVICE int row_to_read(int i) { return i; }

  ZOO_DEVICE void add(const Quad& quad, const Piece (&pieces)[UNROLL], const InputRows& rows, const Reader* readers) {
    ZOO_UNROLL
    for (int i = 0; i < UNROLL * ROWS; i++) {
      const int step = i / ROWS, row = i % ROWS;
      float sums[4] = {};
      ZOO_UNROLL
      for (int run = 0; run < RUNS; run++) {
        float x[4];
        readers[row].read(rows, quad.column(step, run), x);
        ZOO_UNROLL
        for (int j = 0; j < 16; j++) sums[j / 4] += unpack(pieces[step].codes(j / 4, run), j % 4) * x[j % 4];
      }
      ZOO_UNROLL
      for (int r = 0; r < 4; r++) totals[row][r] += pieces[step].scale(r) * sums[r];
    }
  }

  template <class Put>
  ZOO_DEVICE void collect(Put put) {
    ZOO_UNROLL
    for (int row = 0; row < ROWS; row++) {
      ZOO_UNROLL
      for (int r = 0; r < 4; r++) totals[row][r] = warp_sum<PARTS>(totals[row][r]);
      if (own_part() == 0) put(row, totals[row]);
    }
  }
};

#endif

// The whole block calls this, with a reader for each `Sums::row_to_read`.
// If `row_to_finish()` is below ROWS, finish(pair, first, second) gets two of that row's products.
template <class Finish>
ZOO_DEVICE void multiply(Quad quad, const InputRows& rows, const Reader (&readers)[Sums::READS], Finish finish) {
  Sums sums;
#pragma unroll 1
  for (; quad.group - own_slice() < quad.groups; quad.next_round()) {  // a warp stays together
    Piece pieces[UNROLL];
    ZOO_UNROLL
    for (int step = 0; step < UNROLL; step++) pieces[step] = quad.load(step);
    __syncwarp();  // or the compiler puts off some of these loads until the first have arrived
    sums.add(quad, pieces, rows, readers);
  }

  float* const partials = shared_memory() + STATISTICS_FLOATS;  // [SHARES, ROWS, 2, PAIRS]
  sums.collect([&](int row, const float (&totals)[4]) {
    store(partials + (own_share() * ROWS + row) * 2 * PAIRS + 4 * own_quad(), totals);
  });
  __syncthreads();
  if (row_to_finish() >= ROWS) return;
  const int pair = threadIdx.x % PAIRS;
  float first[1] = {}, second[1] = {};
  ZOO_UNROLL
  for (int share = 0; share < SHARES; share++) {
    const float* const from = partials + (share * ROWS + row_to_finish()) * 2 * PAIRS + pair;
    first[0] += from[0], second[0] += from[PAIRS];
  }
  finish(pair, first, second);
}
