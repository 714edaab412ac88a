// Attention for a few queries, which is bound by memory. Lanes run along a head's dimension.
#pragma once

#include "attention_group.h"
#include "functions.h"
#include "running_softmax.h"

namespace zoo {

// Fetches keys and their values at an even pace while loops read others. Two streams are faster than one.
class Fetch {
 public:
  // `bytes` of each, in the time that it takes to read `bytes_read`. The values lie `gap` bytes on.
  Fetch(const void* keys, i64 gap, i64 bytes, i64 bytes_read)
      : at_(uintptr_t(keys)), gap_(gap), pace_(std::min(FULL / 2, quotient(FULL * bytes, bytes_read) + 1)) {}

  template <i64 BYTES_READ>
  ZOO_INLINE void keep_up() {
    ZOO_UNROLL
    for (i64 byte = 0; 2 * byte < BYTES_READ; byte += CACHE_LINE) prefetch(at_ + byte), prefetch(at_ + gap_ + byte);
    at_ += uintptr_t(pace_) * BYTES_READ / FULL;
  }

 private:
  static constexpr i64 FULL = 256;
  uintptr_t at_;
  i64 gap_, pace_;
};

template <class T>
class RowAttention {
 public:
  RowAttention(const Group<T>& group, const Worker& worker) : group_(group) {
    const i64 copy_floats = width_ == group.dim ? 0 : BLOCK * width_;
    queries_ = worker.scratch(count_ * (2 * width_ + BLOCK) + copy_floats);
    weighted_ = queries_ + count_ * width_, scores_ = weighted_ + count_ * width_;
    copy_ = (T*)(scores_ + count_ * BLOCK);
    for (i64 q = 0; q < count_; q++) {
      states_[q] = {splat(-FLT_MAX), Vec{}, Vec{}, group.query(q)};
      const T* query = padded((const T*)group.args.query + states_[q].query.row, 1);
      for (i64 d = 0; d < width_; d += STEP) {
        write_raw(queries_ + q * width_ + d, load_two(query + d));
        write_raw(weighted_ + q * width_ + d, Two{});
      }
    }
  }

  static constexpr i64 MAX_QUERIES = LANES * 3 / 2 - 1;  // more fill a panel well enough

  // `next` is where the thread's next keys will probably lie.
  void attend(Range keys, const T* next) {
    const i64 dim = group_.dim, size = sizeof(T), gap = (group_.values - group_.keys) * size;
    const i64 first_block = std::min(BLOCK, keys.end - keys.begin), row_reads = ceil_div(count_, TILE) * width_ * size;
    for (i64 byte = 0; byte < first_block * dim * size; byte += CACHE_LINE) {  // unless the last task foresaw it
      const uintptr_t at = uintptr_t(group_.keys + keys.begin * dim) + byte;
      prefetch(at), prefetch(at + gap);
    }
    for (i64 first = keys.begin; first < keys.end; first += BLOCK) {
      const i64 count = std::min(BLOCK, keys.end - first), left = keys.end - first - count;
      const i64 coming = left ? std::min(BLOCK, left) : first_block, reads = count + round_up(count, LANES);
      Fetch fetch(left ? group_.keys + (first + count) * dim : next, gap, coming * dim * size, reads * row_reads);
      const T* rows = padded(group_.keys + first * dim, count);
      in_tiles([&](i64 q, auto tile) { score<tile()>(rows, count, q, fetch); });
      for (i64 q = 0; q < count_; q++) weigh(q, first, count);
      rows = padded(group_.values + first * dim, count);
      in_tiles([&](i64 q, auto tile) {
        i64 d = 0;
        for (; d + 2 * STEP <= width_; d += 2 * STEP) add_values<tile(), 2>(rows, count, q, d, fetch);
        if (d < width_) add_values<tile(), 1>(rows, count, q, d, fetch);
      });
    }
  }

  // Once for each query.
  Attended result(i64 q) {
    float* weighted = weighted_ + q * width_;
    for (i64 d = 0; IS_UNZIPPED && d < width_; d += STEP) {
      const auto [even, odd] = read_raw<Two>(weighted + d);
      write_raw(weighted + d, Two{zip<0>(even, odd), zip<1>(even, odd)});
    }
    return {weighted, states_[q].peak[0], sum(states_[q].totals)};
  }

