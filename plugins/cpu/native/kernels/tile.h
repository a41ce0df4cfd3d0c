// The inner loops: a few rows of activations times one panel.
//
// Each output has a lane to itself and is summed over the inputs in order. So its bits do not
// depend on the tile's shape, on the other rows or on the thread: this is batch invariance.
#pragma once

#include "encode.h"

namespace engine::ISA {

// Memory to fetch while computing, spread evenly over the work. It goes to L2: on Zen 5, fetching
// to L1 holds up the tile's own loads, and reading no longer overlaps the arithmetic.
struct Prefetch {
  const char* at;
  ptrdiff_t step;  // Bytes to fetch for every 64 that the tile reads.

  // Where `Every` tiles or more share the work, every `Every`-th request reaches all the lines.
  template <int Bytes, int Every = 1>
  INLINE void advance() {
    constexpr int lines = ceil_div(Bytes, 64);
    UNROLL for (int i = 0; i < lines; i += Every) __builtin_prefetch(at + i * step, 0, 2);
    if (Every > 1 && step > 64 / Every) [[unlikely]] {
      UNROLL for (int i = 0; i < lines; ++i) if (i % Every) __builtin_prefetch(at + i * step, 0, 2);
    }
    at += Bytes % 64 ? Bytes * step / 64 : Bytes / 64 * step;
  }
};

struct NoPrefetch {
  template <int, int>
  void advance() {}
};

constexpr int tile_rows(Format format) { return is_integer(format) ? kIntRows : kFloatRows; }

// Calls `body.operator()<Format>()` with a floating-point format as a constant.
template <class Body>
INLINE auto with_floats(Format format, Body&& body) {
  if (format == Format::float32) return body.template operator()<Format::float32>();
  if (format == Format::float16) return body.template operator()<Format::float16>();
  return body.template operator()<Format::bfloat16>();
}

// Few rows take more of the panel at once, to have enough sums in flight.
constexpr int tile_vectors(int rows) {
  return rows > 2 ? kTileVectors : 8 / rows < kVectors ? 8 / rows : kVectors;
}

// Calls `body.operator()<Rows>()` with the run-time value as a constant.
template <int Most, class Body>
INLINE void with_rows(int rows, Body&& body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body.template operator()<Most>();
}

// M rows by N vectors of a panel's columns, starting at vector `first`.
template <Format Weights, int M, int N = tile_vectors(M)>
struct Tile {
  static constexpr int kWidth = N;
  // A tall tile is seldom alone on a panel.
  static constexpr int kPrefetchEvery = M + 1 >= tile_rows(Weights) ? 2 : 1;
  F sums[M][N] = {};

  // Adds the products of `inputs` inputs: whole groups for integers, whole pairs for bfloat16.
  INLINE void add(const char* x, ptrdiff_t stride, const char* panel, int first, int inputs,
                  auto&& prefetch) {
    if constexpr (is_integer(Weights)) {
      for (int i = 0; i < inputs; i += kPanel) {
        prefetch.template advance<group_bytes(Weights), kPrefetchEvery>();
        if constexpr (is_k_quant(Weights))
          add_six_bits(x, stride, panel, first);
        else
          add_group(x, stride, panel, first);
        x += sizeof(QuantizedGroup);
        panel += group_bytes(Weights);
      }
    } else if constexpr (Weights == Format::float16) {
      _Pragma("GCC unroll 2") for (int i = 0; i < inputs; ++i) {
        prefetch.template advance<kLine / 2, 1>();
        add_halves(x, stride, panel + first * sizeof(F) / 2);
        x += sizeof(float);
        panel += kLine / 2;
      }
    } else {
      constexpr int per_line = Weights == Format::bfloat16 ? 2 : 1;
      _Pragma("GCC unroll 2") for (int i = 0; i < inputs; i += per_line) {
        prefetch.template advance<kLine, kPrefetchEvery>();
        add_line(x, stride, panel + first * sizeof(F));
        x += kHasBfloat16 ? 4 : 4 * per_line;
        panel += kLine;
      }
    }
  }

