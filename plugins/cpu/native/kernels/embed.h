// Reading rows back out of panels.
#pragma once

#include <cmath>

#include "each_row.h"
#include "encode.h"
#include "formats/all.h"

namespace engine::ISA {

inline void unpack_integers(const Band& band, int row, int index, float (&w)[kPanel]) {
  const BlockShape shape = shape_of(band.format);
  const int groups = shape.inputs / kPanel, lane = row % kLanes;
  const char* block = band.panel(row / kPanel) + index / groups * shape.bytes();
  Coding coding;
  Group group;
  with_integers(band.format, [&]<class Stored>() {
    coding = Stored::kCoding;
    group = Stored(block, row % kPanel / kLanes, band.codebook).group(index % groups);
  });
  const float factor = band.factors ? band.factors[row - band.first_panel() * kPanel] : 1;
  for (int i = 0; i < kPanel; ++i) {
    const int run = i >= coding.run;
    const int8_t level = (group.codes[i / 4][lane] >> i % 4 * 8) - coding.zero;
    w[i] = group.scales[run][lane] * factor * level;
    if (coding.minimum) w[i] -= group.minima[run][lane];
  }
}

// One group of one row.
inline void unpack(const Band& band, int row, int index, float (&w)[kPanel]) {
  if (is_integer(band.format)) return unpack_integers(band, row, index, w);
  const BlockShape shape = shape_of(band.format);
  const int column = row % kPanel, lane = row % kLanes, groups = shape.inputs / kPanel;
  const char* block = band.panel(row / kPanel) + index / groups * shape.bytes();
  const auto word = [&](int line) { return load<uint32_t>(block + line * kLine + 4 * column); };
  for (int i = 0; i < kPanel; ++i) {
    const int vector = (index % groups * kPanel + i) * kPanel + column - lane;
    switch (band.format) {
      case Format::float32: w[i] = __builtin_bit_cast(float, word(i)); break;
      case Format::bfloat16:
        w[i] = __builtin_bit_cast(float, word(i / 2) >> i % 2 * 16 << 16);
        break;
      case Format::float16: w[i] = load_float16(block + 2 * vector)[lane]; break;
      default:
        w[i] = load_fp8(block + vector)[lane] * kFp8Factor * __builtin_bit_cast(float, word(32));
    }
  }
}

inline StagePtr embed(Rows ids, Matrix weight, Rows out) {
  return each_row(ids, 4, [=](int row) {
    const int id = *ids.row<int32_t>(row), inputs = weight.inputs();
    const bool exists = id >= 0 && id < weight.outputs();
    const Band* band = weight.band_at(id / kPanel);
    while (exists && id >= band->first + band->outputs) ++band;
    for (int begin = 0; begin < inputs; begin += kPanel) {
      float w[kPanel];
      if (exists)
        unpack(*band, id, begin / kPanel, w);
      else  // The NaN fails this sequence alone.
        for (float& value : w) value = NAN;
      put(out, row, 0, begin, min(kPanel, inputs - begin), [&](int i) { return load(w + i); });
    }
  });
}

}  // namespace engine::ISA
