// Channels-last GroupNorm with bias, shift and SiLU, and its gradients.
#include <cmath>

#include "functions.h"
#include "worker.h"

namespace zoo {
namespace {

constexpr i64 BLOCK = 8;  // pixels that are taken together, so that sums and coefficients stay in registers

float element(i64 dtype, const void* data, i64 index, float absent = 0) {
  if (!data) return absent;
  return with_type(dtype, [&](auto type) {
    const decltype(type) padded[LANES] = {((const decltype(type)*)data)[index]};
    return load(padded)[0];
  });
}

struct Sample {
  const GroupNormArgs args;  // a copy, which no store can alias
  const i64 index;

  i64 at(i64 pixel) const { return (index * args.pixels + pixel) * args.channels; }
  float* table(i64 row) const { return args.table + (row * args.batch + index) * args.channels; }
  float* grads(i64 row) const { return args.grads + (row * args.batch + index) * args.channels; }
  float* partials(i64 part, i64 row) const {
    return args.partials + ((index * args.parts + part) * 3 + row) * args.channels;
  }
  Range pixels(i64 part) const {
    return {part * args.part_pixels, std::min(args.pixels, (part + 1) * args.part_pixels)};
  }
};

// Calls body(pixel, count, channel, left). In all but the last calls, `count` and `left` are constants.
template <class Body>
ZOO_INLINE void for_blocks(Range pixels, i64 channels, Body body) {
  const auto across = [&](i64 pixel, i64 count) __attribute__((always_inline)) {
    i64 c = 0;
    for (; c + LANES <= channels; c += LANES) body(pixel, count, c, LANES);
    if (c < channels) body(pixel, count, c, channels - c);
  };
  i64 pixel = pixels.begin;
  for (; pixel + BLOCK <= pixels.end; pixel += BLOCK) across(pixel, BLOCK);
  for (; pixel < pixels.end; pixel++) across(pixel, 1);
}

// A block's mean and squares are exact in two passes over registers, and join the part's by Chan's formula.
template <class T>
void measure(const Sample sample, i64 part) {
  const i64 channels = sample.args.channels;
  const T* const first = (const T*)sample.args.input + sample.at(0);
  float *const means = sample.partials(part, 0), *const squares = sample.partials(part, 1);
  const Range pixels = sample.pixels(part);
  std::fill_n(means, 2 * channels, 0.0f);
  for_blocks(pixels, channels, [&](i64 pixel, i64 count, i64 c, i64 left) __attribute__((always_inline)) {
    const float before = pixel - pixels.begin, share = count / (before + count);
    const Vec pivot = load(first + c, left), mean = load(means + c, left);
    Vec x[BLOCK], total{}, spread{};
    ZOO_UNROLL
    for (i64 i = 0; i < count; i++) total += x[i] = load(first + (pixel + i) * channels + c, left) - pivot;
    const Vec own = total * (1.0f / count), step = own - mean;
    ZOO_UNROLL
    for (i64 i = 0; i < count; i++) spread += (x[i] - own) * (x[i] - own);
    store(means + c, mean + step * share, left);
    store(squares + c, load(squares + c, left) + (spread + step * step * (before * share)), left);
  });
}

void merge(const Sample sample, Range channels, const Worker& worker) {
  const GroupNormArgs& args = sample.args;
  const i64 size = channels.end - channels.begin;
  double *const offsets = (double*)worker.scratch(4 * size), *const pivots = offsets + size;
  for (i64 i = 0, c = channels.begin; i < size; i++, c++) {
    offsets[i] = double(element(args.bias_dtype, args.bias, c)) +
                 element(args.shift_dtype, args.shift, sample.index * args.shift_stride + c);
    pivots[i] = offsets[i] + element(args.dtype, args.input, sample.at(0) + c);
  }
  double total = 0, squares = 0;  // about the first value, which leaves a double digits to spare
  for (i64 part = 0; part < args.parts; part++) {
    const double count = sample.pixels(part).end - sample.pixels(part).begin;
    const float *means = sample.partials(part, 0) + channels.begin, *spreads = means + args.channels;
    for (i64 i = 0; i < size; i++) {
      const double mean = means[i] + (pivots[i] - pivots[0]);
      total += count * mean, squares += spreads[i] + count * mean * mean;
    }
  }
  const double count = double(size) * args.pixels, mean = total / count;
  const double scale = 1 / std::sqrt(std::max(squares / count - mean * mean, 0.0) + args.eps);
  for (i64 i = 0, c = channels.begin; i < size; i++, c++) {
    const double centre = pivots[0] + mean - offsets[i], lean = (float(centre) - centre) * scale;
    const float weight = element(args.weight_dtype, args.weight, c, 1);
    sample.table(GROUP_CENTRE)[c] = centre, sample.table(GROUP_SCALE)[c] = scale, sample.table(GROUP_LEAN)[c] = lean;
    sample.table(GROUP_GAIN)[c] = scale * weight;
    sample.table(GROUP_BASE)[c] = lean * weight + element(args.norm_bias_dtype, args.norm_bias, c);
  }
}

struct Affine {
  Vec centre, gain, base;

  ZOO_INLINE Affine(const Sample& sample, i64 c, i64 left)
      : centre(load(sample.table(GROUP_CENTRE) + c, left)),
        gain(load(sample.table(GROUP_GAIN) + c, left)),
        base(load(sample.table(GROUP_BASE) + c, left)) {}

