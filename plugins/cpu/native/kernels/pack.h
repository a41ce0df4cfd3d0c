// Putting floating-point weights, or plain integers, into panels.
#pragma once

#include <cmath>

#include "each_row.h"
#include "encode.h"
#include "quantize_large.h"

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
    Grid grid = nibbles ? fit_with_zero(w, 15) : fit_int8(w);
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

// A group of the rows from `first` on, one to a lane, padded with zeros.
inline void read_columns(const Rows& source, int first, int group, F (&w)[kPanel]) {
  const int begin = group * kPanel, inputs = min(kPanel, source.width - begin);
  alignas(64) uint32_t bits[kPanel][kLanes] = {};
  for (int lane = 0; lane < min(kLanes, source.capacity - first); ++lane) {
    const char* row = source.row<char>(first + lane);
    if (source.encoding == Encoding::bfloat16)
      for (int i = 0; i < inputs; ++i)
        bits[i][lane] = uint32_t(load<uint16_t>(row + 2 * (begin + i))) << 16;
    else
      for (int i = 0; i < inputs; ++i) bits[i][lane] = load<uint32_t>(row + 4 * (begin + i));
  }
  std::memcpy(w, bits, sizeof w);
}

inline StagePtr pack(Rows source, Band target) {
  return each_row({.capacity = target.end_panel()}, 1, [=](int panel) {
    const BlockShape shape = shape_of(target.format);
    const int groups = shape.inputs / kPanel;
    for (int column = 0; column < kPanel; column += kLanes) {
      for (int block = 0; block < target.blocks(); ++block) {
        F w[8][kPanel];
        for (int group = 0; group < groups; ++group)
          read_columns(source, panel * kPanel + column, block * groups + group, w[group]);
        char* to = target.panel(panel) + block * shape.bytes();
        if (groups > 1)
          pack_large_block(w, target.format == Format::Q5_K ? 5 : 4, to + 4 * column);
        else
          pack_columns(w[0], target.format, to, column);
      }
    }
  });
}

inline StagePtr pack_integers(Rows values, Rows scales, Rows zeros, Band target) {
  const bool nibbles = target.format == Format::int4;
  const int lines = nibbles ? 4 : 8;
  return each_row({.capacity = target.end_panel()}, 1, [=](int panel) {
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

}  // namespace engine::ISA
