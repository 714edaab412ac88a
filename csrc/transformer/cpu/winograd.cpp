// Winograd's convolution of size 3, in float32. A tile of the input and the kernel are both evaluated at a few points,
// multiplied there, and interpolated back: 36 products make 4 by 4 pixels, where direct sums need 144.
#include "conv.h"

namespace zoo {
namespace {

// Each of these is the method along one axis. `TAPS` pixels, found `offset` from the tile's corner, and three weights
// become `POINTS` values each, whose products become `TILE` pixels. All divisions are left to that last step.

// At 0, 1, -1 and infinity.
struct Two {
  static constexpr i64 TILE = 2, TAPS = 4, POINTS = 4;
  static constexpr i64 offset(i64 tap) { return tap; }

  static ZOO_INLINE void input(const Vec* d, Vec* v) {
    v[0] = d[0] - d[2], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
  }
  static ZOO_INLINE void weights(const Vec* g, Vec* u) {
    u[0] = g[0], u[1] = g[0] + g[2] + g[1], u[2] = g[0] + g[2] - g[1], u[3] = g[2];
  }
  static ZOO_INLINE void output(const Vec* m, Vec* y) {
    y[0] = m[0] + 0.5f * (m[1] + m[2]), y[1] = m[3] + 0.5f * (m[1] - m[2]);
  }
};

// At 0, A, -A, B, -B and infinity. These lose less to rounding than the usual 1 and 2.
struct Four {
  static constexpr i64 TILE = 4, TAPS = 6, POINTS = 6;
  static constexpr float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;
  static constexpr i64 offset(i64 tap) { return tap; }

  static ZOO_INLINE void input(const Vec* d, Vec* v) {
    const Vec even_a = d[4] - BB * d[2], odd_a = d[3] - BB * d[1], even_b = d[4] - AA * d[2], odd_b = d[3] - AA * d[1];
    v[0] = d[4] - (AA + BB) * d[2] + AA * BB * d[0], v[5] = d[5] - (AA + BB) * d[3] + AA * BB * d[1];
    v[1] = even_a + A * odd_a, v[2] = even_a - A * odd_a, v[3] = even_b + B * odd_b, v[4] = even_b - B * odd_b;
  }
  static ZOO_INLINE void weights(const Vec* g, Vec* u) {
    const Vec even_a = g[0] + AA * g[2], even_b = g[0] + BB * g[2];
    u[0] = g[0], u[5] = g[2];
    u[1] = even_a + A * g[1], u[2] = even_a - A * g[1], u[3] = even_b + B * g[1], u[4] = even_b - B * g[1];
  }
  static ZOO_INLINE void output(const Vec* m, Vec* y) {
    constexpr float OF_A = 1 / (2 * AA * (AA - BB)), OF_B = 1 / (2 * BB * (BB - AA));
    const Vec even_a = OF_A * (m[1] + m[2]), odd_a = OF_A * A * (m[1] - m[2]);
    const Vec even_b = OF_B * (m[3] + m[4]), odd_b = OF_B * B * (m[3] - m[4]);
    y[0] = even_a + even_b + 1 / (AA * BB) * m[0], y[1] = odd_a + odd_b;
    y[2] = AA * even_a + BB * even_b, y[3] = m[5] + AA * odd_a + BB * odd_b;
  }
};

// For an input whose pixels each stand for two, which is zero at -1. That leaves 0, 1, B, -B and infinity.
struct FourDoubled {
  static constexpr i64 TILE = 4, TAPS = 4, POINTS = 5;
  static constexpr float B = 2, BB = B * B;
  static constexpr i64 offset(i64 tap) { return 2 * tap; }

