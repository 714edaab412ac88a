// Convolutions and linear layers: the direct method, and the choice between it and Winograd's.
#include "conv.h"

#include "functions.h"
#include "projection.h"

namespace zoo {
namespace {

template <class Arithmetic>
struct Direct {
  using Math = Arithmetic;
  static constexpr i64 TILE = 1, POSITIONS = 1, DEPTH = 320, STRIP = 32;
  static constexpr i64 MAX_VECTORS = LANES == 16 ? 12 : 24, MAX_SUM_BYTES = 1 << 20;
  static_assert(DEPTH <= MAX_GATHER);
  const ConvArgs& args;

  void pack_input(i64 vector, const Chunk& chunk, Vec* to, i64) const {
    Pixels pixels;
    Corners(args, TILE, vector).inputs(args, chunk.tap / args.size, chunk.tap % args.size, pixels);
    gather<Math>(args, pixels, chunk.first, chunk.count, to);
  }

  void pack_weights(i64 feature, const Chunk& chunk, float* to, i64) const {
    const i64 row = feature * args.size * args.size + chunk.tap, count = chunk.count;
    const auto* from = (const typename Math::Stored*)args.weight + row * args.channels + chunk.first;
    constexpr i64 STEP = LANES * Math::DEPTH;
    i64 c = 0;
#pragma GCC unroll 4
    for (; c + STEP <= count; c += STEP, to += LANES) store(to, Math::units(from + c));
    if (c < count) store(to, Math::units(from + c, count - c));
  }

