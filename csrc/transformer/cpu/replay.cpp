// The library's entry points: run a list of ops inside one thread team.
#include <atomic>
#include <memory>
#include <new>
#include <thread>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "worker.h"

#define ZOO_EXPORT extern "C" __attribute__((visibility("default")))

namespace zoo {
namespace {

// OpenMP's barrier makes a system call each time, and a decode step has five barriers a layer.
class Barrier {
 public:
  void wait(i64 team_size) {
    const i64 round = round_.load(std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == team_size) {
      arrived_.store(0, std::memory_order_relaxed);
      round_.store(round + 1, std::memory_order_release);
      return;
    }
    for (i64 spins = 0; round_.load(std::memory_order_acquire) == round; spins++) {
      if (spins < PATIENCE) {
        relax();
      } else {
        std::this_thread::yield();  // the thread that we wait for may need this core
      }
    }
  }

 private:
  static constexpr i64 PATIENCE = 1000;

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  alignas(CACHE_LINE) std::atomic<i64> arrived_{0};
  std::atomic<i64> round_{0};
};

void dispatch(const void* args, const Worker& worker) {
  switch (*(const i64*)args) {
    case OP_EMBED: return run(*(const EmbedArgs*)args, worker);
    case OP_NORM: return run(*(const NormArgs*)args, worker);
    case OP_ROPE_TABLE: return run(*(const RopeTableArgs*)args, worker);
    case OP_LINEAR: return run(*(const LinearArgs*)args, worker);
    case OP_QKV: return run(*(const QkvArgs*)args, worker);
    case OP_ATTENTION: return run(*(const AttentionArgs*)args, worker);
    case OP_SAMPLE: return run(*(const SampleArgs*)args, worker);
  }
}

template <class Body>
void in_team([[maybe_unused]] i64 threads, Body body) {
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads)
  body(Worker{omp_get_thread_num(), omp_get_num_threads()});
#else
  body(Worker{0, 1});
#endif
}

}  // namespace

float* Worker::scratch(i64 floats) const {
  struct alignas(CACHE_LINE) Line {
    float values[CACHE_LINE / sizeof(float)];
  };
  thread_local std::unique_ptr<Line[]> memory;
  thread_local i64 capacity = 0;
  const i64 lines = ceil_div(floats * sizeof(float), CACHE_LINE);
#if defined(__SANITIZE_ADDRESS__)
  capacity = 0;  // an exact fit each time, so that an overrun shows
#endif
  if (lines > capacity) {
    memory.reset(new Line[lines]);
    capacity = lines;
  }
  return (float*)memory.get();
}

// Returns 0, or 1 if a thread ran out of memory.
ZOO_EXPORT i64 zoo_run(const void* const* ops, i64 count, i64 threads) {
  Barrier barrier;
  std::atomic<bool> failed{false};
  in_team(threads, [&](const Worker& worker) {
    for (i64 i = 0; i < count; i++) {
      if (i > 0) barrier.wait(worker.team_size);
      try {
        if (!failed.load(std::memory_order_relaxed)) dispatch(ops[i], worker);
      } catch (const std::bad_alloc&) {
        failed = true;
      }
    }
  });
  return failed;
}

// How many threads a request for `threads` gets: 1 in a build without OpenMP.
ZOO_EXPORT i64 zoo_team_size(i64 threads) {
  std::atomic<i64> size{0};
  in_team(threads, [&](const Worker&) { size++; });
  return size;
}

}  // namespace zoo
