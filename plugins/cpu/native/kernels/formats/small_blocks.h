// Formats with blocks of 32 weights.
#pragma once

#include "columns.h"

namespace engine::ISA {

// Our own, for GPTQ, AWQ and rows that do not divide by 256. The tail is the columns' float16
// scales, and then their zero points in eighths.
struct int4 : Columns<Format::int4> {
  using Columns::Columns;
  static constexpr Coding kCoding{32, 15, 0, true};

  INLINE Group group(int) const {
    Group out{.scales = {load_float16(tail(2))}};
    out.minima[0] = out.scales[0] * (number(load_bytes(tail(1) + 2 * kPanel)) / 8);
    nibbles(0, out);
    return out;
  }
};

struct Q4_0 : Columns<Format::Q4_0> {
  using Columns::Columns;
  static constexpr Coding kCoding{32, 15, 8};

  INLINE Group group(int) const {
    Group out{.scales = {load_float16(tail(2))}};
    nibbles(0, out);
    return out;
  }
};

// Word 0 is two float16 numbers: the scale, and the value of code 0.
struct Q4_1 : Columns<Format::Q4_1> {
  using Columns::Columns;
  static constexpr Coding kCoding{32, 15, 0, true};

  INLINE Group group(int) const {
    Group out{.scales = {from_float16(word(0))}, .minima = {-from_float16(word(0) >> 16)}};
    nibbles(1, out);
    return out;
  }
};

// A word of fifth bits comes before the nibbles. A file has input i's at bit i.
template <Format Stored, int Fifths>
struct FiveBits : Columns<Stored> {
  using Columns<Stored>::Columns;

  static void arrange(U* words) {
    U by_byte{};
    for (int step = 0; step < 8; ++step) by_byte |= spread(words[Fifths] >> 4 * step & 15) << step;
    words[Fifths] = by_byte;
  }

  INLINE Group with_codes(Group out) const {
    this->nibbles(Fifths + 1, out);
    UNROLL for (int step = 0; step < 8; ++step) out.codes[step] |=
        this->fields(this->word(Fifths), step, 1, 4);
    return out;
  }
};

struct Q5_0 : FiveBits<Format::Q5_0, 0> {
  using FiveBits::FiveBits;
  static constexpr Coding kCoding{32, 31, 16};

  INLINE Group group(int) const { return with_codes({.scales = {load_float16(tail(2))}}); }
};

struct Q5_1 : FiveBits<Format::Q5_1, 1> {
  using FiveBits::FiveBits;
  static constexpr Coding kCoding{32, 31, 0, true};

  INLINE Group group(int) const {
    return with_codes(
        {.scales = {from_float16(word(0))}, .minima = {-from_float16(word(0) >> 16)}});
  }
};

// Its bytes are kept as dot_bytes wants them.
struct Q8_0 : Columns<Format::Q8_0> {
  using Columns::Columns;
  static constexpr Coding kCoding{32, 255, kWeightBias};

  static void arrange(U* words) {
    for (int i = 0; i < 8; ++i) words[i] ^= kWeightBias * 0x01010101u;
  }

  INLINE Group group(int) const {
    Group out{.scales = {load_float16(tail(2))}};
    UNROLL for (int step = 0; step < 8; ++step) out.codes[step] = word(step);
    return out;
  }
};

// The levels of IQ4_NL and IQ4_XS, plus 128.
constexpr Table kUnevenLevels = Table(Vector<int8_t, 16>{-127, -104, -83, -65, -49, -35, -22, -10,
                                                         1, 13, 25, 38, 53, 69, 89, 113}) ^
                                128;

struct IQ4_NL : Columns<Format::IQ4_NL> {
  using Columns::Columns;
  static constexpr Coding kCoding{32, 255, 128};

  INLINE Group group(int) const {
    Group out{.scales = {load_float16(tail(2))}};
    nibbles(0, out);
    translate(kUnevenLevels, out);
    return out;
  }
};

// Twice the E2M1 floats, plus 16.
constexpr Table kMinifloats = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

// The tail is an exponent with a bias of 127.
struct MXFP4 : Columns<Format::MXFP4> {
  using Columns::Columns;
  static constexpr Coding kCoding{32, 28, 16};

  INLINE Group group(int) const {
    const U exponent = load_bytes(tail(1));
    Group out{.scales = {F(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23)}};
    nibbles(0, out);
    translate(kMinifloats, out);
    return out;
  }
};

// The tail is the columns' e4m3 scales for the first 16 inputs, and then those for the others.
struct NVFP4 : Columns<Format::NVFP4> {
  using Columns::Columns;
  static constexpr Coding kCoding{16, 28, 16};

  INLINE Group group(int) const {
    Group out;
    UNROLL for (int run = 0; run < 2; ++run) out.scales[run] =
        load_fp8(tail(1) + run * kPanel) * (kFp8Factor / 2);
    nibbles(0, out);
    translate(kMinifloats, out);
    return out;
  }
};

}  // namespace engine::ISA
