// Formats with blocks of 256 weights, in which an index picks four or eight weights from a
// codebook.
//
// An entry of a codebook is a word. Its low nibbles are four weights, and its high ones the next
// four, if it has eight. A nibble is the rank of a weight among the format's levels. Its fourth bit
// is then set from the block, for a sign or a shift, and a table gives the code.
#pragma once

#include "columns.h"

namespace engine::ISA {

template <Format Stored>
struct Indexed : Columns<Stored> {
  using Columns<Stored>::Columns;
  static constexpr bool kSlow = true;
};

// Seven signs, and an eighth that makes the negative ones an even number.
INLINE U with_parity(U seven) {
  U parity = seven ^ seven >> 4;
  parity ^= parity >> 2;
  return seven | ((parity ^ parity >> 1) & 1) << 7;
}

// The codes of inputs 8 * index and on, from an entry of eight weights and their fourth bits.
INLINE void set_eight(Table levels, U entry, int index, Group& out) {
  out.codes[2 * index] = look_up(levels, entry & 0x0f0f0f0f);
  out.codes[2 * index + 1] = look_up(levels, entry >> 4 & 0x0f0f0f0f);
}
INLINE U signed_by(U entry, U signs) {
  return entry | spread(signs & 15) << 3 | spread(signs >> 4) << 7;
}

// Magnitudes, as codes about `zero`, and from 8 on their negatives.
constexpr Table both_signs(uint8_t zero, Vector<uint8_t, 8> m) {
  const auto code = [&](int i) { return uint8_t(i < 8 ? zero + m[i] : zero - m[i - 8]); };
  return Table{code(0), code(1), code(2),  code(3),  code(4),  code(5),  code(6),  code(7),
               code(8), code(9), code(10), code(11), code(12), code(13), code(14), code(15)};
}
constexpr Table kTwoBitLevels = both_signs(64, Vector<uint8_t, 8>{8, 25, 43});
// -1, 0 and 1 in eighths, plus 16: shifted up by one, and from 8 on down.
constexpr Table kOneBitLevels = {9, 17, 25, 0, 0, 0, 0, 0, 7, 15, 23};

// Two words a group: four indices; then four times seven signs, and the scale.
struct IQ2_XXS : Indexed<Format::IQ2_XXS> {
  using Indexed::Indexed;
  static constexpr Coding kCoding{32, 107, 64};
  const F factor = load_float16(tail(2)) / 8;

  INLINE Group group(int g) const {
    const U rest = word(2 * g + 1);
    Group out{.scales = {factor * number(2 * (rest >> 28) + 1)}};
    UNROLL for (int i = 0; i < 4; ++i) {
      const U entry = gather_words(codebook, byte(2 * g, i));
      set_eight(kTwoBitLevels, signed_by(entry, with_parity(bits(rest, 7 * i, 7))), i, out);
    }
    return out;
  }
};

// Half a word for eight weights: a 9-bit index and seven signs. Then two words of 4-bit scales.
struct IQ2_XS : Indexed<Format::IQ2_XS> {
  using Indexed::Indexed;
  static constexpr Coding kCoding{16, 107, 64};
  const F factor = load_float16(tail(2)) / 8;

  INLINE Group group(int g) const {
    Group out;
    UNROLL for (int run = 0; run < 2; ++run) out.scales[run] =
        factor * number(2 * bits(word(16 + g / 4), g % 4 * 8 + run * 4, 4) + 1);
    UNROLL for (int i = 0; i < 4; ++i) {
      const U two = word(2 * g + i / 2), entry = gather_words(codebook, bits(two, i % 2 * 16, 9));
      set_eight(kTwoBitLevels, signed_by(entry, with_parity(bits(two, i % 2 * 16 + 9, 7))), i, out);
    }
    return out;
  }
};

// Eight words of indices, eight of signs, two of the indices' top two bits, and two of scales.
struct IQ2_S : Indexed<Format::IQ2_S> {
  using Indexed::Indexed;
  static constexpr Coding kCoding{16, 107, 64};
  const F factor = load_float16(tail(2)) / 8;