 private:
  static constexpr i64 BLOCK = 64, STEP = 2 * LANES, TILE = LANES == 16 ? 4 : 3;
  static constexpr bool IS_UNZIPPED = std::is_same_v<T, Bf16>;

  struct Two {
    Vec a, b;
  };

  struct State {
    Vec peak, totals, decay;
    typename Group<T>::Query query;
  };

  // bfloat16 widens in half the steps if the even elements go to one vector and the odd ones to the other.
  static ZOO_INLINE Two load_two(const T* from) {
    if constexpr (IS_UNZIPPED) {
      const Bits pairs = read_raw<Bits>(from);
      return {(Vec)(pairs << 16), (Vec)(pairs & 0xffff0000)};
    } else {
      return {load(from), load(from + LANES)};
    }
  }

  // Halves the lanes that each sum lies in, and interleaves those of x and y.
  static ZOO_INLINE Vec merge(Vec x, Vec y) { return zip<0>(x, y) + zip<1>(x, y); }

  // Rows of whole steps: in place, or else a copy.
  const T* padded(const T* rows, i64 count) const {
    const i64 dim = group_.dim;
    if (width_ == dim) return rows;
    for (i64 k = 0; k < count; k++) {
      std::memset(copy_ + (k + 1) * width_ - STEP, 0, STEP * sizeof(T));
      std::memcpy(copy_ + k * width_, rows + k * dim, dim * sizeof(T));
    }
    return copy_;
  }

  template <class Body>
  ZOO_INLINE void in_tiles(Body body) const {
    for (i64 q = 0; q < count_; q += TILE) {
      switch (count_ - q) {
        case 1: body(q, std::integral_constant<int, 1>{}); break;
        case 2: body(q, std::integral_constant<int, 2>{}); break;
        case 3: body(q, std::integral_constant<int, 3>{}); break;
        default: body(q, std::integral_constant<int, TILE>{});
      }
    }
  }

  // Four keys at a time, so far apart that merging their sums leaves a vector of scores in order.
  template <int QUERIES>
  __attribute__((noinline)) void score(const T* keys, i64 count, i64 first_query, Fetch& shared_fetch) const {
    constexpr i64 GAP = LANES / 4;
    const i64 width = width_;
    const float* queries = queries_ + first_query * width;
    Fetch fetch = shared_fetch;
    for (i64 first = 0; first < count; first += LANES) {
      Vec fours[QUERIES][GAP];
      for (i64 i = 0; i < GAP; i++) {
        const T* rows[4];
        ZOO_UNROLL
        for (i64 r = 0; r < 4; r++) rows[r] = keys + std::min(first + i + r * GAP, count - 1) * width;
        Vec totals[QUERIES][4] = {};
        for (i64 d = 0; d < width; d += STEP) {
          fetch.keep_up<4 * STEP * sizeof(T)>();
          ZOO_UNROLL
          for (i64 r = 0; r < 4; r++) {
            const auto [a, b] = load_two(rows[r] + d);
            ZOO_UNROLL
            for (i64 q = 0; q < QUERIES; q++) {
              totals[q][r] += a * load(queries + q * width + d);
              totals[q][r] += b * load(queries + q * width + d + LANES);
            }
          }
        }
        ZOO_UNROLL
        for (i64 q = 0; q < QUERIES; q++) {
          fours[q][i] = merge(merge(totals[q][0], totals[q][2]), merge(totals[q][1], totals[q][3]));
        }
      }
      ZOO_UNROLL
      for (i64 q = 0; q < QUERIES; q++) {
        ZOO_UNROLL
        for (i64 half = GAP / 2; half > 0; half /= 2) {
          ZOO_UNROLL
          for (i64 i = 0; i < half; i++) fours[q][i] = merge(fours[q][i], fours[q][i + half]);
        }
        store(scores_ + (first_query + q) * BLOCK + first, fours[q][0]);
      }
    }
    shared_fetch = fetch;
  }

