// The floating-point inner loops: a few rows of activations times one panel.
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

constexpr int kLeadBytes = 8 << 10;  // How far ahead of its reading a lone tile fetches.

struct NoPrefetch {
  template <int, int>
  void advance() {}
};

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
  static constexpr int kPrefetchEvery = M + 1 >= kFloatRows ? 2 : 1;
  F sums[M][N] = {};

  // Adds the products of `inputs` inputs: whole pairs for bfloat16.
  INLINE void add(const char* x, ptrdiff_t stride, const char* panel, int first, int inputs,
                  auto&& prefetch) {
    if constexpr (Weights == Format::fp8) {
      for (int i = 0; i < inputs; i += 4, x += 4 * sizeof(float), panel += kLine) {
        prefetch.template advance<kLine, 1>();
        UNROLL for (int j = 0; j < 4; ++j)
            add_input(x + j * sizeof(float), stride, panel + j * kPanel + first * kLanes);
      }
    } else if constexpr (Weights == Format::float16) {
      _Pragma("GCC unroll 2") for (int i = 0; i < inputs; ++i) {
        prefetch.template advance<kLine / 2, 1>();
        add_input(x, stride, panel + first * sizeof(F) / 2);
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

  // Of fp8, whose blocks are summed apart and then scaled.
  INLINE void add_scaled(const char* x, ptrdiff_t stride, const char* panel, int first, int inputs,
                         Prefetch& prefetch) {
    constexpr BlockShape shape = shape_of(Weights);
    for (int i = 0; i < inputs; i += shape.inputs, panel += shape.bytes()) {
      Tile block;
      block.add(x + i * sizeof(float), stride, panel, first, min(shape.inputs, inputs - i),
                prefetch);
      prefetch.advance<kLine>();
      UNROLL for (int n = 0; n < N; ++n) {
        const F scale = load(panel + shape.inputs * kPanel + (first + n) * sizeof(F)) * kFp8Factor;
        UNROLL for (int m = 0; m < M; ++m) sums[m][n] = fma(block.sums[m][n], scale, sums[m][n]);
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

  INLINE void add_input(const char* x, ptrdiff_t stride, const char* values) {
    F w[N];
    UNROLL for (int n = 0; n < N; ++n) w[n] = Weights == Format::fp8
                                                  ? load_fp8(values + n * kLanes)
                                                  : load_float16(values + n * kLanes * 2);
    UNROLL for (int m = 0; m < M; ++m) {
      const F a = splat(load<float>(x + m * stride));
      UNROLL for (int n = 0; n < N; ++n) sums[m][n] = fma(w[n], a, sums[m][n]);
    }
  }
};

// out[m][0..32) = row m of x times the panel. `prefetch` is what a single pass would fetch.
template <Format Weights>
__attribute__((noinline)) void multiply(int rows, const char* x, ptrdiff_t stride,
                                        const char* panel, int inputs, float* out,
                                        ptrdiff_t out_stride, Prefetch prefetch) {
  with_rows<kFloatRows>(rows, [&]<int M>() __attribute__((always_inline)) {
    constexpr int width = Tile<Weights, M>::kWidth;
    prefetch.step = ceil_div(prefetch.step, kVectors / width);
    for (int first = 0; first < kVectors; first += width) {
      Tile<Weights, M> tile;
      if constexpr (Weights == Format::fp8)
        tile.add_scaled(x, stride, panel, first, inputs, prefetch);
      else
        tile.add(x, stride, panel, first, inputs, prefetch);
      tile.save(out, out_stride, first);
    }
  });
}

}  // namespace engine::ISA
