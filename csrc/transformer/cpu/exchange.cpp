// The sum over the ranks of one host. Each puts its numbers in its mailbox, and then all read all, in the same order.
#include <fcntl.h>

#include <chrono>
#include <thread>

#include "worker.h"

namespace zoo {
namespace {

// Two slots follow it and are used by turns, so that nobody has to wait for the readers as well.
struct Mailbox {
  std::atomic<i64> round;      // the last whose numbers are in. The upper half counts the calls of the model
  std::atomic<i64> abandoned;  // a call that this rank has left with an error
  i64 sizes[2];                // of the sum that each slot is a part of
  i64 padding[12];
};

constexpr i64 SPINS = 2000, YIELDS_PER_CHECK = 200, NAP_MICROSECONDS = 100;

Mailbox& mailbox(const Team& team, i64 rank) {
  return *(Mailbox*)((char*)team.mailboxes + rank * (sizeof(Mailbox) + 2 * team.slot_floats * sizeof(float)));
}

float* slot(const Team& team, i64 rank, i64 round) {
  return (float*)(&mailbox(team, rank) + 1) + round % 2 * team.slot_floats;
}

// The system drops a process's locks when it ends, in whatever way.
bool is_alive(const Team& team, i64 rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = rank, lock.l_len = 1;
  return fcntl(team.descriptor, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void wait_for(const Team& team, i64 rank, i64 round) {
  const Mailbox& box = mailbox(team, rank);
  const auto has_arrived = [&] { return box.round.load(std::memory_order_acquire) >= round; };
  for (i64 spins = 0; spins < SPINS; spins++) {
    if (has_arrived()) return;
    relax();
  }
  const auto start = std::chrono::steady_clock::now();
  for (i64 yields = 1; !has_arrived(); yields++) {
    std::this_thread::yield();  // the rank that we wait for may need this core
    if (yields % YIELDS_PER_CHECK) continue;
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    const i64 status = box.abandoned == round >> 32 && box.abandoned ? RUN_RANK_FAILED
                       : !is_alive(team, rank)                       ? RUN_RANK_DIED
                       : seconds > team.timeout                      ? RUN_RANK_LATE
                                                                     : RUN_DONE;
    if (status != RUN_DONE && !has_arrived()) throw LostRank{status, rank};
    if (seconds > 0.01) std::this_thread::sleep_for(std::chrono::microseconds(NAP_MICROSECONDS));
  }
}

// Elements [begin, end) of the input as it would be with zeros around its columns.
void fill(const ExchangeArgs& args, Range part, float* to) {
  if (args.width == args.total) return (void)std::copy(args.input + part.begin, args.input + part.end, to);
  std::fill(to, to + (part.end - part.begin), 0.0f);
  for (i64 row = part.begin / args.total; row * args.total < part.end; row++) {
    const i64 start = row * args.total + args.first;
    const i64 begin = std::max(start, part.begin), end = std::min(start + args.width, part.end);
    if (begin < end)
      std::copy_n(args.input + row * args.width + (begin - start), end - begin, to + (begin - part.begin));
  }
}

}  // namespace

void run(const ExchangeArgs& args, const Worker& worker) {
  if (worker.index != 0) return;
  const Team team = args.team;
  Mailbox& own = mailbox(team, team.rank);
  const i64 size = args.rows * args.total;
  for (i64 begin = 0; begin < size; begin += team.slot_floats) {
    const i64 round = own.round.load(std::memory_order_relaxed) + 1, count = std::min(team.slot_floats, size - begin);
    fill(args, {begin, begin + count}, slot(team, team.rank, round));
    own.sizes[round % 2] = size;
    own.round.store(round, std::memory_order_release);
    float* const out = args.out + begin;
    for (i64 rank = 0; rank < team.size; rank++) {
      wait_for(team, rank, round);
      if (mailbox(team, rank).sizes[round % 2] != size) throw LostRank{RUN_RANK_DIFFERS, rank};
      const float* from = slot(team, rank, round);
      for (i64 i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        store(out + i, rank ? load(out + i, left) + load(from + i, left) : load(from + i, left), left);
      }
    }
  }
}

}  // namespace zoo
