// The vector types, and the few operations that need an instruction set's own intrinsics.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "../layout.h"

#if defined(__AVX2__)
#pragma GCC diagnostic push  // GCC 12 warns about its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace engine::ISA {

// Lanes in a vector, and the shape of the largest tile whose sums fit in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileVectors = 2, kFloatRows = 8, kIntRows = 6;
#define X86(name) _mm512_##name
using Native = __m512i;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2, kFloatRows = 5, kIntRows = 4;
#define X86(name) _mm256_##name
using Native = __m256i;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4, kFloatRows = 5, kIntRows = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2, kFloatRows = 4, kIntRows = 4;
#endif
constexpr int kVectors = kPanel / kLanes;

template <class T, int N = kLanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;
using F = Vector<float>;
using I = Vector<int32_t>;
using U = Vector<uint32_t>;
using Shorts = Vector<int16_t, 2 * kLanes>;
using Octets = Vector<uint8_t, 4 * kLanes>;

template <class V = F>
INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// The first `count` floats, which may be more than a vector holds, and `fill` behind them.
INLINE F load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(fill - F{}, (1 << count) - 1, from);
#else
  F value = fill - F{};
  for (int lane = 0; lane < count % kLanes; ++lane) value[lane] = from[lane];
  return value;
#endif
}
INLINE void store_some(float* to, F value, int count) {
  if (count >= kLanes) [[likely]]
    return store(to, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1 << count) - 1, value);
#else
  for (int lane = 0; lane < count % kLanes; ++lane) to[lane] = value[lane];
#endif
}

template <class To, class From>
INLINE To convert(From value) {
  return __builtin_convertvector(value, To);
}
INLINE F splat(float value) { return value - F{}; }
INLINE I splat(int32_t value) { return value - I{}; }

INLINE I lane_numbers() {
  I lanes{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// With a NaN on either side, these give b.
template <class V>
INLINE V max(V a, V b) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<V, F>) return X86(max_ps)(a, b);
#endif
  return a > b ? a : b;
}
template <class V>
INLINE V min(V a, V b) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<V, F>) return X86(min_ps)(a, b);
#endif
  return a < b ? a : b;
}

// Each lane changes places with the one `Step` away.
template <int Step, class V>
INLINE V swapped(V v) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(v, v, (Lane ^ Step)...);
  }(std::make_integer_sequence<int, kLanes>());
}

// Combines the lanes pairwise, always in the same order. Every lane gets the result.
template <int Step = kLanes / 2, class V, class Op>
INLINE V fold(V v, Op op) {
  if constexpr (Step == 1)
    return op(v, swapped<Step>(v));
  else
    return fold<Step / 2>(op(v, swapped<Step>(v)), op);
}
template <class V>
INLINE auto sum_of(V v) {
  return fold(v, [](V a, V b) { return a + b; })[0];
}
template <class V>
INLINE auto max_of(V v) {
  return fold(v, [](V a, V b) { return max(a, b); })[0];
}