  INLINE void resume(const float* saved, ptrdiff_t stride, int first) {
    UNROLL for (int m = 0; m < M; ++m) {
      UNROLL for (int n = 0; n < N; ++n) sums[m][n] =
          load(saved + m * stride + (first + n) * kLanes);
    }
  }

  INLINE void save(float* out, ptrdiff_t stride, int first) const {
    UNROLL for (int m = 0; m < M; ++m) {
      UNROLL for (int n = 0; n < N; ++n) store(out + m * stride + (first + n) * kLanes, sums[m][n]);
    }
  }

 private:
  INLINE void add_line(const char* x, ptrdiff_t stride, const char* line) {
    constexpr bool pairs = Weights == Format::bfloat16, widened = pairs && !kHasBfloat16;
    UNROLL for (int half = 0; half < (widened ? 2 : 1); ++half) {
      // A tall tile reads the line again: keeping it would push sums out of AVX2's 16 registers.
      if (half && kLanes == 8 && M > 4) asm("" : "+r"(line));
      U w[N];
      UNROLL for (int n = 0; n < N; ++n) {
        w[n] = load<U>(line + n * sizeof(F));
        if (widened) w[n] = half ? w[n] & 0xffff0000 : w[n] << 16;
      }
      UNROLL for (int m = 0; m < M; ++m) {
        const char* a = x + m * stride + 4 * half;
        UNROLL for (int n = 0; n < N; ++n) {
          if constexpr (pairs && kHasBfloat16)
            sums[m][n] = dot_pairs(sums[m][n], I(w[n]), splat(load<int32_t>(a)));
          else
            sums[m][n] = fma(F(w[n]), splat(load<float>(a)), sums[m][n]);
        }
      }
    }
  }

  INLINE void add_halves(const char* x, ptrdiff_t stride, const char* halves) {
    F w[N];
    UNROLL for (int n = 0; n < N; ++n) w[n] = load_float16(halves + n * sizeof(F) / 2);
    UNROLL for (int m = 0; m < M; ++m) {
      const F a = splat(load<float>(x + m * stride));
      UNROLL for (int n = 0; n < N; ++n) sums[m][n] = fma(w[n], a, sums[m][n]);
    }
  }

  // Four products of six bits are as large as dot_nibbles can chain, so each half is summed apart.
  INLINE void add_six_bits(const char* x, ptrdiff_t stride, const char* group, int first) {
    const auto row = [&](int m) { return reinterpret_cast<const QuantizedGroup*>(x + m * stride); };
    const auto line = [&](int index, int n) { return group + index * kLine + (first + n) * sizeof(F); };
    UNROLL for (int half = 0; half < 2; ++half) {
      I dots[M][N] = {}, zeros[M] = {};
      UNROLL for (int step = 0; step < 4; ++step) {
        U w[N];
        UNROLL for (int n = 0; n < N; ++n) {
          const U tops = load<U>(line(4 + half, n));
          w[n] = (load<U>(line(step, n)) >> 4 * half & 0x0f0f0f0f) |
                 ((step < 3 ? tops << (4 - 2 * min(step, 2)) : tops >> 2) & 0x30303030);
        }
        UNROLL for (int m = 0; m < M; ++m) {
          const I a = splat(load<int32_t>(row(m)->q + 16 * half + 4 * step));
          UNROLL for (int n = 0; n < N; ++n) dots[m][n] = dot_nibbles(dots[m][n], I(w[n]), a);
          if (Weights == Format::q6_k) zeros[m] = dot_nibbles(zeros[m], splat(0x20202020), a);
        }
      }
      UNROLL for (int m = 0; m < M; ++m) {
        const I zero = nibble_total(zeros[m]);
        UNROLL for (int n = 0; n < N; ++n) {
          const F factor = load(line(Weights == Format::q6_k ? 6 + half : 6, n));
          F product = convert<F>(nibble_total(dots[m][n]) - zero) * factor;
          if (Weights == Format::q5_k && half)
            product = fma(load(line(7, n)), splat(-row(m)->sum), product);
          sums[m][n] = fma(product, splat(row(m)->scale), sums[m][n]);
        }
      }
    }
  }

