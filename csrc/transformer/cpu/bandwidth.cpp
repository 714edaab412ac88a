// Reads memory and does nothing else: the ceiling that a decode step is measured against.
#include "worker.h"

namespace zoo {

// Each thread sums its share as `streams` runs side by side. Which number is fastest depends on the machine.
void run(const ReadArgs& args, const Worker& worker) {
  constexpr i64 LINE = CACHE_LINE / sizeof(float), BURST = 4 * LINE;
  const auto [begin, end] = worker.share(args.count / (args.streams * BURST));
  const i64 length = (end - begin) * BURST;
  const float* data = args.data + begin * BURST * args.streams;
  Vec totals[4] = {};
  for (i64 i = 0; i < length; i += BURST) {
    for (i64 stream = 0; stream < args.streams; stream++) {
      ZOO_UNROLL
      for (i64 line = 0; line < 4; line++) {
        const float* at = data + stream * length + i + line * LINE;
        if (args.prefetch_bytes) __builtin_prefetch((const void*)(uintptr_t(at) + args.prefetch_bytes));
        ZOO_UNROLL
        for (i64 j = 0; j < LINE; j += LANES) totals[line] += load(at + j);
      }
    }
  }
  args.sums[worker.index] = sum(totals[0] + totals[1] + totals[2] + totals[3]);
}

}  // namespace zoo
