// Loops that only read, or only multiply, to measure what the machine can do.
#pragma once

#include "each_row.h"
#include "tile.h"

namespace engine::ISA {

// Makes the compiler treat a value as used and changed, at no cost.
template <class V>
INLINE void opaque(V& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+m"(value));
#endif
}

inline StagePtr read_peak(Rows data) {
  return each_row(data, 1, [=](int row) {
    const char* at = data.row<char>(row);
    Prefetch prefetch{at + 4096, 64};
    I sum{};
    for (const char* end = at + data.stride; at < end; at += kLine) {
      prefetch.advance<kLine>();
      sum ^= load<I>(at) ^ load<I>(at + 64);  // One load from each cache line.
    }
    opaque(sum);
  });
}

template <Format Weights>
StagePtr multiply_peak(double multiply_adds) {
  constexpr bool pairs = Weights == Format::bfloat16 && kHasBfloat16;
  constexpr int chains = kLanes == 8 ? 12 : 14, rounds = 1 << 14;
  constexpr double per_task = double(rounds) * chains * kLanes *
                              (is_integer(Weights) ? 4
                               : pairs             ? 2
                                                   : 1);
  return each_row({.capacity = int(multiply_adds / per_task + 0.5)}, 1, [](int) {
    I sums[chains] = {}, a = splat(0x3f013f01), w = a;
    for (int i = 0; i < rounds; ++i) {
      UNROLL for (I& sum : sums) {
        opaque(a);
        if constexpr (Weights == Format::int4 && kPairsSaturate)
          sum = dot_narrow(sum, w, a);
        else if constexpr (is_integer(Weights))
          sum = dot_bytes(sum, w, a);
        else if constexpr (pairs)
          sum = I(dot_pairs(F(sum), w, a));
        else
          sum = I(fma(F(w), F(a), F(sum)));
        I held = sum;
        opaque(held);
        sum = held;
      }
    }
  });
}

}  // namespace engine::ISA
