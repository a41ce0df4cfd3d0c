// Putting weights into panels, and reading rows back out of them.
#pragma once

#include <cmath>

#include "each_row.h"
#include "encode.h"
#include "quantize.h"

namespace engine::ISA {

// One group of a panel's columns, with one column in each lane.
inline void pack_columns(const F (&w)[kPanel], Format format, char* group, int column) {
  const auto line = [&](int index) { return group + index * kLine + 4 * column; };
  if (format == Format::float32) {
    for (int i = 0; i < kPanel; ++i) store(line(i), w[i]);
  } else if (format == Format::bfloat16) {
    for (int i = 0; i < kPanel; i += 2)
      store(line(i / 2), to_bfloat16(w[i]) | to_bfloat16(w[i + 1]) << 16);
  } else if (format == Format::float16) {
    for (int i = 0; i < kPanel; ++i) store_float16(group + 2 * (i * kPanel + column), w[i]);
  } else {
    const bool nibbles = format == Format::int4;
    const int lines = nibbles ? 4 : 8;
    char* scales = group + lines * kLine;
    Grid grid = nibbles ? fit_int4(w) : fit_int8(w);
    store_float16(scales + 2 * column, grid.scale <= 65504 ? grid.scale : splat(NAN));
    grid.scale = load_float16(scales + 2 * column);
    if (nibbles)
      store(scales + 2 * kPanel + column, convert<Vector<uint8_t>>(convert<I>(grid.zero * 8)));
    const F inverse = grid.inverse();
    U packed[8] = {};
    for (int i = 0; i < kPanel; ++i) {
      const U q = U(convert<I>(grid.level(w[i], inverse)) + (nibbles ? 0 : kWeightBias)) & 0xff;
      packed[i / 4 % lines] |= q << (i % 4 * 8 + i / 4 / lines * 4);
    }
    for (int index = 0; index < lines; ++index) store(line(index), packed[index]);
  }
}

inline StagePtr pack(Rows source, Matrix target) {
  return each_row({.capacity = target.panels()}, 1, [=](int panel) {
    for (int column = 0; column < kPanel; column += kLanes) {
      const int first = panel * kPanel + column, lanes = min(kLanes, target.outputs - first);
      for (int group = 0; group < target.groups(); ++group) {
        const int begin = group * kPanel, inputs = min(kPanel, target.inputs - begin);
        alignas(64) uint32_t bits[kPanel][kLanes] = {};
        for (int lane = 0; lane < lanes; ++lane) {
          const char* row = source.row<char>(first + lane);
          if (source.encoding == Encoding::bfloat16)
            for (int i = 0; i < inputs; ++i)
              bits[i][lane] = uint32_t(load<uint16_t>(row + 2 * (begin + i))) << 16;
          else
            for (int i = 0; i < inputs; ++i) bits[i][lane] = load<uint32_t>(row + 4 * (begin + i));
        }
        F w[kPanel];
        std::memcpy(w, bits, sizeof w);
        pack_columns(w, target.format, target.panel(panel) + group * group_bytes(target.format),
                     column);
      }
    }
  });
}

inline StagePtr pack_integers(Rows values, Rows scales, Rows zeros, Matrix target) {
  const bool nibbles = target.format == Format::int4;
  const int lines = nibbles ? 4 : 8;
  return each_row({.capacity = target.panels()}, 1, [=](int panel) {
    const int columns = min(kPanel, target.outputs - panel * kPanel);
    if (columns < kPanel) std::memset(target.panel(panel), 0, target.panel_bytes());
    for (int column = 0; column < columns; ++column) {
      const int row = panel * kPanel + column;
      char* to = target.panel(panel);
      for (int group = 0; group < target.groups(); ++group, to += group_bytes(target.format)) {
        const auto word = [&](int line) {
          return load<uint32_t>(values.row<char>(row) + group * kPanel + 4 * line);
        };
        for (int line = 0; line < lines; ++line)
          store<uint32_t>(to + line * kLine + 4 * column,
                          nibbles ? word(line) | word(line + 4) << 4
                                  : word(line) ^ (kWeightBias ? 0 : 0x80808080));
        store(to + lines * kLine + 2 * column, scales.row<uint16_t>(row)[group]);
        if (nibbles) to[lines * kLine + 2 * kPanel + column] = zeros.row<char>(row)[group];
      }
    }
  });
}

inline void unpack_column(const char* group, Format format, int column, float (&w)[kPanel]) {
  const auto word = [&](int line) { return load<uint32_t>(group + line * kLine + 4 * column); };
  const auto half = [&](int offset) {
    return load_float16(group + offset + 2 * (column - column % kLanes))[column % kLanes];
  };
  if (format == Format::float32) {
    for (int i = 0; i < kPanel; ++i) w[i] = __builtin_bit_cast(float, word(i));
  } else if (format == Format::bfloat16) {
    for (int i = 0; i < kPanel; ++i)
      w[i] = __builtin_bit_cast(float, word(i / 2) >> i % 2 * 16 << 16);
  } else if (format == Format::float16) {
    for (int i = 0; i < kPanel; ++i) w[i] = half(2 * i * kPanel);
  } else if (is_k_quant(format)) {
    const float factors[2] = {__builtin_bit_cast(float, word(6)), __builtin_bit_cast(float, word(7))};
    for (int i = 0; i < kPanel; ++i) {
      const int low = word(i / 4 % 4) >> (i % 4 * 8 + i / 16 * 4) & 15;
      const int q = low | (word(4 + i / 16) >> (i % 4 * 8 + i / 4 % 4 * 2) & 3) << 4;
      w[i] = format == Format::q6_k ? factors[i / 16] * (q - 32) : factors[0] * q - factors[1];
    }
  } else if (format == Format::int8) {
    const float step = half(8 * kLine);
    for (int i = 0; i < kPanel; ++i) w[i] = step * int8_t((word(i / 4) >> i % 4 * 8) - kWeightBias);
  } else {
    const float step = half(4 * kLine), zero = uint8_t(group[4 * kLine + 2 * kPanel + column]) / 8.f;
    for (int i = 0; i < kPanel; ++i)
      w[i] = step * ((word(i / 4 % 4) >> (i % 4 * 8 + i / 16 * 4) & 15) - zero);
  }
}

inline StagePtr embed(Rows ids, Matrix weight, Rows out) {
  return each_row(ids, 4, [=](int row) {
    const int id = *ids.row<int32_t>(row);
    for (int group = 0; group < weight.groups(); ++group) {
      float w[kPanel];
      if (id >= 0 && id < weight.outputs)
        unpack_column(weight.panel(id / kPanel) + group * group_bytes(weight.format), weight.format,
                      id % kPanel, w);
      else  // No such row: the NaN fails this sequence alone.
        for (float& value : w) value = NAN;
      const int begin = group * kPanel;
      put(out, row, 0, begin, min(kPanel, weight.inputs - begin),
          [&](int i) { return load(w + i); });
    }
  });
}

}  // namespace engine::ISA
