// Rows of activations times one panel of an integer format.
//
// One row decodes the weights as it reads them. More rows have them decoded a stretch at a time,
// into bytes that stay in L1 while every tile of rows passes over them.
#pragma once

#include "formats/all.h"
#include "integer_tile.h"

namespace engine::ISA {

struct Operand {
  const char* x;
  ptrdiff_t stride;
  int rows;
};

using PanelSums = float (*)[kPanel];

template <class Stored>
__attribute__((noinline)) void add_one_row(const char* x, const char* panel, int blocks, float* out) {
  constexpr int bytes = Stored::kShape.bytes(), groups = Stored::kGroups;
  const Shorts gain = Shorts{} + int16_t(gain_for(Stored::kCoding));
  F sums[kVectors][1][1];
  std::memcpy(sums, out, sizeof sums);
  const auto add_vector = [&](int vector) __attribute__((always_inline)) {
    const Stored columns(panel, vector, nullptr);
    UNROLL for (int index = 0; index < groups; ++index) {
      // The requests for what lies ahead are spread evenly over the work.
      constexpr int lines = ceil_div(bytes, 64), each = ceil_div(lines, kVectors * groups);
      UNROLL for (int i = 0; i < each; ++i) {
        constexpr int step = ceil_div(bytes, kVectors * groups * each);
        __builtin_prefetch(panel + kLeadBytes + ((vector * groups + index) * each + i) * step, 0, 2);
      }
      const Group group = decoded(columns, index);
      add_group<method_for(Stored::kCoding)>(
          sums[vector], x + index * sizeof(QuantizedGroup), 0, gain,
          [&](int step, int) { return group.codes[step]; },
          [&](int run, int) { return group.scales[run]; },
          [&](int run, int) { return group.minima[run]; });
    }
  };
  for (; blocks--; panel += bytes, x += groups * sizeof(QuantizedGroup)) {
    if constexpr (groups == 1) {
      UNROLL for (int vector = 0; vector < kVectors; ++vector) add_vector(vector);
    } else {
      _Pragma("GCC unroll 1") for (int vector = 0; vector < kVectors; ++vector) {
        asm("" : "+r"(x));  // Or the activations are broadcast once, and spilled.
        add_vector(vector);
      }
    }
  }
  std::memcpy(out, sums, sizeof sums);
}

// Decoded weights: eight lines of codes for each group, and a line for each scale and minimum.
struct Stretch {
  static constexpr int kGroups = 16, kScales = 8, kMinima = 10, kLines = 12;

  alignas(64) float lines[kGroups][kLines][kPanel];
  const char* codes;  // A format whose codes are bytes already is read where it lies.
  ptrdiff_t group_bytes;
  int groups;
};

template <class Stored>
__attribute__((noinline)) void decode(const char* panel, int blocks, const uint32_t* codebook,
                                      Stretch& out) {
  constexpr bool in_place = Stored::kFormat == Format::Q8_0;
  out.codes = in_place ? panel : reinterpret_cast<const char*>(out.lines);
  out.group_bytes = in_place ? Stored::kShape.bytes() : sizeof out.lines[0];
  out.groups = blocks * Stored::kGroups;
  for (int block = 0; block < blocks; ++block, panel += Stored::kShape.bytes()) {
    _Pragma("GCC unroll 1") for (int vector = 0; vector < kVectors; ++vector) {
      const Stored columns(panel, vector, codebook);
      float(*to)[kPanel] = out.lines[block * Stored::kGroups];
      to = reinterpret_cast<decltype(to)>(*to + vector * kLanes);
      asm("" : "+r"(to));  // Or every line gets an address of its own, on the stack.
      const auto decode_group = [&](int index) __attribute__((always_inline)) {
        const Group group = decoded(columns, index);
        const auto lines = to + index * Stretch::kLines;
        UNROLL for (int step = 0; step < (in_place ? 0 : 8); ++step)
            store(lines[step], group.codes[step]);
        UNROLL for (int run = 0; run < kPanel / Stored::kCoding.run; ++run) {
          store(lines[Stretch::kScales + run], group.scales[run]);
          if (Stored::kCoding.minimum) store(lines[Stretch::kMinima + run], group.minima[run]);
        }
      };
      if constexpr (Stored::kSlow) {
        _Pragma("GCC unroll 1") for (int index = 0; index < Stored::kGroups; ++index) decode_group(index);
      } else {
        UNROLL for (int index = 0; index < Stored::kGroups; ++index) decode_group(index);
      }
    }
  }
}

// Requests for memory, a few with each group that a tile works on.
struct Requests {
  const char* at;
  int count, step;

