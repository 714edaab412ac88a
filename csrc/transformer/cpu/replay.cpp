// The library's entry points: run a list of ops inside one thread team.
#include <atomic>
#include <memory>
#include <new>
#include <thread>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "worker.h"

namespace zoo {
namespace {

i64 op_of(const void* args) { return *(const i64*)args; }

// Decoding is bound by memory, so a thread that has to wait fetches the weights that it will need next.
class ReadAhead {
 public:
  // Call after op `done`.
  void aim(const void* const* ops, i64 done, i64 count, const Worker& worker) {
    if (target_ > done) return;
    preview_ = {}, fetched_ = 0;
    for (target_ = done + 1; target_ < count; target_++) {
      const void* args = ops[target_];
      if (op_of(args) == OP_LINEAR) return void(preview_ = preview(*(const LinearArgs*)args, worker));
      if (op_of(args) == OP_EXPERTS_DOWN) return;  // the experts are not known yet, and would push out what follows
      if (op_of(args) == OP_QKV) return void(preview_ = preview(*(const QkvArgs*)args, worker));
    }
  }

  // False once there is nothing more to fetch.
  bool fetch_some() {
    if (preview_.count == 0 || fetched_ * preview_.count >= LIMIT) return false;
    for (i64 stream = 0; stream < preview_.count; stream++) {
      for (i64 byte = 0; byte < BURST; byte += CACHE_LINE) prefetch_to_l2(preview_.starts[stream] + fetched_ + byte);
    }
    fetched_ += BURST;
    return true;
  }

  // Gives the memory system something to do while the next op sets itself up.
  void fetch_start() {
    for (i64 byte = 0; byte < START; byte += BURST) fetch_some();
  }

 private:
  static constexpr i64 BURST = 512, START = 4096, LIMIT = 256 << 10;
  Preview preview_;
  i64 target_ = 0, fetched_ = 0;
};

// OpenMP's barrier makes a system call each time, and a decode step has five barriers a layer.
class Barrier {
 public:
  void wait(i64 team_size, ReadAhead& ahead) {
    const i64 round = round_.load(std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == team_size) {
      arrived_.store(0, std::memory_order_relaxed);
      round_.store(round + 1, std::memory_order_release);
      return;
    }
    for (i64 spins = 0; round_.load(std::memory_order_acquire) == round;) {
      if (ahead.fetch_some()) continue;
      if (spins++ < PATIENCE) {
        relax();
      } else {
        std::this_thread::yield();  // the thread that we wait for may need this core
      }
    }
  }

 private:
  static constexpr i64 PATIENCE = 1000;

  alignas(CACHE_LINE) std::atomic<i64> arrived_{0};
  std::atomic<i64> round_{0};
};

void dispatch(const void* args, const Worker& worker) {
  switch (op_of(args)) {
    case OP_EMBED: return run(*(const EmbedArgs*)args, worker);
    case OP_NORM: return run(*(const NormArgs*)args, worker);
    case OP_ROPE_TABLE: return run(*(const RopeTableArgs*)args, worker);
    case OP_LINEAR: return run(*(const LinearArgs*)args, worker);
    case OP_QKV: return run(*(const QkvArgs*)args, worker);
    case OP_ROUTE: return run(*(const RouteArgs*)args, worker);
    case OP_EXPERTS_UP:
    case OP_EXPERTS_DOWN: return run(*(const ExpertsArgs*)args, worker);
    case OP_ROTATE:
    case OP_HEAD_SQUARES: return run(*(const RotateArgs*)args, worker);
    case OP_ATTENTION: return run(*(const AttentionArgs*)args, worker);
    case OP_SAMPLE: return run(*(const SampleArgs*)args, worker);
    case OP_ADVANCE: return run(*(const AdvanceArgs*)args, worker);
    case OP_QUANTIZE: return run(*(const QuantizeArgs*)args, worker);
    case OP_READ: return run(*(const ReadArgs*)args, worker);
    case OP_MATMUL: return run(*(const MatmulArgs*)args, worker);
    case OP_RESIDUAL_NORM: return run(*(const ResidualNormArgs*)args, worker);
    case OP_RESIDUAL_NORM_GRAD: return run(*(const ResidualNormGradArgs*)args, worker);
    case OP_ROPE: return run(*(const RopeArgs*)args, worker);
    case OP_ACTIVATE: return run(*(const ActivateArgs*)args, worker);
    case OP_SELF_ATTENTION: return run(*(const SelfAttentionArgs*)args, worker);
    case OP_CROSS_ENTROPY: return run(*(const CrossEntropyArgs*)args, worker);
    case OP_SQUARES: return run(*(const SquaresArgs*)args, worker);
    case OP_EXCHANGE: return run(*(const ExchangeArgs*)args, worker);
    case OP_ADAM: return run(*(const AdamArgs*)args, worker);
    case OP_CONV: return run(*(const ConvArgs*)args, worker);
    case OP_ATTEND: return run(*(const AttendArgs*)args, worker);
    case OP_GROUP_NORM: return run(*(const GroupNormArgs*)args, worker);
    case OP_BIAS_RESIDUAL: return run(*(const BiasResidualArgs*)args, worker);
    case OP_FINGERPRINT: return run(*(const FingerprintArgs*)args, worker);
  }
}

template <class Body>
void in_team(i64 threads, Body body) {
  const auto backlogs = std::make_unique<Backlog[]>(threads);
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads)
  body(Worker{omp_get_thread_num(), omp_get_num_threads(), backlogs.get()});
#else
  body(Worker{0, 1, backlogs.get()});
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

// Returns a RunStatus, and above its lowest byte the rank that it is about.
ZOO_EXPORT i64 zoo_run(const void* const* ops, i64 count, i64 threads) {
  Barrier barrier;
  std::atomic<i64> failed{RUN_DONE};
  in_team(threads, [&](const Worker& worker) {
    ReadAhead ahead;
    for (i64 i = 0; i < count; i++) {
      if (i > 0) {
        ahead.aim(ops, i - 1, count, worker);
        barrier.wait(worker.team_size, ahead);
        ahead.fetch_start();
      }
      if (i + 2 < count) prefetch(ops[i + 2], sizeof(QkvArgs));  // the weights have pushed it out of the caches
      try {
        if (!failed.load(std::memory_order_relaxed)) dispatch(ops[i], worker);
      } catch (const std::bad_alloc&) {
        failed = RUN_NO_MEMORY;
      } catch (const LostRank& lost) {
        failed = lost.status | lost.rank << 8;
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
