// Lets the AVX-512 kernels run on AVX2, which qemu cannot do. Each intrinsic that they use is built
// from two of half the width, or from its definition. WITH_VNNI turns VNNI on.
#include <bits/stdc++.h>
#include <immintrin.h>

namespace emulated {

template <class T>
T read(const void* from, int index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(from) + index * sizeof value, sizeof value);
  return value;
}

template <class Out, class Half>
Out joined(Half low, Half high) {
  const Half both[2] = {low, high};
  return read<Out>(both, 0);
}

#define HALF(type, value, index) emulated::read<type>(&value, index)
#define BY_HALVES(name, Wide, Half)                                         \
  __attribute__((noinline)) inline Wide name(Wide a, Wide b) {              \
    return joined<Wide>(_mm256_##name(HALF(Half, a, 0), HALF(Half, b, 0)),  \
                        _mm256_##name(HALF(Half, a, 1), HALF(Half, b, 1))); \
  }
BY_HALVES(madd_epi16, __m512i, __m256i)
BY_HALVES(maddubs_epi16, __m512i, __m256i)
BY_HALVES(shuffle_epi8, __m512i, __m256i)
BY_HALVES(max_ps, __m512, __m256)
BY_HALVES(min_ps, __m512, __m256)

__attribute__((noinline)) inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}
__attribute__((noinline)) inline __m512i dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  auto sums = __v16su(sum);
  for (int i = 0; i < 64; ++i) sums[i / 4] += read<uint8_t>(&a, i) * read<int8_t>(&b, i);
  return __m512i(sums);
}
inline __m512 cvtph_ps(__m256i x) {
  return joined<__m512>(_mm256_cvtph_ps(HALF(__m128i, x, 0)), _mm256_cvtph_ps(HALF(__m128i, x, 1)));
}
inline __m256i cvtps_ph(__m512 x, int) {
  return joined<__m256i>(_mm256_cvtps_ph(HALF(__m256, x, 0), 0),
                         _mm256_cvtps_ph(HALF(__m256, x, 1), 0));
}
inline __m512i cvtepu8_epi32(__m128i x) {
  return joined<__m512i>(_mm256_cvtepu8_epi32(x), _mm256_cvtepu8_epi32(_mm_srli_si128(x, 8)));
}
inline __m512i broadcast_i32x4(__m128i x) {
  return joined<__m512i>(joined<__m256i>(x, x), joined<__m256i>(x, x));
}
inline __m512 mask_loadu_ps(__m512 others, int mask, const float* from) {
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) others[i] = from[i];
  return others;
}
inline void mask_storeu_ps(float* to, int mask, __m512 x) {
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) to[i] = x[i];
}
inline int test_epi32_mask(__m512i a, __m512i b) {
  int mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (__v16si(a & b)[i] != 0) << i;
  return mask;
}

}  // namespace emulated

#undef _mm512_cvtps_ph
#define _mm512_broadcast_i32x4 emulated::broadcast_i32x4
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph emulated::cvtps_ph
#define _mm512_dpbusd_epi32 emulated::dpbusd_epi32
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_madd_epi16 emulated::madd_epi16
#define _mm512_maddubs_epi16 emulated::maddubs_epi16
#define _mm512_mask_loadu_ps emulated::mask_loadu_ps
#define _mm512_mask_storeu_ps emulated::mask_storeu_ps
#define _mm512_max_ps emulated::max_ps
#define _mm512_min_ps emulated::min_ps
#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_test_epi32_mask emulated::test_epi32_mask

#define __AVX512F__ 1
#ifdef WITH_VNNI
#define __AVX512VNNI__ 1
#endif

// The kernels' empty asm statements only steer the compiler, and name registers that AVX2 lacks.
#undef __x86_64__
#define asm(...)
#define volatile(...) ("")
