// Choosing the scale and zero point of a group of weights. Each lane is a group of its own.
#pragma once

#include "vec.h"

namespace engine::ISA {

// The values scale * (q - zero), for whole q from `lowest` to `highest`.
struct Grid {
  F scale, zero;
  float lowest, highest;

  INLINE F inverse() const { return scale > 0 ? 1 / scale : F{}; }
  INLINE F level(F w, F inverse) const {
    return round(min(max(fma(w, inverse, zero), splat(lowest)), splat(highest)));
  }
};

// In eighths, which fit in a byte.
INLINE F storable_zero(F zero, float highest) {
  return round(min(max(zero * 8, F{}), splat(8 * highest + 7))) / 8;
}

// Keeps, lane by lane, the grid with the least squared error.
struct BestGrid {
  Grid grid;
  F error = splat(__builtin_inff());

  INLINE void consider(F scale, F zero, F its_error) {
    const I better = its_error < error;
    grid.scale = better ? scale : grid.scale;
    grid.zero = better ? zero : grid.zero;
    error = better ? its_error : error;
  }
};

// Rounds the weights to `grid`, refits the grid to those levels by least squares, and considers it.
template <bool WithZero>
INLINE void refine(const F (&w)[kPanel], F sum_w, const Grid& grid, BestGrid& best) {
  const F inverse = grid.inverse();
  // Sums are of the residue, not of the weight, which keeps the error out of rounding's reach.
  F q1{}, qq{}, qr{}, rr{};
  for (F weight : w) {
    const F q = grid.level(weight, inverse) - grid.zero, r = fma(q, -grid.scale, weight);
    if (WithZero) q1 += q;
    qq = fma(q, q, qq);
    qr = fma(q, r, qr);
    rr = fma(r, r, rr);
  }
  F shift{};
  if (WithZero) {
    const F r1 = sum_w - grid.scale * q1, slope = (kPanel * qr - q1 * r1) / (kPanel * qq - q1 * q1);
    const F ideal = grid.zero - (r1 - slope * q1) / kPanel / (grid.scale + slope);
    shift = storable_zero(ideal, grid.highest) - grid.zero;
    // The same sums, about the zero point that can be stored.
    const F lift = grid.scale * shift;
    rr += lift * (2 * r1 + kPanel * lift);
    qr += lift * q1 - shift * (r1 + kPanel * lift);
    qq += shift * (kPanel * shift - 2 * q1);
  }
  const F scale = grid.scale + qr / qq;
  // Where the levels are all alike, the fit divides by nothing and lands anywhere.
  const I sane = (scale > grid.scale / 2) & (scale < grid.scale * 2);
  best.consider(scale, grid.zero + shift, sane ? rr - qr * qr / qq : splat(__builtin_inff()));
}

inline Grid fit_int8(const F (&w)[kPanel]) {
  I bits{};
  for (F weight : w) bits = max(bits, I(weight) & 0x7fffffff);
  const F largest = F(bits);
  BestGrid best{{largest / 127, F{}, -127, 127}};
  for (int shorter = 0; shorter < 8; ++shorter)
    refine<false>(w, F{}, {largest / float(127 - shorter), F{}, -127, 127}, best);
  return best.grid;
}

// For levels from 0 to `highest`.
inline Grid fit_with_zero(const F (&w)[kPanel], float highest) {
  F low{}, high{}, sum{};
  for (F weight : w) low = min(low, weight), high = max(high, weight), sum += weight;
  const F step = (high - low) / highest + sum * 0;  // A NaN among the weights reaches the scale.
  const auto spanning = [&](F from, F to) {
    const F scale = (to - from) / highest, zero = scale > 0 ? -from / scale : F{};
    return Grid{scale, storable_zero(zero, highest), 0, highest};
  };
  BestGrid best{spanning(low, low + highest * step)};
  // Each end of the grid is tried at the extreme weight, and inside and outside it.
  for (float below : {-0.25f, 0.1f, 0.45f, 0.8f})
    for (float above : {-0.25f, 0.1f, 0.45f, 0.8f})
      refine<true>(w, sum, spanning(low + below * step, high - above * step), best);
  refine<true>(w, sum, Grid(best.grid), best);
  return best.grid;
}

}  // namespace engine::ISA