  void finish(i64 vector, i64 first, i64 count, const Vec* sums, i64) const {
    Pixels pixels;
    for (i64 i = 0, at = vector * LANES; i < LANES; i++, at++)
      pixels[i] = at < Corners::total(args, TILE) ? at : NOWHERE;
    scatter(args, pixels, first, count, sums);
  }
};

// A few rows are bound by memory, as in decoding, and the decoder's op streams weights best.
bool is_few_rows(const ConvArgs& args) {
  const bool is_linear =
      args.size == 1 && args.stride == 1 && args.out_height == args.height && args.out_width == args.width;
  return is_linear && Corners::total(args, 1) <= MAX_DOT_TOKENS && (!args.bias || args.bias_dtype == args.dtype) &&
         (!args.residual || args.residual_dtype == FLOAT32);
}

LinearArgs as_linear(const ConvArgs& args) {
  LinearArgs linear{};
  linear.input.data = args.input, linear.input.rows = Corners::total(args, 1), linear.input.width = args.channels;
  linear.up.weight = args.weight, linear.up.bias = args.bias, linear.up.features = args.features;
  linear.input.dtype = linear.dtype = linear.out_dtype = args.dtype;
  linear.input.norm = NORM_NONE, linear.activation = args.activation, linear.scale = 1;
  linear.residual = (const float*)args.residual, linear.out = args.out;
  return linear;
}

// GELU takes a third of `activate`'s steps here: the normal distribution's tail is 2 to the power of a polynomial, and
// the vectors go side by side, as one would wait for itself. The error is about a float rounding.
void activate_all(i64 activation, Vec (&block)[LANES]) {
  if (activation != ACT_GELU) {
    for (Vec& x : block) x = activate(activation, x);
    return;
  }
  constexpr i64 GROUP = 4;
  constexpr float ROUNDER = 0x1.8p23f + 127;  // leaves a float's exponent in the low bits
  for (Vec* x = block; x < block + LANES; x += GROUP) {
    Vec z[GROUP], power[GROUP], series[GROUP];
    const auto each = [](auto body) __attribute__((always_inline)) {
      ZOO_UNROLL
      for (i64 i = 0; i < GROUP; i++) body(i);
    };
    each([&](i64 i) { z[i] = -max(-max(x[i], -x[i]), splat(-6)), power[i] = splat(2.76633177e-05f); });
    ZOO_UNROLL
    for (float coefficient :
         {-0.000720488182f, 0.00791631485f, -0.0531510636f, -0.458969863f, -1.15113669f, -0.999999352f})
      each([&](i64 i) { power[i] = power[i] * z[i] + coefficient; });
    each([&](i64 i) {
      const Vec shifted = power[i] + ROUNDER;
      power[i] -= shifted - ROUNDER, z[i] *= (Vec)((Bits)shifted << 23), series[i] = splat(0.00132647271f);
    });
    ZOO_UNROLL
    for (float coefficient : {0.00967151265f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f}) {
      each([&](i64 i) { series[i] = series[i] * power[i] + coefficient; });
    }
    each([&](i64 i) { x[i] = max(Vec{}, x[i]) - z[i] * series[i]; });  // in this order a NaN stays
  }
}

// Of a convolution of size 3, in multiply-adds of vectors. It ignores the threads, so the result does too.
double cost(const ConvArgs& args, i64 tile) {
  const double vectors = ceil_div(Corners::total(args, tile), LANES);
  const double channels = round_up(args.channels, PRODUCT_UNROLL), features = round_up(args.features, OUTER_ROWS);
  const double positions = tile == 1 ? 9 : tile == 2 ? 16 : args.doubles ? 25 : 36;
  // Beside each product, the packing of a vector of weights, of inputs and of results.
  double product = 1, weight = tile == 1 ? 4 : 8, input = tile == 1 ? 8 : 16, output = tile == 1 ? 4 : 16;
  with_math(args.dtype, args.channels, [&](auto math) {
    if (tile == 1 && math.DEPTH == 2) product /= 1.9, weight /= 2, input /= 2;
  });
  return positions * (channels * features * (vectors * product + weight / LANES) +
                      vectors * (channels * input + features * output));
}

}  // namespace

void scatter(const ConvArgs& shared, const Pixels& pixels, i64 first, i64 count, const Vec* sums) {
  const ConvArgs args = shared;  // a copy, which the stores below cannot alias
  with_type(args.dtype, [&](auto type) {
    for (const i64 pixel : pixels) {  // the lines of a later strip
      const i64 next = pixel * args.features + first + CACHE_LINE / sizeof type;
      prefetch_to_l2(uintptr_t(args.out) + next * sizeof type);
      if (args.residual) prefetch_to_l2(uintptr_t(args.residual) + next * (args.residual_dtype == FLOAT32 ? 4 : 2));
    }
    for (i64 f = first, left = count; left > 0; f += LANES, left -= LANES, sums += LANES) {
      const Vec bias = args.bias ? load_as(args.bias_dtype, args.bias, f, left) : Vec{};
      Vec block[LANES];
      ZOO_UNROLL
      for (i64 i = 0; i < LANES; i++) block[i] = sums[i];
      turn(block);
      ZOO_UNROLL
      for (Vec& y : block) y += bias;
      if (args.activation) activate_all(args.activation, block);
      for (i64 i = 0; i < LANES; i++) {
        if (pixels[i] == NOWHERE) continue;
        const i64 at = pixels[i] * args.features + f;
        Vec y = block[i];
        if (args.residual) y += load_as(args.residual_dtype, args.residual, at, left);
        store((decltype(type)*)args.out + at, y, left);
      }
    }
  });
}

// The side of the tiles that the result is made in: 1 by direct sums, 2 or 4 by Winograd's method.
ZOO_EXPORT i64 zoo_conv_tile(const ConvArgs& args) {
  if (args.size != 3 || args.stride != 1) return 1;
  const double direct = cost(args, 1), two = cost(args, 2), four = cost(args, 4);
  return direct <= std::min(two, four) ? 1 : two <= four ? 2 : 4;
}

void run(const ConvArgs& args, const Worker& worker) {
  if (is_few_rows(args)) return run(as_linear(args), worker);
  if (const i64 tile = zoo_conv_tile(args); tile > 1) return run_winograd(args, tile, worker);
  with_math(args.dtype, args.channels,
            [&](auto math) { Convolution<Direct<decltype(math)>>(args, worker).run(worker); });
}

}  // namespace zoo
