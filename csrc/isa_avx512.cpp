#include <immintrin.h>

#include "kernels.h"

namespace foredraft {
namespace {
constexpr Index kLanes = 16;
constexpr Index kTileRows = 12;  // 24 of the 32 registers hold sums
using Vec = float __attribute__((vector_size(64)));
inline Vec multiply_add(Vec a, Vec b, Vec c) {
#ifdef FOREDRAFT_EMULATE_AVX512
  for (Index lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return _mm512_fmadd_ps(a, b, c);
#endif
}
}  // namespace
}  // namespace foredraft

#include "table.h"

const foredraft::KernelTable foredraft::kAvx512 = kTable;
