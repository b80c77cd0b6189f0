#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace foredraft {
namespace {
constexpr Index kLanes = 8;
constexpr Index kTileRows = 6;  // 12 sums, two weights, a broadcast and a mask fill the 16 registers
using Vec = float __attribute__((vector_size(32)));
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec load_fp16(const void* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)));
}
}  // namespace
}  // namespace foredraft

#include "bytes.h"

namespace foredraft {
namespace {
template <>
inline Ints total_of<Dots::kNarrow>(Ints sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

inline Bytes look_up(Bytes table, Bytes codes) { return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes); }

inline Ints load_bytes(const void* source) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(source)); }

inline void store_bytes(std::int8_t* target, Ints lanes) {
  const __m256i fours = _mm256_shuffle_epi8((__m256i)lanes, _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(target, _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
}

inline std::int32_t largest_lane(Ints lanes) {
  __m128i most = _mm_max_epi32(_mm256_castsi256_si128((__m256i)lanes), _mm256_extracti128_si256((__m256i)lanes, 1));
  most = _mm_max_epi32(most, _mm_srli_si128(most, 8));
  return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_srli_si128(most, 4)));
}
}  // namespace
}  // namespace foredraft
