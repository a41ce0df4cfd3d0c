// What every integer format is read through.
//
// A format is a class on `Columns`, whose `group(index)` decodes 32 inputs of a block. Each lane is
// a column of its own, so the code reads as it would for one row of the file.
#pragma once

#include "../vec.h"

namespace engine::ISA {

// What a format's codes are like. Each run of 16 or 32 weights has its own scale.
struct Coding {
  int run;
  int largest;           // Codes are from 0 to this.
  int zero;              // A weight is scale * (code - zero). It is a power of two,
  bool minimum = false;  // unless it is 0 and a weight is scale * code - minimum.
};

struct Group {
  U codes[8];  // A byte for each input, in order.
  F scales[2], minima[2];
};

// One vector of a block's columns.
template <Format Stored>
class Columns {
 public:
  static constexpr Format kFormat = Stored;
  static constexpr BlockShape kShape = shape_of(Stored);
  static constexpr int kGroups = kShape.inputs / kPanel;
  static constexpr bool kSlow = false;  // To decode. Then special loops for it would gain nothing.

  INLINE Columns(const char* block, int vector, const uint32_t* codebook)
      : codebook(codebook), block_(block), vector_(vector) {}

  // Changes a file's words, once, where another order of their bits is quicker to decode.
  static void arrange(U*) {}

 protected:
  INLINE U word(int index) const { return load<U>(block_ + index * kLine + vector_ * sizeof(U)); }
  // Counting from the word `first`.
  INLINE U byte(int first, int index) const {
    return bits(word(first + index / 4), index % 4 * 8, 8);
  }
  // Where the tail's fields of `size` bytes are, for these columns.
  INLINE const char* tail(int size) const {
    return block_ + kShape.words * kLine + vector_ * kLanes * size;
  }

  static INLINE U bits(U word, int first, int count) {
    return first + count == 32 ? word >> first : word >> first & ((1u << count) - 1);
  }
  // From each byte, `count` bits from `first` on, moved to start at bit `to`.
  static INLINE U fields(U word, int first, int count, int to = 0) {
    return (first >= to ? word >> (first - to) : word << (to - first)) &
           (((1u << count) - 1) << to) * 0x01010101;
  }
  static INLINE F number(U whole) { return convert<F>(I(whole)); }

  // Four words from `first` on: their low nibbles are 16 inputs, and their high ones the next 16.
  INLINE void nibbles(int first, Group& out) const {
    UNROLL for (int step = 0; step < 8; ++step) out.codes[step] =
        fields(word(first + step % 4), step / 4 * 4, 4);
  }
  static INLINE void translate(Table table, Group& out) {
    UNROLL for (int i = 0; i < 8; ++i) out.codes[i] = look_up(table, out.codes[i]);
  }

  const uint32_t* const codebook;

 private:
  const char* const block_;
  const int vector_;
};

// Four bits, one to the foot of each byte.
INLINE U spread(U four) { return four * 0x00204081 & 0x01010101; }

}  // namespace engine::ISA
