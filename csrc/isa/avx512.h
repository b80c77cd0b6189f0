#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace foredraft {
namespace {
constexpr Index kLanes = 16;
constexpr Index kTileRows = 12;  // 24 of the 32 registers hold sums
using Vec = float __attribute__((vector_size(64)));
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
}  // namespace
}  // namespace foredraft