  INLINE void add_group(const char* x, ptrdiff_t stride, const char* group, int first) {
    constexpr bool nibbles = Weights == Format::int4;
    const auto row = [&](int m) { return reinterpret_cast<const QuantizedGroup*>(x + m * stride); };
    I dots[M][N];
    UNROLL for (int m = 0; m < M; ++m) {
      UNROLL for (int n = 0; n < N; ++n) dots[m][n] = nibbles ? I{} : splat(row(m)->start);
    }

    UNROLL for (int step = 0; step < 8; ++step) {
      const int line = nibbles ? step / 2 : step, high = nibbles ? step % 2 : 0;
      U w[N];
      UNROLL for (int n = 0; n < N; ++n) {
        w[n] = load<U>(group + line * kLine + (first + n) * sizeof(F));
        if (nibbles) w[n] = w[n] >> 4 * high & 0x0f0f0f0f;
      }
      UNROLL for (int m = 0; m < M; ++m) {
        const I a = splat(load<int32_t>(row(m)->q + 4 * line + 16 * high));
        UNROLL for (int n = 0; n < N; ++n) dots[m][n] =
            (nibbles ? dot_nibbles : dot_bytes)(dots[m][n], I(w[n]), a);
      }
    }

    const char* scales = group + (nibbles ? 4 : 8) * kLine;
    UNROLL for (int n = 0; n < N; ++n) {
      const int column = (first + n) * kLanes;
      const F scale = load_float16(scales + 2 * column);
      F zero{};
      if (nibbles) zero = load_bytes(scales + 2 * kPanel + column) * (-1.f / 8);
      UNROLL for (int m = 0; m < M; ++m) {
        // Either way it is the exact product, times the row's scale, rounded once.
        F scaled;
        if (nibbles)
          scaled =
              fma(zero, splat(row(m)->sum), convert<F>(nibble_total(dots[m][n]))) * row(m)->scale;
        else if (kHasFma)
          scaled = fma(F(dots[m][n]), splat(row(m)->scale), splat(row(m)->offset));
        else
          scaled = (F(dots[m][n]) - kRounder) * row(m)->scale;
        sums[m][n] = fma(scaled, scale, sums[m][n]);
      }
    }
  }
};

// Rewrites an int4 panel as an int8 one of 8 * (q - zero). Its products are exactly eight times as
// large, and take fewer instructions, which pays once several tiles share the panel.
inline void widen(const char* panel, int groups, char* to) {
  using Bytes = Vector<uint8_t, sizeof(U)>;
  for (; groups--; panel += group_bytes(Format::int4), to += group_bytes(Format::int8)) {
    const char* scales = panel + 4 * kLine;
    std::memcpy(to + 8 * kLine, scales, 2 * kPanel);
    for (int column = 0; column < kPanel; column += kLanes) {
      const U zero = U(convert<I>(load_bytes(scales + 2 * kPanel + column))) * 0x01010101;
      const Bytes offset = uint8_t(kWeightBias) - Bytes(zero);
      UNROLL for (int line = 0; line < 4; ++line) {
        const U both = load<U>(panel + line * kLine + 4 * column);
        store(to + line * kLine + 4 * column, Bytes(both << 3 & 0x78787878) + offset);
        store(to + (line + 4) * kLine + 4 * column, Bytes(both >> 1 & 0x78787878) + offset);
      }
    }
  }
}

// out[m][0..32) = row m of x times the panel. `prefetch` is what a single pass would fetch.
template <Format Weights>
__attribute__((noinline)) void multiply(int rows, const char* x, ptrdiff_t stride,
                                        const char* panel, int inputs, float* out,
                                        ptrdiff_t out_stride, Prefetch prefetch) {
  with_rows<tile_rows(Weights)>(rows, [&]<int M>() __attribute__((always_inline)) {
    constexpr int width = Tile<Weights, M>::kWidth;
    prefetch.step = ceil_div(prefetch.step, kVectors / width);
    for (int first = 0; first < kVectors; first += width) {
      Tile<Weights, M> tile;
      tile.add(x, stride, panel, first, inputs, prefetch);
      tile.save(out, out_stride, first);
    }
  });
}

}  // namespace engine::ISA
