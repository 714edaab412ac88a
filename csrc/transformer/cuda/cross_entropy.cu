// The loss of each row of logits, and in their place its gradient: two reads and a write. Grid: x over rows.
#include "sweep.cuh"

ZOO_KERNEL(cross_entropy, THREADS, 1024 / THREADS, CrossEntropyArgs) {
  ZOO_T* const logits = (ZOO_T*)args.logits + blockIdx.x * args.vocab;
  const int label = args.labels[blockIdx.x];
  const float wanted = Pack<ZOO_T, 1>::load(logits + label)[0];  // before the barriers, after which it is overwritten

  // The sum is rescaled as the peak rises. That starts finite, so that a logit of -inf weighs 0 and not NaN.
  float own_peak = -3.4028234e38f, own_total = 0;
  sweep(logits, args.vocab, [&](int, auto& x) {
    const float before = own_peak;
    ZOO_UNROLL
    for (const float logit : x) own_peak = fmaxf(own_peak, logit);
    own_total *= __expf(before - own_peak);
    ZOO_UNROLL
    for (const float logit : x) own_total += __expf(logit - own_peak);
  });
  const float peak = block_reduce(own_peak, Max{}), total = block_reduce(own_total * __expf(own_peak - peak), Add{});
  if (threadIdx.x == 0) args.losses[blockIdx.x] = logf(total) - (wanted - peak);
  if (!args.scale) return;

  // Backwards, as the end of the row is the likeliest to be still in cache.
  const float factor = *args.scale / total;
  sweep<true>(logits, args.vocab, [&](int first, auto& x) {
    int token = first;
    ZOO_UNROLL
    for (float& logit : x) logit = (__expf(logit - peak) - (token++ == label ? total : 0)) * factor;
    store(logits + first, x);
  });
}