  INLINE Group group(int g) const {
    Group out;
    UNROLL for (int run = 0; run < 2; ++run) out.scales[run] =
        factor * number(2 * bits(word(18 + g / 4), g % 4 * 8 + run * 4, 4) + 1);
    UNROLL for (int i = 0; i < 4; ++i) {
      const U index = byte(g, i) | bits(word(16 + g / 4), g % 4 * 8 + 2 * i, 2) << 8;
      set_eight(kTwoBitLevels, signed_by(gather_words(codebook, index), byte(8 + g, i)), i, out);
    }
    return out;
  }
};

// Sixteen words of indices, each of four weights. Then a word a group, as in IQ2_XXS.
struct IQ3_XXS : Indexed<Format::IQ3_XXS> {
  using Indexed::Indexed;
  static constexpr Coding kCoding{32, 126, 64};
  static constexpr Table kLevels =
      both_signs(64, Vector<uint8_t, 8>{4, 12, 20, 28, 36, 44, 52, 62});
  const F factor = load_float16(tail(2)) / 4;

  INLINE Group group(int g) const {
    const U rest = word(16 + g);
    Group out{.scales = {factor * number(2 * (rest >> 28) + 1)}};
    UNROLL for (int i = 0; i < 4; ++i) {
      const U entry = gather_words(codebook, byte(2 * g, 2 * i)) |
                      gather_words(codebook, byte(2 * g, 2 * i + 1)) << 4;
      set_eight(kLevels, signed_by(entry, with_parity(bits(rest, 7 * i, 7))), i, out);
    }
    return out;
  }
};

// Sixteen words of indices, two of their ninth bits, eight of signs, and one of 4-bit scales.
struct IQ3_S : Indexed<Format::IQ3_S> {
  using Indexed::Indexed;
  static constexpr Coding kCoding{32, 31, 16};
  static constexpr Table kLevels = both_signs(16, Vector<uint8_t, 8>{1, 3, 5, 7, 9, 11, 13, 15});
  const F factor = load_float16(tail(2));

  INLINE Group group(int g) const {
    const auto four = [&](int step) __attribute__((always_inline)) {
      const U ninth = bits(word(16 + g / 4), g % 4 * 8 + step, 1);
      return gather_words(codebook, byte(2 * g, step) | ninth << 8);
    };
    Group out{.scales = {factor * number(2 * bits(word(26), 4 * g, 4) + 1)}};
    UNROLL for (int i = 0; i < 4; ++i)
        set_eight(kLevels, signed_by(four(2 * i) | four(2 * i + 1) << 4, byte(18 + g, i)), i, out);
    return out;
  }
};

// Eight words of indices. Then half a word a group: their top three bits, the scale and the shift.
struct IQ1_S : Indexed<Format::IQ1_S> {
  using Indexed::Indexed;
  static constexpr Coding kCoding{32, 25, 16};
  const F factor = load_float16(tail(2)) / 8;

  INLINE Group group(int g) const {
    const U rest = word(8 + g / 2) >> g % 2 * 16, down = -bits(rest, 15, 1) & 0x88888888;
    Group out{.scales = {factor * number(2 * bits(rest, 12, 3) + 1)}};
    UNROLL for (int i = 0; i < 4; ++i) {
      const U index = byte(g, i) | bits(rest, 3 * i, 3) << 8;
      set_eight(kOneBitLevels, gather_words(codebook, index) | down, i, out);
    }
    return out;
  }
};

// Eight words of indices, and four with a nibble for each: its top three bits and its shift. Then
// four half-words, each with four 3-bit scales and a nibble of the factor.
struct IQ1_M : Indexed<Format::IQ1_M> {
  using Indexed::Indexed;
  static constexpr Coding kCoding{16, 25, 16};
  const F factor = from_float16(bits(word(12), 12, 4) | bits(word(12), 28, 4) << 4 |
                                bits(word(13), 12, 4) << 8 | bits(word(13), 28, 4) << 12) /
                   8;

  INLINE Group group(int g) const {
    Group out;
    UNROLL for (int run = 0; run < 2; ++run) out.scales[run] =
        factor * number(2 * bits(word(12 + g / 4), g / 2 % 2 * 16 + g % 2 * 6 + run * 3, 3) + 1);
    UNROLL for (int i = 0; i < 4; ++i) {
      const U rest = word(8 + g / 2) >> (g % 2 * 16 + 4 * i), down = -bits(rest, 3, 1) & 0x88888888;
      set_eight(kOneBitLevels, gather_words(codebook, byte(g, i) | (rest & 7) << 8) | down, i, out);
    }
    return out;
  }
};

}  // namespace engine::ISA
