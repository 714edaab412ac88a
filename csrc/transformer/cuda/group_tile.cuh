// GroupNorm's passes over memory. They know channels but no groups, so any group size keeps its wide accesses.
// Grid: x over the tiles of channels, then the parts of the pixels, then the samples.
#pragma once

#include "group_norm.cuh"

using T = ZOO_T;
constexpr int N = ZOO_N, THREADS = ZOO_THREADS, COLUMNS = ZOO_COLUMNS, ROWS = THREADS / COLUMNS;
constexpr bool BACKWARD = ZOO_BACKWARD;
constexpr int BLOCKS = (BACKWARD ? 512 : 768) / THREADS;
using Values = float[N];

// A thread keeps to N channels, and takes every ROWS-th pixel of its block's part.
struct Tile {
  Sample sample;
  int part, first_channel, channel;

  static ZOO_DEVICE Tile own(const GroupNormArgs& args) {
    const unsigned tiles = ceil_div(args.channels, COLUMNS * N), parts = args.parts, rest = blockIdx.x / tiles;
    const int first = blockIdx.x % tiles * COLUMNS * N;
    return {{args, rest / parts}, int(rest % parts), first, first + int(threadIdx.x % COLUMNS) * N};
  }

  ZOO_DEVICE bool is_inside() const { return channel < sample.args.channels; }

  // Calls visit(offset, x, out_grad) for this thread's pixels.
  template <class Visit>
  ZOO_DEVICE void for_pixels(Visit visit) const {
    constexpr int BATCH = 4;
    const GroupNormArgs& args = sample.args;
    const i64 step = ROWS * args.channels;
    i64 at = sample.at(part * args.part_pixels + threadIdx.x / COLUMNS) + channel;
    for (int left = sample.pixels(part) - int(threadIdx.x / COLUMNS); left > 0; left -= BATCH * ROWS) {
      Pack<T, N> x[BATCH] = {}, grad[BATCH] = {};  // first, as the compiler may not move a load past a store
      ZOO_UNROLL
      for (int u = 0; u < BATCH; u++) {
        if (u * ROWS < left) x[u] = Pack<T, N>::load((const T*)args.input + at + u * step);
        if (u * ROWS < left && BACKWARD) grad[u] = Pack<T, N>::load((const T*)args.out_grad + at + u * step);
      }
      ZOO_UNROLL
      for (int u = 0; u < BATCH; u++) {
        if (u * ROWS < left) visit(at + u * step, x[u], grad[u]);
      }
      at += BATCH * step;
    }
  }
};

// With the exact exponential and quotient, arithmetic and not memory would bound these kernels.
ZOO_DEVICE float fast_sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

struct Affine {
  Values centre, gain, base;

  ZOO_DEVICE explicit Affine(const Tile& tile) {
    load(tile.sample.table(GROUP_CENTRE) + tile.channel, centre);
    load(tile.sample.table(GROUP_GAIN) + tile.channel, gain);
    load(tile.sample.table(GROUP_BASE) + tile.channel, base);
  }

  ZOO_DEVICE float operator()(int i, float centred) const { return centred * gain[i] + base[i]; }

  ZOO_DEVICE float before_silu(bool silu, int i, float centred, float grad) const {
    const float y = (*this)(i, centred), sigmoid = fast_sigmoid(y);
    return silu ? grad * sigmoid * (1 + y * (1 - sigmoid)) : grad;
  }
};
