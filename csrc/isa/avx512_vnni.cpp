#include "avx512.h"
#include "bytes.h"

namespace foredraft {
namespace {
constexpr bool kUnsignedWeights = true;

inline Ints dot(Ints sums, Bytes weights, Bytes inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}
}  // namespace
}  // namespace foredraft

#include "integer_product.h"

const foredraft::IntegerProducts foredraft::kAvx512Vnni = kIntegerProducts;
