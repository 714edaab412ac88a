// What the GroupNorm kernels share: where a sample's data lies.
#pragma once

#include "common.cuh"

struct Sample {
  const GroupNormArgs& args;
  const i64 index;

  ZOO_DEVICE i64 at(i64 pixel) const { return (index * args.pixels + pixel) * args.channels; }
  ZOO_DEVICE float* table(int row) const { return args.table + (row * args.batch + index) * args.channels; }
  ZOO_DEVICE float* grads(int row) const { return args.grads + (row * args.batch + index) * args.channels; }
  ZOO_DEVICE float* partials(int part, int row) const {
    return args.partials + ((index * args.parts + part) * 3 + row) * args.channels;
  }
  // A channel is summed about a typical value, the median of three pixels: an outlier would cost the mean its digits.
  template <class Read>
  ZOO_DEVICE float pivot(Read read) const {
    const float a = read(at(args.pixels * 2 / 7)), b = read(at(args.pixels * 3 / 7)), c = read(at(args.pixels * 5 / 7));
    return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
  }
  ZOO_DEVICE int pixels(int part) const {
    const i64 left = args.pixels - part * args.part_pixels;
    return left < args.part_pixels ? left : args.part_pixels;
  }
};