  static ZOO_INLINE void input(const Vec* d, Vec* v) {
    v[0] = d[2] - (1 + BB) * d[1] + BB * d[0], v[4] = d[3] - (1 + BB) * d[2] + BB * d[1];
    v[1] = d[2] - BB * d[1], v[2] = v[3] = d[2] - d[1];
  }
  static ZOO_INLINE void weights(const Vec* g, Vec* u) {
    const Vec even = g[0] + BB * g[2];
    u[0] = g[0], u[1] = g[0] + g[1] + g[2], u[2] = even + B * g[1], u[3] = even - B * g[1], u[4] = g[2];
  }
  static ZOO_INLINE void output(const Vec* m, Vec* y) {
    constexpr float OF_B = 1 / (2 * BB * (BB - 1));
    const Vec one = 1 / (1 - BB) * m[1], plus = OF_B * (1 + B) * m[2], minus = OF_B * (1 - B) * m[3];
    const Vec even = plus + minus, odd = B * (plus - minus);
    y[0] = one + even + 1 / BB * m[0], y[1] = one + odd, y[2] = one + BB * even, y[3] = one + BB * odd + m[4];
  }
};

// Applies `transform`, from IN values to OUT, along both axes.
template <i64 IN, i64 OUT, void transform(const Vec*, Vec*), class Read, class Write>
ZOO_INLINE void both_axes(Read read, Write write) {
  Vec half[IN][OUT];
  ZOO_UNROLL
  for (i64 y = 0; y < IN; y++) {
    Vec row[IN];
    ZOO_UNROLL
    for (i64 x = 0; x < IN; x++) row[x] = read(y * IN + x);
    transform(row, half[y]);
  }
  ZOO_UNROLL
  for (i64 x = 0; x < OUT; x++) {
    Vec column[IN], result[OUT];
    ZOO_UNROLL
    for (i64 y = 0; y < IN; y++) column[y] = half[y][x];
    transform(column, result);
    ZOO_UNROLL
    for (i64 y = 0; y < OUT; y++) write(y * OUT + x, result[y]);
  }
}

template <class Axis>
struct Winograd {
  using Math = Widened<float>;
  static constexpr i64 TILE = Axis::TILE, TAPS = Axis::TAPS, POINTS = Axis::POINTS, POSITIONS = POINTS * POINTS;
  static constexpr i64 DEPTH = 64, STRIP = LANES == 16 ? 32 : 16, MAX_VECTORS = 6, MAX_SUM_BYTES = 4 << 20;
  const ConvArgs& args;

  void pack_input(i64 vector, const Chunk& chunk, Vec* to, i64 stride) const {
    constexpr i64 STEP = 32;
    const Corners corners(args, TILE, vector);
    Pixels pixels[TAPS * TAPS];
    for (i64 i = 0; i < TAPS * TAPS; i++)
      corners.inputs(args, Axis::offset(i / TAPS), Axis::offset(i % TAPS), pixels[i]);
    const auto read = with_type(args.dtype, [](auto type) { return gather<Widened<decltype(type)>>; });
    Vec tiles[TAPS * TAPS][STEP + 2];
    for (i64 first = 0; first < chunk.count; first += STEP) {
      const i64 count = std::min(STEP, chunk.count - first);
      for (i64 i = 0; i < TAPS * TAPS; i++) read(args, pixels[i], chunk.first + first, count, tiles[i]);
      for (i64 c = 0; c < round_up(count, PRODUCT_UNROLL); c++, to++) {
        both_axes<TAPS, POINTS, Axis::input>([&](i64 i) { return tiles[i][c]; },
                                             [&](i64 i, Vec v) { to[i * stride] = v; });
      }
    }
  }

  ZOO_INLINE void pack_weights(i64 feature, const Chunk& chunk, float* to, i64 stride) const {
    with_type(args.dtype, [&](auto type) __attribute__((always_inline)) {
      const i64 channels = args.channels;
      const auto* from = (const decltype(type)*)args.weight + feature * 9 * channels + chunk.first;
      for (i64 c = 0, left = chunk.count; left > 0; c += LANES, left -= LANES) {
        Vec taps[9];
        if (left >= LANES) {
          ZOO_UNROLL
          for (i64 i = 0; i < 9; i++) taps[i] = load(from + i * channels + c);
        } else {
          Vec part[9];
          for (i64 i = 0; i < 9; i++) part[i] = load_part(from + i * channels + c, left);
          ZOO_UNROLL
          for (i64 i = 0; i < 9; i++) taps[i] = part[i];
        }
        both_axes<3, POINTS, Axis::weights>([&](i64 i) { return taps[i]; },
                                            [&](i64 i, Vec u) { store(to + i * stride + c, u); });
      }
    });
  }

  void finish(i64 vector, i64 first, i64 count, const Vec* sums, i64 stride) const {
    Vec tiles[TILE * TILE][STRIP + 2];
    for (i64 f = 0; f < count; f++) {
      both_axes<POINTS, TILE, Axis::output>([&](i64 i) { return sums[i * stride + f]; },
                                            [&](i64 i, Vec y) { tiles[i][f] = y; });
    }
    const Corners corners(args, TILE, vector);
    for (i64 i = 0; i < TILE * TILE; i++) {
      Pixels pixels;
      corners.outputs(args, i / TILE, i % TILE, pixels);
      scatter(args, pixels, first, count, tiles[i]);
    }
  }
};

}  // namespace

void run_winograd(const ConvArgs& args, i64 tile, const Worker& worker) {
  if (tile == 2) return Convolution<Winograd<Two>>(args, worker).run(worker);
  if (args.doubles) return Convolution<Winograd<FourDoubled>>(args, worker).run(worker);
  Convolution<Winograd<Four>>(args, worker).run(worker);
}

}  // namespace zoo
