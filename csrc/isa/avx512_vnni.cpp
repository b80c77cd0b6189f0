#include "avx512_vnni.h"
#include "integer_product.h"
#include "short_product.h"

namespace foredraft {
namespace {
inline Bits dot_shorts(Bits sums, Bits left, Bits right) {
  return (Bits)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)left, (__m512i)right);
}
}  // namespace
}  // namespace foredraft

const foredraft::Multiply foredraft::kAvx512Vnni = kIntegerProduct;
const foredraft::Multiply foredraft::kAvx512VnniShorts = linear<ShortProduct>;
const foredraft::RoundedProduct foredraft::kAvx512VnniRounded = rounded_product;
