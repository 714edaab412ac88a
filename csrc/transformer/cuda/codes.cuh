// Where the codes of a quantized matrix lie, and how they become floats. zoo/ops/quantized defines the form.
//
// Four lanes share a row's group. Each takes one part, which is two runs of four columns.
// No code goes through a conversion, which is slow: it is put into the mantissa of a power of two.
#pragma once

#include "common.cuh"

constexpr int BITS = ZOO_BITS, GROUP = 32, PANEL = 16, PARTS = 4, RUNS = 2;
constexpr int PART_WORDS = BITS == 4 ? 1 : BITS == 8 ? 2 : 3;  // at 6 bits, two parts load the same words
constexpr unsigned ZERO_CODE = 1 << (BITS - 1), EACH_BYTE = 0x01010101, EACH_HALF = 0x00010001;

ZOO_DEVICE int count_groups(const Coding& coding, int width) { return ceil_div(coding.first_column + width, GROUP); }

// In one group of one row. The next row of the panel has the next word and the next scale.
struct Place {
  const unsigned* words;
  const Fp16* scale;

  ZOO_DEVICE Place after(int groups) const { return {words + i64(groups) * BITS * PANEL, scale + i64(groups) * PANEL}; }
  ZOO_DEVICE Place at_part(int part) const { return {words + (BITS == 6 ? part / 2 * 3 : part) * PANEL, scale}; }
  ZOO_DEVICE const unsigned* word(int i) const { return words + (BITS == 6 ? i : PARTS * i) * PANEL; }
};

ZOO_DEVICE Place stored_row(const void* weights, const Coding& coding, int width, i64 feature) {
  const unsigned long long row = coding.first_row + feature, start = row / PANEL * count_groups(coding, width) * PANEL;
  return {(const unsigned*)weights + start * BITS + row % PANEL, (const Fp16*)coding.scales + start + row % PANEL};
}

// Within the group.
ZOO_DEVICE int first_column_of(int part, int run) {
  if (BITS != 6) return 4 * (part + PARTS * run);
  return 4 * (run && part % 2 ? 6 + part / 2 : part / 2 * 3 + part % 2 * 2 + run);
}

// A run's four codes, one a byte.
template <int WORDS>
ZOO_DEVICE unsigned codes_of(const unsigned (&words)[WORDS], int part, int run) {
  if constexpr (BITS == 4) {
    return words[0] >> 4 * run & 15 * EACH_BYTE;
  } else if constexpr (BITS == 6) {
    const unsigned tops =
        (words[0] >> 6 & 3 * EACH_BYTE) | (words[1] >> 4 & 12 * EACH_BYTE) | (words[2] >> 2 & 48 * EACH_BYTE);
    return (part % 2 ? (run ? tops : words[2]) : words[run]) & 63 * EACH_BYTE;
  } else {
    return words[run];
  }
}

// A permutation has room for one constant. Given two, the compiler copies the selector to a register for each use.
ZOO_DEVICE unsigned in_register(unsigned constant) { return constant + threadIdx.y; }

// Byte i, less ZERO_CODE.
ZOO_DEVICE float unpack(unsigned codes, int i) {
  return __uint_as_float(__byte_perm(codes, in_register(0x4b000000), 0x7440 + i)) - float((1 << 23) + ZERO_CODE);
}

// Bytes 2 i and 2 i + 1, each as the low byte of a half.
ZOO_DEVICE unsigned under(unsigned high_byte, unsigned bytes, int i) {
  return __byte_perm(bytes, in_register(high_byte), i ? 0x4342 : 0x4140);
}

// Bytes 2 i and 2 i + 1, less ZERO_CODE, exactly. The high bytes are those of 1024 and 128, and of their negatives.
template <class Half>
ZOO_DEVICE unsigned unpack_two(unsigned codes, int i) {
  if constexpr (IS_SAME<Half, Fp16>) {
    return add_halves(Half{}, under(0x64, codes, i), (0xe400 + ZERO_CODE) * EACH_HALF);
  } else if constexpr (BITS < 8) {
    return add_halves(Half{}, under(0x43, codes, i), (0xc300 + ZERO_CODE) * EACH_HALF);
  } else {  // the mantissa has only seven bits, so the eighth chooses between -128 and -256
    return add_halves(Half{}, under(0x43, codes & 127 * EACH_BYTE, i), under(0xc3, ~codes & 128 * EACH_BYTE, i));
  }
}
