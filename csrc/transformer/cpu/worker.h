// One thread's view of the team that runs a list of ops.
#pragma once

#include <atomic>

#include "simd.h"

#define ZOO_EXPORT extern "C" __attribute__((visibility("default")))

namespace zoo {

struct Range {
  i64 begin, end;
};

inline Range split(i64 count, i64 parts, i64 part) { return {count * part / parts, count * (part + 1) / parts}; }

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct LostRank {
  i64 status, rank;
};

// The items that one thread has yet to start. Empty between ops.
struct alignas(CACHE_LINE) Backlog {
  struct alignas(8) Items {  // or Clang calls libatomic
    int32_t begin, end;
  };
  std::atomic<Items> items{Items{0, 0}};
};

struct Worker {
  i64 index, team_size;
  Backlog* backlogs;  // one a thread

  Range share(i64 count) const { return split(count, team_size, index); }

  // Like a loop over `share(count)`, but a thread that is through takes over half of what a neighbour has left.
  // Cores differ in speed: some are smaller, and some share their units with another tenant.
  template <class Body>
  void balance(i64 count, Body body) const {
    const Range mine = share(count);
    backlogs[index].items.store({int32_t(mine.begin), int32_t(mine.end)}, std::memory_order_relaxed);
    do {
      for (i64 item; (item = take()) >= 0;) body(item);
    } while ((steal((index + 1) % team_size) || (team_size > 2 && steal((index + team_size - 1) % team_size))));
  }

  i64 take() const {
    auto& items = backlogs[index].items;
    for (auto seen = items.load(std::memory_order_relaxed); seen.begin < seen.end;) {
      if (items.compare_exchange_weak(seen, {seen.begin + 1, seen.end}, std::memory_order_relaxed)) return seen.begin;
    }
    return -1;
  }

  bool steal(i64 victim) const {
    auto& items = backlogs[victim].items;
    for (auto seen = items.load(std::memory_order_relaxed); seen.end - seen.begin >= 2;) {
      const int32_t middle = seen.end - (seen.end - seen.begin) / 2;
      if (!items.compare_exchange_weak(seen, {seen.begin, middle}, std::memory_order_relaxed)) continue;
      backlogs[index].items.store({middle, seen.end}, std::memory_order_relaxed);
      return true;
    }
    return false;
  }

  // This thread's aligned memory, valid until the next call. Throws std::bad_alloc.
  float* scratch(i64 floats) const;
};

// Where a thread will start to read an op's weights: in one place, or in two by turns.
struct Preview {
  uintptr_t starts[2] = {};
  i64 count = 0;
};

Preview preview(const LinearArgs&, const Worker&);
Preview preview(const QkvArgs&, const Worker&);

// Every thread of the team calls these, and a barrier follows. None waits for another inside.
void run(const EmbedArgs&, const Worker&);
void run(const NormArgs&, const Worker&);
void run(const RopeTableArgs&, const Worker&);
void run(const LinearArgs&, const Worker&);
void run(const QkvArgs&, const Worker&);
void run(const RouteArgs&, const Worker&);
void run(const ExpertsArgs&, const Worker&);
void run(const RotateArgs&, const Worker&);
void run(const AttentionArgs&, const Worker&);
void run(const SampleArgs&, const Worker&);
void run(const AdvanceArgs&, const Worker&);
void run(const QuantizeArgs&, const Worker&);
void run(const ReadArgs&, const Worker&);
void run(const MatmulArgs&, const Worker&);
void run(const ResidualNormArgs&, const Worker&);
void run(const ResidualNormGradArgs&, const Worker&);
void run(const RopeArgs&, const Worker&);
void run(const ActivateArgs&, const Worker&);
void run(const SelfAttentionArgs&, const Worker&);
void run(const CrossEntropyArgs&, const Worker&);
void run(const SquaresArgs&, const Worker&);
void run(const AdamArgs&, const Worker&);
void run(const ConvArgs&, const Worker&);
void run(const AttendArgs&, const Worker&);
void run(const GroupNormArgs&, const Worker&);
void run(const BiasResidualArgs&, const Worker&);
void run(const FingerprintArgs&, const Worker&);
void run(const ExchangeArgs&, const Worker&);  // throws LostRank

}  // namespace zoo
