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

#include "integer_product.h"
#include "rounded_product.h"

namespace foredraft {
namespace {
inline Bits dot_shorts(Bits sums, Bits left, Bits right) {
  return (Bits)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)left, (__m512i)right);
}
}  // namespace
}  // namespace foredraft

const foredraft::Multiply foredraft::kAvx512Vnni = kIntegerProduct;
const foredraft::RoundedProduct foredraft::kAvx512VnniRounded = rounded_product;
