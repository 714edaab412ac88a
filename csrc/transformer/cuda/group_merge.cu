// Merges GroupNorm's sums into each channel's coefficients. Grid: x over the groups of each sample in turn.
#include "block.cuh"
#include "group_norm.cuh"

// So few are read that their types need no specialization.
ZOO_DEVICE float element(i64 dtype, const void* data, i64 index, float absent = 0) {
  if (!data) return absent;
  if (dtype == FLOAT32) return ((const float*)data)[index];
  const unsigned bits = ((const unsigned short*)data)[index];
  return dtype == BFLOAT16 ? from_bits(Bf16{}, bits) : from_bits(Fp16{}, bits);
}

// A channel's pivot, bias and shift. Each may be large, so they are never added up as they are.
struct Origin {
  float pivot, bias, shift;

  ZOO_DEVICE Origin(const Sample& sample, int c)
      : pivot(sample.pivot([&](i64 at) { return element(sample.args.dtype, sample.args.input, at + c); })),
        bias(element(sample.args.bias_dtype, sample.args.bias, c)),
        shift(element(sample.args.shift_dtype, sample.args.shift, sample.index * sample.args.shift_stride + c)) {}

  ZOO_DEVICE float operator-(const Origin& other) const {
    return (pivot - other.pivot) + (bias - other.bias) + (shift - other.shift);
  }
};

ZOO_DEVICE void merge(const Sample& sample, int first, int size) {
  const GroupNormArgs& args = sample.args;
  const Origin origin(sample, first);
  // The mean over the group of term(mean, squares, count), for each channel's parts.
  const auto average = [&](auto term) {
    const int columns = min(size, THREADS), rows = THREADS / columns, row = threadIdx.x / columns;
    float total = 0;
    for (int c = first + threadIdx.x % columns; c < first + size && row < rows; c += columns) {
      const float offset = Origin(sample, c) - origin;
      _Pragma("unroll 4") for (int part = row; part < args.parts; part += rows) {
        total += term(sample.partials(part, 0)[c] + offset, sample.partials(part, 1)[c], float(sample.pixels(part)));
      }
    }
    return block_reduce(total, Add{}) / float(size * args.pixels);
  };
  const float mean = average([](float own, float, float count) { return count * own; });
  const float variance =
      average([&](float own, float squares, float count) { return squares + count * (own - mean) * (own - mean); });
  const float scale = rsqrtf(variance + float(args.eps));
  for (int c = first + threadIdx.x; c < first + size; c += THREADS) {
    const Origin own(sample, c);
    const float way = mean - (own - origin), centre = own.pivot + way, lean = ((centre - own.pivot) - way) * scale;
    const float weight = element(args.weight_dtype, args.weight, c, 1);
    const float bias = element(args.norm_bias_dtype, args.norm_bias, c);
    sample.table(GROUP_CENTRE)[c] = centre, sample.table(GROUP_SCALE)[c] = scale, sample.table(GROUP_LEAN)[c] = lean;
    sample.table(GROUP_GAIN)[c] = scale * weight, sample.table(GROUP_BASE)[c] = lean * weight + bias;
  }
}

// A warp sums a channel's parts. Its first lane writes the results, and is the only one to read them again.
ZOO_DEVICE void merge_grads(const Sample& sample, int first, int size) {
  const GroupNormArgs& args = sample.args;
  const float *gains = sample.table(GROUP_GAIN), *leans = sample.table(GROUP_LEAN);
  const float scale = sample.table(GROUP_SCALE)[first], count = size * args.pixels;
  float mean = 0, along = 0;
  for (int c = first + warp_index(); c < first + size; c += WARPS) {
    float totals[3] = {};
    for (int part = lane_index(); part < args.parts; part += WARP) {
      ZOO_UNROLL
      for (int row = 0; row < 3; row++) totals[row] += sample.partials(part, row)[c];
    }
    ZOO_UNROLL
    for (float& total : totals) total = warp_sum(total);
    if (lane_index() > 0) continue;
    const float of_bias = totals[0], of_weight = totals[1] * scale + totals[0] * leans[c];
    mean += gains[c] * of_bias, along += gains[c] * of_weight;
    sample.grads(GROUP_OF_NORM_BIAS)[c] = of_bias, sample.grads(GROUP_OF_WEIGHT)[c] = of_weight;
    sample.grads(GROUP_OF_SHIFT)[c] = totals[2];  // until the slope is known
  }
  mean = block_reduce(mean, Add{}) / count, along = block_reduce(along, Add{}) / count;
  for (int c = first + warp_index(); c < first + size && lane_index() == 0; c += WARPS) {
    const float slope = -along * scale, level = -mean - along * leans[c];
    float& of_shift = sample.grads(GROUP_OF_SHIFT)[c];
    of_shift = gains[c] * sample.grads(GROUP_OF_NORM_BIAS)[c] + of_shift * slope + args.pixels * level;
    sample.grads(GROUP_SLOPE)[c] = slope, sample.grads(GROUP_LEVEL)[c] = level;
  }
}

ZOO_KERNEL(group_merge, THREADS, 1, GroupNormArgs) {
  const unsigned groups = args.groups, size = unsigned(args.channels) / groups, first = blockIdx.x % groups * size;
  const Sample sample{args, blockIdx.x / groups};
  args.out_grad ? merge_grads(sample, first, size) : merge(sample, first, size);
}
