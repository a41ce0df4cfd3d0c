// Moving a checkpoint's own bits into panels, with every value unchanged.
#pragma once

#include <vector>

#include "each_row.h"
#include "formats/all.h"

namespace engine::ISA {

// Where each of a panel's columns comes from. Null: it is padding.
struct Sources {
  const char *words[kPanel] = {}, *scales[kPanel] = {};
};

inline void pack_gguf(const Sources& from, const Band& band, char* to) {
  constexpr int kMostWords = 64;
  static constexpr char kZeros[4 * kMostWords] = {};
  const BlockShape shape = shape_of(band.format);
  const int tail = shape.tail_bytes(), size = shape.column_bytes();
  const int words_at = shape.tail < 0 ? tail : 0, tail_at = shape.tail < 0 ? 0 : size - tail;
  void (*arrange)(U*) = nullptr;
  with_integers(band.format, [&]<class Stored>() { arrange = Stored::arrange; });
  for (int block = 0, blocks = band.blocks(); block < blocks; ++block, to += shape.bytes()) {
    for (int first = 0; first < kPanel; first += kLanes) {
      const char* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const char* row = from.words[first + lane];
        rows[lane] = row ? row + block * size : kZeros;
        __builtin_prefetch(rows[lane] + 256);
        char* end = to + shape.words * kLine + (first + lane) * tail;
        if (tail == 1) *end = rows[lane][tail_at];
        if (tail == 2) store(end, load<uint16_t>(rows[lane] + tail_at));
      }
      U words[kMostWords];
      for (int i = 0; i < shape.words; ++i) {
        UNROLL for (int lane = 0; lane < kLanes; ++lane) words[i][lane] =
            load<uint32_t>(rows[lane] + words_at + 4 * i);
      }
      arrange(words);
      for (int i = 0; i < shape.words; ++i) store(to + i * kLine + 4 * first, words[i]);
    }
  }
}

// A checkpoint has neighbouring inputs in each byte, where a panel has those 16 apart. Each block
// has `scales` bytes of them, for equal runs.
inline void pack_minifloats(const Sources& from, int inputs, int scales, char* to) {
  const auto one_to_a_byte = [](U nibbles) {
    nibbles = (nibbles | nibbles << 8) & 0x00ff00ff;
    return (nibbles | nibbles << 4) & 0x0f0f0f0f;
  };
  for (int begin = 0; begin < inputs; begin += kPanel, to += 4 * kLine + scales * kPanel) {
    const int halves = min(2, (inputs - begin) / 16);
    for (int first = 0; first < kPanel; first += kLanes) {
      alignas(64) uint32_t words[4][kLanes] = {};
      for (int lane = 0; lane < kLanes; ++lane) {
        const char *values = from.words[first + lane], *own = from.scales[first + lane];
        for (int i = 0; values && i < 2 * halves; ++i)
          words[i][lane] = load<uint32_t>(values + begin / 2 + 4 * i);
        for (int i = 0; i < scales; ++i)
          to[4 * kLine + i * kPanel + first + lane] =
              own && i < halves ? own[begin / kPanel * scales + i] : 0;
      }
      for (int i = 0; i < 4; ++i) {
        const auto four = [&](int word) { return load<U>(words[word]) >> i % 2 * 16 & 0xffff; };
        store(to + i * kLine + 4 * first,
              one_to_a_byte(four(i / 2)) | one_to_a_byte(four(2 + i / 2)) << 4);
      }
    }
  }
}

inline void pack_fp8(const Sources& from, int inputs, char* to) {
  constexpr BlockShape shape = shape_of(Format::fp8);
  for (int begin = 0; begin < inputs; begin += shape.inputs, to += shape.bytes()) {
    std::memset(to, 0, shape.bytes());
    for (int column = 0; column < kPanel; ++column) {
      const char* __restrict values = from.words[column];
      if (!values) continue;
      for (int i = 0, count = min(shape.inputs, inputs - begin); i < count; ++i)
        to[i * kPanel + column] = values[begin + i];
      std::memcpy(to + 32 * kLine + 4 * column, from.scales[column] + begin / shape.inputs * 4, 4);
    }
  }
}

inline StagePtr pack_stored(std::vector<StoredRows> sources, Band target) {
  std::vector<int> ends;
  for (const StoredRows& each : sources)
    ends.push_back((ends.empty() ? 0 : ends.back()) + each.count);
  return each_row({.capacity = target.end_panel() - target.first_panel()}, 1, [=](int index) {
    const int panel = target.first_panel() + index;
    Sources from;
    for (int column = 0; column < kPanel; ++column) {
      const int row = panel * kPanel + column - target.first;
      if (row < 0 || row >= target.outputs) continue;
      const int which = std::upper_bound(ends.begin(), ends.end(), row) - ends.begin();
      const StoredRows& source = sources[which];
      const int own = row - (ends[which] - source.count);
      from.words[column] = source.words + own * source.stride;
      if (source.scales) from.scales[column] = source.scales + own * source.scale_stride;
    }
    char* to = target.panel(panel);
    if (target.format == Format::fp8) return pack_fp8(from, target.inputs, to);
    if (sources[0].scales)
      return pack_minifloats(from, target.inputs, shape_of(target.format).tail_bytes(), to);
    pack_gguf(from, target, to);
  });
}

}  // namespace engine::ISA
