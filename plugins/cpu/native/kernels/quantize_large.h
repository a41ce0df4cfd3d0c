// Rounding 256 weights to a block of Q4_K or Q5_K. Each lane is a column of its own.
#pragma once

#include <cmath>

#include "quantize.h"

namespace engine::ISA {

// The values scale * q - minimum, for whole q from 0 to `highest`.
INLINE Grid grid_of(F scale, F minimum, float highest) {
  return {scale, scale > 0 ? minimum / scale : F{}, 0, highest};
}

inline F squared_error(const F (&w)[kPanel], F scale, F minimum, float highest) {
  const Grid grid = grid_of(scale, minimum, highest);
  const F inverse = grid.inverse();
  F errors[2] = {};
  for (int i = 0; i < kPanel; ++i) {
    const F error = fma(grid.level(w[i], inverse), -scale, w[i] + minimum);
    errors[i % 2] = fma(error, error, errors[i % 2]);
  }
  return errors[0] + errors[1];
}

// The float16 of which 63 make `largest`, as a float and as bits.
INLINE F factor_for(F largest, U& bits) {
  Vector<uint16_t> half;
  store_float16(&half, largest <= 63 * 65504.f ? largest / 63 : splat(NAN));
  bits = convert<U>(half);
  return load_float16(&half);
}

// `to` is these columns' part of the block's first line. formats/large_blocks.h has the words.
inline void pack_large_block(const F (&w)[8][kPanel], int bits, char* to) {
  const float highest = (1 << bits) - 1;
  F scales[8], minima[8];
  I largest_scale{};  // Compared as integers, a NaN is the largest.
  F largest_minimum{};
  for (int g = 0; g < 8; ++g) {
    const Grid ideal = fit_with_zero(w[g], highest);
    scales[g] = ideal.scale, minima[g] = ideal.scale * ideal.zero;
    largest_scale = max(largest_scale, I(scales[g]) & 0x7fffffff);
    largest_minimum = max(minima[g], largest_minimum);
  }
  U words[44] = {}, low, high;
  const F of_scales = factor_for(F(largest_scale), low);
  const F of_minima = factor_for(largest_minimum, high);
  words[0] = low | high << 16;

  const auto six_bits = [](F multiple) { return round(min(max(multiple, F{}), splat(63.f))); };
  for (int g = 0; g < 8; ++g) {
    // The nearest multiples are seldom the best pair, since the levels move with them.
    F least = splat(INFINITY), best[2] = {};
    for (float wider : {0, -1, 1}) {
      const F scale = six_bits(scales[g] / of_scales + wider);
      const F centred = minima[g] + (scale * of_scales - scales[g]) * (highest / 2);
      for (float lower : {0, -1, 1}) {
        const F minimum = six_bits(centred / of_minima + lower);
        const F error = squared_error(w[g], scale * of_scales, minimum * of_minima, highest);
        best[0] = error < least ? scale : best[0];
        best[1] = error < least ? minimum : best[1];
        least = min(error, least);
      }
    }
    for (int which = 0; which < 2; ++which) {
      const U multiple = U(convert<I>(best[which]));
      words[1 + which] |= (g < 4 ? multiple : multiple >> 4 << 6) << g % 4 * 8;
      if (g >= 4) words[3] |= (multiple & 15) << (g % 4 * 8 + 4 * which);
    }
    const Grid grid = grid_of(best[0] * of_scales, best[1] * of_minima, highest);
    const F inverse = grid.inverse();
    for (int i = 0; i < kPanel; ++i) {
      const U q = U(convert<I>(grid.level(w[g][i], inverse)));
      words[(bits == 5 ? 12 : 4) + g / 2 * 8 + i / 4] |= (q & 15) << (i % 4 * 8 + g % 2 * 4);
      if (bits == 5) words[4 + i / 4] |= q >> 4 << (i % 4 * 8 + g);
    }
  }
  for (int i = 0; i < (bits == 5 ? 44 : 36); ++i) store(to + i * kLine, words[i]);
}

}  // namespace engine::ISA