INLINE bool any(I mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(Native(mask), Native(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(F(mask));
#else
  return fold(mask, [](I a, I b) { return a | b; })[0];
#endif
}

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;  // Then `fma` rounds twice.
#endif

INLINE F fma(F a, F b, F c) {
#if defined(__AVX2__)
  return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// To the nearest whole number, for magnitudes below 2^22.
constexpr float kRounder = 0x1.8p23f;
INLINE F round(F x) { return (x + kRounder) - kRounder; }

INLINE U load_bytes(const void* from) {
#if defined(__AVX512F__)
  return U(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return U(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  return convert<U>(load<Vector<uint8_t>>(from));
#endif
}

INLINE F load_float16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const U bits = convert<U>(load<Vector<uint16_t>>(from));
  const F magnitude = F((bits & 0x7fff) << 13) * 0x1p112f;
  return F(U(magnitude) | (bits & 0x8000) << 16 | (U(magnitude > 65504) & 0x7f800000));
#endif
}

// From each lane's low half.
INLINE F from_float16(U bits) {
  const auto halves = convert<Vector<uint16_t>>(bits);
  return load_float16(&halves);
}

// e4m3 values over 256, which is what their bits mean in float16's places. NaN reads as 480.
constexpr float kFp8Factor = 256;
INLINE F load_fp8(const void* from) {
#if defined(__AVX512F__)
  const auto codes = Vector<int16_t>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#elif defined(__AVX2__)
  const auto codes = Vector<int16_t>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
#else
  const auto codes = convert<Vector<int16_t>>(load<Vector<int8_t>>(from));
#endif
  const auto halves = codes << 7 & int16_t(0xbfff);
  return load_float16(&halves);
}

// Rounds to nearest even. What is too large becomes infinite.
INLINE void store_float16(void* to, F x) {
#if defined(__AVX2__)
  store(to, X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  store(to, vcvt_f16_f32(x));
#else
  const U bits = U(x) & 0x7fffffff;
  const F size = F(bits);
  const U normal = ((bits + 0xfff + (bits >> 13 & 1)) >> 13) - ((127 - 15) << 10);
  const U subnormal = U(size * 0x1p24f + kRounder) - U(splat(kRounder));
  const U code = x != x ? U{} + 0x7e00 : size < 0x1p-14f ? subnormal : min(normal, U{} + 0x7c00);
  store(to, convert<Vector<uint16_t>>(code | (U(x) >> 16 & 0x8000)));
#endif
}

// Rounds to nearest even. The result is in each lane's low half.
INLINE U to_bfloat16(F x) {
  const U bits = U(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : U{} + 0x7fc0;
}
INLINE void store_bfloat16(void* to, F x) {
#if defined(__AVX512BF16__)
  store(to, _mm512_cvtneps_pbh(x));
#else
  store(to, convert<Vector<uint16_t>>(to_bfloat16(x)));
#endif
}

#if defined(__AVX512BF16__)
constexpr bool kHasBfloat16 = true;
INLINE F dot_pairs(F sum, I a, I b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
#else
constexpr bool kHasBfloat16 = false;
F dot_pairs(F sum, I a, I b);
#endif

// dot_bytes adds, in each lane, four products of a weight and an activation. Weights are stored
// plus kWeightBias. Under kPairsSaturate, neighbouring products are first added in 16 bits, so the
// sum of their two activations must be within 128 of zero. There, small weights have a quicker way:
// dot_narrow keeps two 16-bit sums in each lane, which `widened` multiplies and adds.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr int kWeightBias = 128;
constexpr bool kPairsSaturate = false;
INLINE I dot_bytes(I sum, I w, I a) {
#if defined(__AVX512VNNI__)
  return I(_mm512_dpbusd_epi32(Native(sum), Native(w), Native(a)));
#else
  return I(_mm256_dpbusd_avx_epi32(Native(sum), Native(w), Native(a)));
#endif
}
#elif defined(__AVX2__)
constexpr int kWeightBias = 128;
constexpr bool kPairsSaturate = true;
// Else GCC regroups a chain of additions into a tree, whose terms do not fit in the registers.
INLINE I in_order(I sum) {
  asm("" : "+v"(sum));
  return sum;
}
INLINE I widened(I sums, Shorts gain) { return I(X86(madd_epi16)(Native(sums), Native(gain))); }
INLINE I dot_narrow(I sums, I w, I a) {
  return in_order(I(Shorts(sums) + Shorts(X86(maddubs_epi16)(Native(w), Native(a)))));
}
INLINE I dot_bytes(I sum, I w, I a) {
  return in_order(sum + widened(I(X86(maddubs_epi16)(Native(w), Native(a))), Shorts{} + 1));
}
#else
constexpr int kWeightBias = 0;
constexpr bool kPairsSaturate = false;
INLINE I dot_bytes(I sum, I w, I a) {
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, int8x16_t(w), int8x16_t(a));
#else
  const Shorts x = Shorts(w), y = Shorts(a);
  const I pairs = I((x << 8 >> 8) * (y << 8 >> 8) + (x >> 8) * (y >> 8));
  return sum + (pairs << 16 >> 16) + (pairs >> 16);
#endif
}
#endif
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasDotProducts = true;
#else
constexpr bool kHasDotProducts = false;
#endif
I widened(I sums, Shorts gain);
I dot_narrow(I sums, I w, I a);

// Each byte, which is below 16, picks one of the table's.
using Table = Vector<uint8_t, 16>;
#if defined(__AVX512F__)
INLINE U look_up(Table table, U indices) {
  return U(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), Native(indices)));
}
#elif defined(__AVX2__)
INLINE U look_up(Table table, U indices) {
  return U(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), Native(indices)));
}
#elif defined(__aarch64__)
INLINE U look_up(Table table, U indices) { return U(vqtbl1q_u8(table, uint8x16_t(indices))); }
#else
__attribute__((noinline, const)) inline U look_up(Table table, U indices) {
  Octets bytes = Octets(indices);
  for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return U(bytes);
}
#endif

// Keeps the compiler from using the address until it has computed the value. It costs nothing.
INLINE void not_before(const char*& address, F value) {
#if defined(__x86_64__)
  asm volatile("" : "+r"(address) : "v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+r"(address) : "w"(value));
#endif
}

// By single loads, which beat the gather instruction on most CPUs that have one.
INLINE U gather_words(const uint32_t* table, U indices) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return U{table[indices[Lane]]...};
  }(std::make_integer_sequence<int, kLanes>());
}

}  // namespace engine::ISA
