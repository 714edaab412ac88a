// One thread's view of the team that runs a list of ops.
#pragma once

#include "simd.h"

namespace zoo {

struct Range {
  i64 begin, end;
};

inline Range split(i64 count, i64 parts, i64 part) { return {count * part / parts, count * (part + 1) / parts}; }

struct Worker {
  i64 index, team_size;

  Range share(i64 count) const { return split(count, team_size, index); }

  // This thread's aligned memory, valid until the next call. Throws std::bad_alloc.
  float* scratch(i64 floats) const;
};

// Every thread of the team calls these, and a barrier follows. None waits for another inside.
void run(const EmbedArgs&, const Worker&);
void run(const NormArgs&, const Worker&);
void run(const RopeTableArgs&, const Worker&);
void run(const LinearArgs&, const Worker&);
void run(const QkvArgs&, const Worker&);
void run(const AttentionArgs&, const Worker&);
void run(const SampleArgs&, const Worker&);

}  // namespace zoo