  // So that `times` calls of `some` reach all of these bytes.
  Requests(const char* at, int bytes, int times)
      : at(at), count(ceil_div(bytes, 64 * times)), step(ceil_div(bytes, count * times)) {}

  INLINE void some() {
    _Pragma("GCC unroll 1") for (int i = count; i > 0; --i, at += step) __builtin_prefetch(at, 0, 2);
  }
};

// M rows times kTileVectors vectors, from `column` on.
template <Method How, int M>
__attribute__((noinline, noclone)) void add_tile(const char* x, ptrdiff_t stride, const Stretch& weights,
                                        int16_t gain, int column, PanelSums out, Requests& requests) {
  constexpr int N = kTileVectors;
  Requests ahead = requests;
  F sums[M][N];
  UNROLL for (int m = 0; m < M; ++m) {
    UNROLL for (int n = 0; n < N; ++n) sums[m][n] = load(out[m] + column + n * kLanes);
  }
  const char* codes = weights.codes + 4 * column;
  for (int group = 0; group < weights.groups; ++group, codes += weights.group_bytes) {
    const auto line = [&](int index, int n) {
      return load(weights.lines[group][index] + column + n * kLanes);
    };
    ahead.some();
    add_group<How>(
        sums, x + group * sizeof(QuantizedGroup), stride, Shorts{} + gain,
        [&](int step, int n) { return load<U>(codes + step * kLine + n * sizeof(U)); },
        [&](int run, int n) { return line(Stretch::kScales + run, n); },
        [&](int run, int n) { return line(Stretch::kMinima + run, n); });
  }
  UNROLL for (int m = 0; m < M; ++m) {
    UNROLL for (int n = 0; n < N; ++n) store(out[m] + column + n * kLanes, sums[m][n]);
  }
  requests.at = ahead.at;
}

template <Method How>
__attribute__((noinline)) void add_stretch(Operand in, const Stretch& weights, int gain,
                                           PanelSums out, const char* ahead, int bytes) {
  const int tiles = ceil_div(in.rows, kIntRows);
  Requests requests(ahead, bytes, tiles * kVectors / kTileVectors * weights.groups);
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int count = min(kIntRows, ceil_div(in.rows - row, tiles - tile));
    with_rows<kIntRows>(count, [&]<int M>() {
      for (int column = 0; column < kPanel; column += kTileVectors * kLanes)
        add_tile<How, M>(in.x + row * in.stride, in.stride, weights, gain, column, out + row, requests);
    });
    row += count;
  }
}

// Adds to `out`, which is zero in the band's own columns.
inline void add_products(const Band& band, int panel, Operand in, PanelSums out) {
  const char* const stored = band.panel(panel);
  const int blocks = band.blocks();
  with_integers(band.format, [&]<class Stored>() {
    if constexpr (!Stored::kSlow) {
      if (in.rows == 1) return add_one_row<Stored>(in.x, stored, blocks, out[0]);
    }
    constexpr int most = Stretch::kGroups / Stored::kGroups, bytes = Stored::kShape.bytes();
    Stretch weights;
    for (int block = 0; block < blocks; block += most) {
      const int count = min(most, blocks - block);
      decode<Stored>(stored + block * bytes, count, band.codebook, weights);
      add_stretch<method_for(Stored::kCoding)>(in, weights, gain_for(Stored::kCoding), out,
                                               stored + (block + most) * bytes, count * bytes);
      in.x += weights.groups * sizeof(QuantizedGroup);
    }
  });
  if (!band.factors) return;
  const float* factors = band.factors + (panel - band.first_panel()) * kPanel;
  for (int row = 0; row < in.rows; ++row)
    UNROLL for (int i = 0; i < kPanel; i += kLanes)
        store(out[row] + i, load(out[row] + i) * load(factors + i));
}

}  // namespace engine::ISA
