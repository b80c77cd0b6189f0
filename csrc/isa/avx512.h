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
}  // namespace
}  // namespace foredraft
