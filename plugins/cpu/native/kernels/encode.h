// Writing activations in the encoding that their reader wants.
#pragma once

#include "vec.h"

namespace engine::ISA {

constexpr Encoding operand_for(Format format) {
  if (is_integer(format)) return Encoding::quantized;
  return format == Format::bfloat16 && kHasBfloat16 ? Encoding::bfloat16 : Encoding::padded;
}

INLINE void quantize(const F (&x)[kVectors], QuantizedGroup& group) {
  I bits{};  // Compared as integers, a NaN is the largest, and so reaches the scale.
  UNROLL for (F part : x) {
    bits = max(bits, I(part) & 0x7fffffff);
    if (kPairsSaturate) bits = max(bits, I(part + swapped<1>(part)) & 0x7fffffff);
  }
  const float largest = __builtin_bit_cast(float, max_of(bits));
  const F inverse = splat(127 / max(1e-30f, largest));
  I totals{};  // That of the second 16 is in the high half.
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const I q = I(fma(x[v], inverse, splat(kRounder))) - I(splat(kRounder));
    store(group.q + v * kLanes, convert<Vector<int8_t>>(q));
    totals += v < kVectors / 2 ? q : q << 16;
  }
  const int32_t both = sum_of(totals), low = int16_t(both), high = (both - low) >> 16;
  const int32_t sum = low + high;
  // Two bits shorter than a float, so that the offset is exact.
  group.scale = __builtin_bit_cast(float, __builtin_bit_cast(int32_t, largest * (1.f / 127)) & ~3);
  group.offset = -kRounder * group.scale;
  group.sum = -128 * sum * group.scale;
  group.half_sums[0] = -128 * low * group.scale;
  group.half_sums[1] = -128 * high * group.scale;
  group.start = int32_t(__builtin_bit_cast(uint32_t, kRounder) - uint32_t(sum) * kWeightBias);
}

// Writes one whole group.
INLINE void encode(Encoding encoding, const F (&x)[kVectors], char* to) {
  if (encoding == Encoding::quantized) return quantize(x, *reinterpret_cast<QuantizedGroup*>(to));
  UNROLL for (int v = 0; v < kVectors; ++v) {
    if (encoding == Encoding::bfloat16)
      store_bfloat16(to + 2 * v * kLanes, x[v]);
    else
      store(to + 4 * v * kLanes, x[v]);
  }
}

// Writes `count` values from `column` on; `value(i)` gives the vector that starts at the i-th.
// In an operand, `column` starts a group and only the row's last group may be partial.
template <class Value>
INLINE void put(const Rows& out, int row, int part, int column, int count, Value value) {
  if (out.encoding == Encoding::float32) {
    float* to = out.row(row, part) + column;
    for (int i = 0; i < count; i += kLanes) store_some(to + i, value(i), count - i);
    return;
  }
  const int bytes = group_bytes(out.encoding);
  char* to = out.row<char>(row, part) + column / kPanel * bytes;
  for (int i = 0; i < count; i += kPanel, to += bytes) {
    F x[kVectors];
    if (count - i >= kPanel) {
      UNROLL for (int v = 0; v < kVectors; ++v) x[v] = value(i + v * kLanes);
    } else {
      for (int v = 0, at = i; v < kVectors; ++v, at += kLanes)
        x[v] = at >= count ? F{} : lane_numbers() < count - at ? value(at) : F{};
    }
    encode(out.encoding, x, to);
  }
}

INLINE void put_floats(const Rows& out, int row, int part, const float* from) {
  const int width = out.width;
  put(out, row, part, 0, width, [&](int i) { return load_some(from + i, width - i); });
}

}  // namespace engine::ISA
