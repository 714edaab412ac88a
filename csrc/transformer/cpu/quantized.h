// Products with quantized weights. Activations are rounded to 8 bits, group by group, so that integers multiply.
#pragma once

#include "simd.h"

namespace zoo {

constexpr i64 GROUP = 32, QUADS = GROUP / 4;
constexpr i64 CODED_ROWS = 16;  // of a panel
constexpr i64 MAX_ROUNDED_TOKENS = 48;

// One group of one token.
struct Rounded {
  int8_t codes[GROUP];
  uint32_t start;  // of a sum. It takes out the offset of the weights' codes, and makes the sum's bits those of a float
  float scale, shift;  // that float * scale + shift is the product with the weights' codes
};

inline i64 count_groups(const Coding& coding, i64 width) { return ceil_div(coding.first_column + width, GROUP); }

// Where the panel that holds a feature starts.
struct CodedPanel {
  const char* words;
  const Fp16* scales;

  CodedPanel(const void* weight, const Coding& coding, i64 feature, i64 width) {
    const i64 before = (coding.first_row + feature) / CODED_ROWS * count_groups(coding, width) * CODED_ROWS;
    words = (const char*)weight + before * coding.bits * 4, scales = (const Fp16*)coding.scales + before;
  }
};

// Some tokens, rounded for weights of one coding. The memory is the caller's.
class RoundedTokens {
 public:
  static i64 floats(const Coding& coding, i64 width, i64 tokens) {
    return round_up(count_groups(coding, width) * (GROUP + (tokens << coding.exact) * sizeof(Rounded) / 4), LANES);
  }

  RoundedTokens(const Coding& coding, i64 width, i64 tokens, float* memory)
      : coding_(coding), width_(width), tokens_(tokens), groups_(count_groups(coding, width)), row_(memory) {}

  void read(i64 token, const Input& input, i64 row) const;

  // out[token][i] = token . feature (first + i), for up to 2 * CODED_ROWS features. Rows of `out` have that many.
  void multiply(const Projection& projection, i64 first, i64 count, float* out) const;

 private:
  Rounded* data() const { return (Rounded*)(row_ + groups_ * GROUP); }  // [groups][1 or 2 passes][tokens]

  const Coding& coding_;
  i64 width_, tokens_, groups_;
  float* row_;
};

// out[0, width) = one row of a quantized table.
void widen_row(const void* table, const Coding& coding, i64 row, i64 width, float* out);

}  // namespace zoo
