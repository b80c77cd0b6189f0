#pragma once

#include "avx512.h"

namespace foredraft {
namespace {
constexpr Dots kDots = Dots::kUnsigned;

template <>
inline Ints dot<Dots::kUnsigned>(Ints sums, Bytes weights, Bytes inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}
}  // namespace
}  // namespace foredraft
