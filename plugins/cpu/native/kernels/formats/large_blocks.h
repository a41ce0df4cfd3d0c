// Formats with blocks of 256 weights, whose runs have small whole scales under a float16 factor.
#pragma once

#include "small_blocks.h"

namespace engine::ISA {

// Four words of 4-bit scales and minima, 16 of 2-bit codes, and the two factors.
struct Q2_K : Columns<Format::Q2_K> {
  using Columns::Columns;
  static constexpr Coding kCoding{16, 3, 0, true};
  const F of_scales = from_float16(word(20)), of_minima = from_float16(word(20) >> 16);

  INLINE Group group(int g) const {
    Group out;
    UNROLL for (int run = 0; run < 2; ++run) {
      const int at = g % 2 * 16 + run * 8;
      out.scales[run] = of_scales * number(bits(word(g / 2), at, 4));
      out.minima[run] = of_minima * number(bits(word(g / 2), at + 4, 4));
    }
    UNROLL for (int step = 0; step < 8; ++step) out.codes[step] =
        fields(word(4 + g / 4 * 8 + step), g % 4 * 2, 2);
    return out;
  }
};

// Eight words of third bits, 16 of the low two, and sixteen 6-bit scales in three.
struct Q3_K : Columns<Format::Q3_K> {
  using Columns::Columns;
  static constexpr Coding kCoding{16, 7, 4};
  const F factor = load_float16(tail(2));

  INLINE Group group(int g) const {
    Group out;
    const U scales = fields(word(24 + g / 2 % 2), g / 4 * 4, 4) | fields(word(26), g / 2 * 2, 2, 4);
    UNROLL for (int run = 0; run < 2; ++run) out.scales[run] =
        factor * number(bits(scales, g % 2 * 16 + run * 8, 8) - 32);
    UNROLL for (int step = 0; step < 8; ++step) out.codes[step] =
        fields(word(8 + g / 4 * 8 + step), g % 4 * 2, 2) | fields(word(step), g, 1, 2);
    return out;
  }
};

// The two factors, eight 6-bit scales and minima in three words, Q5_K's fifth bits, then nibbles.
template <Format Stored, int Bits>
struct WithMinima : Columns<Stored> {
  using Base = Columns<Stored>;
  using Base::Base, Base::word, Base::fields, Base::bits, Base::number;
  static constexpr Coding kCoding{32, (1 << Bits) - 1, 0, true};
  const F of_scales = from_float16(word(0)), of_minima = from_float16(word(0) >> 16);

  INLINE Group group(int g) const {
    const auto multiple = [&](int which) __attribute__((always_inline)) {
      if (g < 4) return number(bits(word(1 + which), 8 * g, 6));
      const U four = fields(word(3), 4 * which, 4) | fields(word(1 + which), 6, 2, 4);
      return number(bits(four, g % 4 * 8, 8));
    };
    Group out{.scales = {of_scales * multiple(0)}, .minima = {of_minima * multiple(1)}};
    UNROLL for (int step = 0; step < 8; ++step) {
      out.codes[step] = fields(word((Bits == 5 ? 12 : 4) + g / 2 * 8 + step), g % 2 * 4, 4);
      if (Bits == 5) out.codes[step] |= fields(word(4 + step), g, 1, 4);
    }
    return out;
  }
};
using Q4_K = WithMinima<Format::Q4_K, 4>;
using Q5_K = WithMinima<Format::Q5_K, 5>;

// 32 words of nibbles, 16 of their top two bits, and sixteen int8 scales.
struct Q6_K : Columns<Format::Q6_K> {
  using Columns::Columns;
  static constexpr Coding kCoding{16, 63, 32};
  const F factor = load_float16(tail(2));

  INLINE Group group(int g) const {
    Group out;
    UNROLL for (int run = 0; run < 2; ++run) out.scales[run] =
        factor * convert<F>(I(word(48 + g / 2) << (24 - g % 2 * 16 - run * 8)) >> 24);
    UNROLL for (int step = 0; step < 8; ++step) out.codes[step] =
        fields(word(g / 4 * 16 + g % 2 * 8 + step), g % 4 / 2 * 4, 4) |
        fields(word(32 + g / 4 * 8 + step), g % 4 * 2, 2, 4);
    return out;
  }
};

// The factor and the top two bits of eight 6-bit scales, a word of their low four, then nibbles.
struct IQ4_XS : Columns<Format::IQ4_XS> {
  using Columns::Columns;
  static constexpr Coding kCoding{32, 255, 128};
  const F factor = from_float16(word(0));

  INLINE Group group(int g) const {
    const U scale = bits(word(1), 4 * g, 4) | bits(word(0), 16 + 2 * g, 2) << 4;
    Group out{.scales = {factor * number(scale - 32)}};
    nibbles(2 + 4 * g, out);
    translate(kUnevenLevels, out);
    return out;
  }
};

}  // namespace engine::ISA
