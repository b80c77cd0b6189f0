#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace foredraft {
namespace {
constexpr Index kLanes = 16;
constexpr Index kTileRows = 12;  // 24 of the 32 registers hold sums
using Vec = float __attribute__((vector_size(64)));
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
// The masked forms spare a false warning about the others' undefined operand.
inline Vec load_fp16(const void* source) {
  return _mm512_maskz_cvtph_ps(-1, _mm256_loadu_si256(static_cast<const __m256i*>(source)));
}
}  // namespace
}  // namespace foredraft

#include "bytes.h"

namespace foredraft {
namespace {
template <>
inline Ints total_of<Dots::kNarrow>(Ints sums) {
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}

inline Bytes look_up(Bytes table, Bytes codes) { return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes); }

inline Ints load_bytes(const void* source) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128(static_cast<const __m128i*>(source)));
}

inline void store_bytes(std::int8_t* target, Ints lanes) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), _mm512_maskz_cvtepi32_epi8(-1, (__m512i)lanes));
}

inline std::int32_t largest_lane(Ints lanes) {
  const auto keep_larger = [&](__m512i others) { lanes = lanes > (Ints)others ? lanes : (Ints)others; };
  keep_larger(_mm512_maskz_alignr_epi32(-1, (__m512i)lanes, (__m512i)lanes, 8));
  keep_larger(_mm512_maskz_alignr_epi32(-1, (__m512i)lanes, (__m512i)lanes, 4));
  keep_larger(_mm512_bsrli_epi128((__m512i)lanes, 8));
  keep_larger(_mm512_bsrli_epi128((__m512i)lanes, 4));
  return lanes[0];
}
}  // namespace
}  // namespace foredraft