  // Scales, caps and biases a query's products, and hides padding.
  void shape(float* scores, const typename Group<T>::Query& query, i64 first, i64 count) const {
    const AttentionArgs& args = group_.args;
    const float slope = group_.slope(query.head);
    for (i64 k = 0; k < count; k += LANES) {
      const Vec score = load(scores + k) * float(args.scale);
      const Ints positions = group_.positions ? (Ints)load((const float*)group_.positions + first + k, count - k)
                                              : lane_indices() + int(first + k);
      const Vec bias = slope * __builtin_convertvector(positions - int(group_.origin(query)), Vec);
      store(scores + k, positions < 0 ? splat(-INFINITY) : (args.cap ? capped(score, args.cap) : score) + bias);
    }
    for (i64 k = 0; args.bucket_bias && k < count; k++) {
      scores[k] += group_.learned_bias(query.head, query.keys.end - 1 - first - k);
    }
  }

  // Turns a query's products into weights.
  ZOO_INLINE void weigh(i64 q, i64 first, i64 count) {
    const AttentionArgs& args = group_.args;
    State& state = states_[q];
    float* scores = scores_ + q * BLOCK;
    const bool is_shaped = args.cap || args.slopes || args.bucket_bias || group_.has_padding(first, count);
    if (is_shaped) shape(scores, state.query, first, count);
    const float scale = is_shaped ? 1 : args.scale;
    const i64 begin = state.query.keys.begin, end = std::min(state.query.keys.end, first + count);
    const uint32_t visible = std::max<i64>(0, end - begin);
    Vec peak = state.peak, totals{};
    for (i64 k = 0; k < count; k += LANES) {
      const Bits place = (Bits)lane_indices() + uint32_t(first + k - begin);  // wraps around before `begin`
      const Vec score = place < visible ? load(scores + k) * scale : splat(-INFINITY);
      store(scores + k, score);
      peak = max(score, peak);
    }
    ZOO_UNROLL
    for (i64 round = 1; round < LANES; round *= 2) peak = max(zip<0>(peak, peak), zip<1>(peak, peak));
    for (i64 k = 0; k < count; k += LANES) {
      const Vec weights = exp_of_negative(load(scores + k) - peak);
      store(scores + k, weights);
      totals += weights;
    }
    state.decay = exp_of_negative(state.peak - peak);
    state.peak = peak, state.totals = state.totals * state.decay + totals;
  }

  // weighted = weighted * decay + weights . values, for STEPS steps from element `d` on.
  template <int QUERIES, int STEPS>
  __attribute__((noinline)) void add_values(const T* values, i64 count, i64 first_query, i64 d, Fetch& shared_fetch) {
    const i64 width = width_;
    const float* weights = scores_ + first_query * BLOCK;
    float* weighted = weighted_ + first_query * width + d;
    Fetch fetch = shared_fetch;
    Vec totals[QUERIES][2 * STEPS];
    ZOO_UNROLL
    for (i64 q = 0; q < QUERIES; q++) {
      const Vec decay = states_[first_query + q].decay;
      ZOO_UNROLL
      for (i64 v = 0; v < 2 * STEPS; v++) totals[q][v] = load(weighted + q * width + v * LANES) * decay;
    }
    for (i64 k = 0; k < count; k++) {
      fetch.keep_up<STEPS * STEP * sizeof(T)>();
      ZOO_UNROLL
      for (i64 s = 0; s < STEPS; s++) {
        const auto [a, b] = load_two(values + k * width + d + s * STEP);
        ZOO_UNROLL
        for (i64 q = 0; q < QUERIES; q++) {
          totals[q][2 * s] += weights[q * BLOCK + k] * a;
          totals[q][2 * s + 1] += weights[q * BLOCK + k] * b;
        }
      }
    }
    ZOO_UNROLL
    for (i64 q = 0; q < QUERIES; q++) {
      ZOO_UNROLL
      for (i64 v = 0; v < 2 * STEPS; v++) store(weighted + q * width + v * LANES, totals[q][v]);
    }
    shared_fetch = fetch;
  }

  const Group<T>& group_;
  const i64 count_ = group_.heads * group_.args.tokens, width_ = round_up(group_.dim, STEP);
  float *queries_, *weighted_, *scores_;
  T* copy_;
  State states_[MAX_QUERIES];
};

}  // namespace zoo