  ZOO_INLINE Vec before_silu(bool silu, Vec centred, Vec grad) const {
    return silu ? grad * activation_slope(ACT_SILU, centred * gain + base) : grad;
  }
};

// Pixel by pixel, as stores are at their fastest in one stream.
template <class Body>
ZOO_INLINE void for_vectors(const Sample& sample, Range pixels, Body body) {
  const i64 channels = sample.args.channels;
  for (i64 pixel = pixels.begin; pixel < pixels.end; pixel++) {
    i64 c = 0;
    for (; c + LANES <= channels; c += LANES) body(sample.at(pixel) + c, c, LANES);
    if (c < channels) body(sample.at(pixel) + c, c, channels - c);
  }
}

template <class T>
void apply(const Sample sample, Range pixels) {
  const GroupNormArgs& args = sample.args;
  for_vectors(sample, pixels, [&](i64 at, i64 c, i64 left) __attribute__((always_inline)) {
    const Affine affine(sample, c, left);
    const Vec y = (load((const T*)args.input + at, left) - affine.centre) * affine.gain + affine.base;
    store((T*)args.out + at, args.silu ? times_sigmoid(y, y) : y, left);
  });
}

template <class T>
void sum_grads(const Sample sample, i64 part) {
  const GroupNormArgs& args = sample.args;
  std::fill_n(sample.partials(part, 0), 3 * args.channels, 0.0f);
  const auto add = [&](i64 pixel, i64 count, i64 c, i64 left) __attribute__((always_inline)) {
    const Affine affine(sample, c, left);
    Vec totals[3] = {};
    for (i64 i = 0, at = sample.at(pixel) + c; i < count; i++, at += args.channels) {
      const Vec centred = load((const T*)args.input + at, left) - affine.centre;
      const Vec grad = affine.before_silu(args.silu, centred, load((const T*)args.out_grad + at, left));
      totals[0] += grad, totals[1] += grad * centred, totals[2] += centred;
    }
    ZOO_UNROLL
    for (i64 row = 0; row < 3; row++) {
      float* const to = sample.partials(part, row) + c;
      store(to, load(to, left) + totals[row], left);
    }
  };
  for_blocks(sample.pixels(part), args.channels, add);
}

void merge_grads(const Sample sample, Range channels) {
  const GroupNormArgs& args = sample.args;
  const float *gains = sample.table(GROUP_GAIN), *leans = sample.table(GROUP_LEAN);
  const double scale = sample.table(GROUP_SCALE)[channels.begin];
  const double count = double(channels.end - channels.begin) * args.pixels;
  double mean = 0, along = 0;
  for (i64 c = channels.begin; c < channels.end; c++) {
    double totals[3] = {};
    for (i64 part = 0; part < args.parts; part++) {
      for (i64 row = 0; row < 3; row++) totals[row] += sample.partials(part, row)[c];
    }
    const float of_bias = totals[0], of_weight = totals[1] * scale + totals[0] * leans[c];
    sample.grads(GROUP_OF_NORM_BIAS)[c] = of_bias, sample.grads(GROUP_OF_WEIGHT)[c] = of_weight;
    sample.grads(GROUP_OF_SHIFT)[c] = totals[2];  // until the slope is known
    mean += gains[c] * (of_bias / count), along += gains[c] * (of_weight / count);
  }
  for (i64 c = channels.begin; c < channels.end; c++) {
    const double slope = -along * scale, level = -mean - along * leans[c];
    float& of_shift = sample.grads(GROUP_OF_SHIFT)[c];
    of_shift = double(gains[c]) * sample.grads(GROUP_OF_NORM_BIAS)[c] + of_shift * slope + args.pixels * level;
    sample.grads(GROUP_SLOPE)[c] = slope, sample.grads(GROUP_LEVEL)[c] = level;
  }
}

template <class T>
void apply_grads(const Sample sample, Range pixels) {
  const GroupNormArgs& args = sample.args;
  for_vectors(sample, pixels, [&](i64 at, i64 c, i64 left) __attribute__((always_inline)) {
    const Affine affine(sample, c, left);
    const Vec centred = load((const T*)args.input + at, left) - affine.centre;
    const Vec grad = affine.before_silu(args.silu, centred, load((const T*)args.out_grad + at, left));
    const Vec slope = load(sample.grads(GROUP_SLOPE) + c, left), level = load(sample.grads(GROUP_LEVEL) + c, left);
    store((T*)args.out + at, grad * affine.gain + (centred * slope + level), left);
  });
}

}  // namespace

void run(const GroupNormArgs& args, const Worker& worker) {
  if (args.phase == GROUP_MERGE) {
    const Range mine = worker.share(args.batch * args.groups);
    for (i64 item = mine.begin; item < mine.end; item++) {
      const Sample sample{args, item / args.groups};
      const Range channels = split(args.channels, args.groups, item % args.groups);
      args.out_grad ? merge_grads(sample, channels) : merge(sample, channels, worker);
    }
    return;
  }
  with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    worker.balance(args.batch * args.parts, [&](i64 item) {
      const Sample sample{args, item / args.parts};
      const i64 part = item % args.parts;
      if (args.phase == GROUP_SUM) return args.out_grad ? sum_grads<T>(sample, part) : measure<T>(sample, part);
      args.out_grad ? apply_grads<T>(sample, sample.pixels(part)) : apply<T>(sample, sample.pixels(part));
    });
  });
}

}  // namespace zoo
