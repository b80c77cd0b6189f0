#include <immintrin.h>

#include "kernels.h"

namespace foredraft {
namespace {
constexpr Index kLanes = 8;
constexpr Index kTileRows = 6;  // 12 sums, two weights, a broadcast and a mask fill the 16 registers
using Vec = float __attribute__((vector_size(32)));
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
}  // namespace
}  // namespace foredraft

#include "table.h"

const foredraft::KernelTable foredraft::kAvx2 = kTable;
