// Making a panel of values out of a panel of keys, for caches that hold only the keys.
#pragma once

#include "vec.h"

namespace engine::ISA {

// Lane i of the result is lane `Pick(i)` of a and b joined.
template <auto Pick>
INLINE U shuffle(U a, U b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, Pick(Lane)...);
  }(std::make_integer_sequence<int, kLanes>());
}
template <int Half>
constexpr int zipped(int lane) {
  return Half * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
}
template <int Odd>
constexpr int alternate(int lane) {
  return 2 * lane + Odd;
}

INLINE void transpose(U (&square)[kLanes]) {
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    U next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = shuffle<zipped<0>>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = shuffle<zipped<1>>(square[i], square[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// The first `groups` groups of each token's key become its value.
template <Format Kv>
void values_from_keys(const char* keys, int groups, char* values) {
  constexpr int lines = group_bytes(Kv) / kLine;
  for (; groups--; keys += group_bytes(Kv), values += group_bytes(Kv))
    for (int element = 0; element < kPanel; element += kLanes)
      for (int line = 0; line < lines; line += kLanes) {
        U square[kLanes];
        if constexpr (Kv == Format::float32) {
          UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
              load<U>(keys + (element + i) * kLine + 4 * line);
        } else {
          // A word holds two elements of a token, and must come to hold two tokens of an element.
          UNROLL for (int i = 0; i < kLanes; i += 2) {
            const char* from = keys + (element + i) / 2 * kLine + 8 * line;
            const U a = load<U>(from), b = load<U>(from + sizeof(U));
            const U even = shuffle<alternate<0>>(a, b), odd = shuffle<alternate<1>>(a, b);
            square[i] = (even & 0xffff) | odd << 16;
            square[i + 1] = even >> 16 | (odd & 0xffff0000);
          }
        }
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i)
            store(values + (line + i) * kLine + 4 * element, square[i]);
      }
}

// In float16, half a line holds one element of each token, and must come to hold one token.
template <>
inline void values_from_keys<Format::float16>(const char* keys, int groups, char* values) {
  constexpr int bytes = group_bytes(Format::float16), half_line = kLine / 2;
  for (; groups--; keys += bytes, values += bytes)
    for (int pair = 0; pair < kPanel / 2; pair += kLanes)
      for (int token = 0; token < kPanel; token += kLanes) {
        const auto element = [&](int index) {
          return convert<U>(load<Vector<uint16_t>>(keys + index * half_line + 2 * token));
        };
        U square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
            element(2 * (pair + i)) | element(2 * (pair + i) + 1) << 16;
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i)
            store(values + (token + i) * half_line + 4 * pair, square[i]);
      }
}

}  // namespace engine::ISA
