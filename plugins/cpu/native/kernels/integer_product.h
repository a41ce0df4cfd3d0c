// Rows of activations times one panel of an integer format.
//
// One row decodes the weights as it reads them. More rows have them decoded a stretch at a time,
// into bytes that stay in L1 while every tile of rows passes over them.
#pragma once

#include "../stage.h"
#include "formats/all.h"
#include "integer_tile.h"

namespace engine::ISA {

struct Operand {
  const char* x;
  ptrdiff_t stride;
  int rows;
};

using PanelSums = float (*)[kPanel];

// Whether loops written out for a format repay the time that they take to compile.
template <class Stored>
constexpr bool kUnrolled = kHasDotProducts && !Stored::kSlow;

template <class Stored>
__attribute__((noinline)) void add_one_row(const char* x, const char* panel, int blocks,
                                           float* out) {
  constexpr int bytes = Stored::kShape.bytes(), groups = Stored::kGroups;
  const Shorts gain = Shorts{} + int16_t(gain_for(Stored::kCoding));
  F sums[kVectors][1][1];
  std::memcpy(sums, out, sizeof sums);
  const auto add_vector = [&](int vector) __attribute__((always_inline)) {
    // Requests for what lies ahead are spread evenly over the work: a burst of them stalls the
    // core.
    constexpr int lines = groups > 1 ? ceil_div(bytes, 64 * kVectors) : ceil_div(bytes, 64);
    constexpr int parts = groups > 1 ? groups : kVectors;
    const char* ahead = panel + kLeadBytes + (groups > 1 ? vector * (bytes / kVectors) : 0);
    const Stored columns(panel, vector, nullptr);
    UNROLL for (int index = 0; index < groups; ++index) {
      const int part = groups > 1 ? index : vector;
      if (index) not_before(ahead, sums[vector][0][0]);
      const int first = share(lines, part, parts), end = share(lines, part + 1, parts);
      UNROLL for (int line = first; line < end; ++line) __builtin_prefetch(ahead + 64 * line, 0, 2);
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

// Requests for memory, a little with each piece of work.
struct Requests {
  const char *at, *until;
  int step;  // bytes

  INLINE void some() {
    for (until += step; at < until; at += 64) __builtin_prefetch(at, 0, 2);
  }
};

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
                                      Stretch& out, Requests& requests) {
  Requests ahead = requests;
  constexpr bool in_place = Stored::kFormat == Format::Q8_0;
  out.codes = in_place ? panel : reinterpret_cast<const char*>(out.lines);
  out.group_bytes = in_place ? Stored::kShape.bytes() : sizeof out.lines[0];
  out.groups = blocks * Stored::kGroups;
  for (int block = 0; block < blocks; ++block, panel += Stored::kShape.bytes()) {
    _Pragma("GCC unroll 1") for (int vector = 0; vector < kVectors; ++vector) {
      const Stored columns(panel, vector, codebook);
      float (*to)[kPanel] = out.lines[block * Stored::kGroups];
      to = reinterpret_cast<decltype(to)>(*to + vector * kLanes);
      asm("" : "+r"(to));  // Or every line gets an address of its own, on the stack.
      const auto decode_group = [&](int index) __attribute__((always_inline)) {
        if (index % 2 == 0 && !in_place) ahead.some();
        const Group group = decoded(columns, index);
        const auto lines = to + index * Stretch::kLines;
        UNROLL for (int step = 0; step < (in_place ? 0 : 8); ++step)
            store(lines[step], group.codes[step]);
        UNROLL for (int run = 0; run < kPanel / Stored::kCoding.run; ++run) {
          store(lines[Stretch::kScales + run], group.scales[run]);
          if (Stored::kCoding.minimum) store(lines[Stretch::kMinima + run], group.minima[run]);
        }
      };
      if constexpr (!kUnrolled<Stored>) {
        _Pragma("GCC unroll 1") for (int index = 0; index < Stored::kGroups; ++index)
            decode_group(index);
      } else {
        UNROLL for (int index = 0; index < Stored::kGroups; ++index) decode_group(index);
      }
    }
  }
  requests = ahead;
}

// M rows times kTileVectors vectors, from `column` on.
template <Method How, int M>
__attribute__((noinline, noclone)) void add_tile(const char* x, ptrdiff_t stride,
                                                 const Stretch& weights, int16_t gain, int column,
                                                 PanelSums out, Requests& requests) {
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
  requests = ahead;
}

template <Method How>
__attribute__((noinline)) void add_stretch(Operand in, const Stretch& weights, int gain,
                                           PanelSums out, Requests& requests) {
  const int tiles = ceil_div(in.rows, kIntRows);
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int count = min(kIntRows, ceil_div(in.rows - row, tiles - tile));
    with_rows<kIntRows>(count, [&]<int M>() {
      for (int column = 0; column < kPanel; column += kTileVectors * kLanes)
        add_tile<How, M>(in.x + row * in.stride, in.stride, weights, gain, column, out + row,
                         requests);
    });
    row += count;
  }
}

// Adds to `out`, which is zero in the band's own columns.
inline void add_products(const Band& band, int panel, Operand in, PanelSums out) {
  const char* const stored = band.panel(panel);
  const int blocks = band.blocks();
  with_integers(band.format, [&]<class Stored>() {
    if constexpr (kUnrolled<Stored>) {
      if (in.rows == 1) return add_one_row<Stored>(in.x, stored, blocks, out[0]);
    }
    constexpr int most = Stretch::kGroups / Stored::kGroups, bytes = Stored::kShape.bytes();
    // The next stretch is fetched meanwhile. Decoding takes about as long as two rows.
    constexpr int in_decoding = kVectors * most * ceil_div(Stored::kGroups, 2);
    const int in_tiles = ceil_div(in.rows, kIntRows) * kVectors / kTileVectors * Stretch::kGroups;
    const int early = Stored::kFormat == Format::Q8_0 ? 0 : most * bytes * 2 / (in.rows + 2);
    const int steps[2] = {ceil_div(early, in_decoding), ceil_div(most * bytes - early, in_tiles)};
    Stretch weights;
    for (int block = 0; block < blocks; block += most) {
      const char* next = stored + (block + most) * bytes;
      Requests requests{next, next, steps[0]};
      decode<Stored>(stored + block * bytes, min(most, blocks - block), band.codebook, weights,
                     requests);
      requests.step = steps[1];
      add_stretch<method_for(Stored::kCoding)>(in, weights, gain_for(Stored::kCoding), out,
                                               requests);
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
