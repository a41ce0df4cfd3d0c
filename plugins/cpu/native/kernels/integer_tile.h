// The integer inner loop: a few rows of quantised activations times decoded weights.
//
// A run's products are summed exactly, in integers, and then join the output's float sum. That
// takes the same steps for one row as for many, so the bits do not depend on the batch.
#pragma once

#include "formats/columns.h"
#include "tile.h"

namespace engine::ISA {

// How this instruction set multiplies a format's codes. Formats that agree in it share their tiles.
struct Method {
  int run;
  bool narrow;  // A run's sums fit in 16 bits.
  bool minimum;
};

constexpr Method method_for(Coding coding) {
  const bool fits = coding.largest * 128 * (coding.run / 4) < 1 << 15;
  return {coding.run, kPairsSaturate && fits, coding.minimum};
}

// Activations carry their sums times 128, for a zero point of 128. Codes about a smaller one are
// moved there, or else their narrow sums are multiplied by this.
constexpr int gain_for(Coding coding) {
  return method_for(coding).narrow && !coding.minimum ? 128 / coding.zero : 1;
}

// A group as `add_group` takes it.
template <class Stored>
INLINE Group decoded(const Stored& columns, int index) {
  constexpr Coding coding = Stored::kCoding;
  Group group = columns.group(index);
  if constexpr (!method_for(coding).narrow && !coding.minimum && coding.zero != kWeightBias) {
    constexpr uint8_t shift = kWeightBias - coding.zero;
    UNROLL for (int i = 0; i < 8; ++i) group.codes[i] = U(Octets(group.codes[i]) + shift);
  }
  UNROLL for (int run = 0; run < kPanel / coding.run; ++run) {
    if (gain_for(coding) > 1) group.scales[run] *= 1.f / gain_for(coding);
    if (coding.minimum) group.minima[run] *= 1.f / 128;
  }
  return group;
}

// Adds one group's products to M rows of N vectors. `codes(step, n)`, `scale(run, n)` and
// `minimum(run, n)` give the weights.
template <Method How, int M, int N>
INLINE void add_group(F (&sums)[M][N], const char* x, ptrdiff_t stride, Shorts gain, auto codes,
                      auto scale, auto minimum) {
  // The integer sum may start as the bits of a float, and so need no conversion.
  constexpr bool as_float = !How.narrow && How.run == kPanel && kHasFma;
  constexpr bool biased = !How.minimum && (How.narrow || kWeightBias);
  const auto row = [&](int m) { return reinterpret_cast<const QuantizedGroup*>(x + m * stride); };
  UNROLL for (int run = 0; run < kPanel / How.run; ++run) {
    I dots[M][N];
    UNROLL for (int m = 0; m < M; ++m) {
      const I start = !as_float ? I{} : How.minimum ? I(splat(kRounder)) : splat(row(m)->start);
      UNROLL for (int n = 0; n < N; ++n) dots[m][n] = start;
    }
    UNROLL for (int i = 0; i < How.run / 4; ++i) {
      const int step = run * How.run / 4 + i;
      I w[N];
      UNROLL for (int n = 0; n < N; ++n) w[n] = I(codes(step, n));
      UNROLL for (int m = 0; m < M; ++m) {
        const I a = splat(load<int32_t>(row(m)->q + 4 * step));
        UNROLL for (int n = 0; n < N; ++n) {
          if constexpr (How.narrow)
            dots[m][n] = dot_narrow(dots[m][n], w[n], a);
          else
            dots[m][n] = dot_bytes(dots[m][n], w[n], a);
        }
      }
    }
    UNROLL for (int m = 0; m < M; ++m) {
      const F unit = splat(row(m)->scale);
      const F sum = splat(How.run == kPanel ? row(m)->sum : row(m)->half_sums[run]);
      UNROLL for (int n = 0; n < N; ++n) {
        if constexpr (How.narrow) dots[m][n] = widened(dots[m][n], gain);
        const F product = as_float ? fma(F(dots[m][n]), unit, splat(row(m)->offset))
                          : biased ? fma(convert<F>(dots[m][n]), unit, sum)
                                   : convert<F>(dots[m][n]) * unit;
        sums[m][n] = fma(product, scale(run, n), sums[m][n]);
        if constexpr (How.minimum) sums[m][n] = fma(sum, minimum(run, n), sums[m][n]);
      }
    }
  }
}

}  // namespace engine::ISA
