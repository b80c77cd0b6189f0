// The dot products of VNNI on 256 bits, for processors that have them without AVX-512.
#include "avx2.h"

namespace foredraft {
namespace {
constexpr Dots kDots = Dots::kUnsigned;

template <>
inline Ints dot<Dots::kUnsigned>(Ints sums, Bytes weights, Bytes inputs) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
}
}  // namespace
}  // namespace foredraft

#include "integer_product.h"
#include "short_product.h"

namespace foredraft {
namespace {
inline Bits dot_shorts(Bits sums, Bits left, Bits right) {
  return (Bits)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)left, (__m256i)right);
}
}  // namespace
}  // namespace foredraft

const foredraft::Multiply foredraft::kAvxVnni = kIntegerProduct;
const foredraft::Multiply foredraft::kAvxVnniShorts = linear<ShortProduct>;
const foredraft::RoundedProduct foredraft::kAvxVnniRounded = rounded_product;
