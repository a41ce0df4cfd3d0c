// GGUF's K-quant blocks of 256 weights, moved into panels with every value unchanged.
#pragma once

#include "each_row.h"
#include "vec.h"

namespace engine::ISA {

// One group of one column, as layout.h describes it.
struct SixBits {
  uint8_t q[kPanel];
  float factors[2];
};

INLINE float float16_at(const uint8_t* from) {
  const uint16_t lanes[kLanes] = {load<uint16_t>(from)};
  return load_float16(lanes)[0];
}

// Two float16 factors, eight 6-bit scales and minima in 12 bytes, Q5_K's fifth bits, then nibbles.
inline SixBits group_of_q4_k(const uint8_t* block, int group, bool five_bits) {
  const uint8_t *packed = block + 4, *fifth = block + 16;
  const uint8_t* nibbles = fifth + (five_bits ? 32 : 0) + group / 2 * 32;
  SixBits out;
  for (int which = 0; which < 2; ++which) {
    const int first = packed[4 * which + group % 4], last = packed[8 + group % 4];
    const int multiple = group < 4 ? first & 63 : (last >> 4 * which & 15) | first >> 6 << 4;
    out.factors[which] = float16_at(block + 2 * which) * multiple;
  }
  for (int i = 0; i < kPanel; ++i)
    out.q[i] = (nibbles[i] >> group % 2 * 4 & 15) | (five_bits ? (fifth[i] >> group & 1) << 4 : 0);
  return out;
}

// 128 bytes of nibbles, 64 of their top two bits, sixteen int8 scales, then a float16 factor.
inline SixBits group_of_q6_k(const uint8_t* block, int group) {
  const uint8_t* nibbles = block + group / 4 * 64 + group % 2 * 32;
  const uint8_t* tops = block + 128 + group / 4 * 32;
  SixBits out;
  for (int half = 0; half < 2; ++half)
    out.factors[half] = float16_at(block + 208) * int8_t(block[192 + 2 * group + half]);
  for (int i = 0; i < kPanel; ++i)
    out.q[i] = (nibbles[i] >> group % 4 / 2 * 4 & 15) | (tops[i] >> group % 4 * 2 & 3) << 4;
  return out;
}

// Each row of `blocks` is the bytes of one output, in Q4_K, Q5_K or Q6_K as `bits` says.
inline StagePtr pack_blocks(Rows blocks, int bits, Matrix target) {
  const int block_bytes = bits == 4 ? 144 : bits == 5 ? 176 : 210;
  return each_row({.capacity = target.panels()}, 1, [=](int panel) {
    const int columns = min(kPanel, target.outputs - panel * kPanel);
    if (columns < kPanel) std::memset(target.panel(panel), 0, target.panel_bytes());
    for (int group = 0; group < target.groups(); ++group)
      for (int column = 0; column < columns; ++column) {
        const uint8_t* block = blocks.row<uint8_t>(panel * kPanel + column) + group / 8 * block_bytes;
        const SixBits from =
            bits == 6 ? group_of_q6_k(block, group % 8) : group_of_q4_k(block, group % 8, bits == 5);
        char* to = target.panel(panel) + group * group_bytes(target.format) + 4 * column;
        uint32_t lines[6] = {};
        for (int step = 0; step < 8; ++step) {
          const uint32_t four = load<uint32_t>(from.q + 4 * step);
          lines[step % 4] |= (four & 0x0f0f0f0f) << step / 4 * 4;
          lines[4 + step / 4] |= (four >> 4 & 0x03030303) << step % 4 * 2;
        }
        for (int line = 0; line < 6; ++line) store(to + line * kLine, lines[line]);
        for (int line = 0; line < 2; ++line) store(to + (6 + line) * kLine, from.factors[line]);
      }
  });
}

}  // namespace engine::ISA
