#include "avx2.h"

namespace foredraft {
namespace {
constexpr Dots kDots = Dots::kNarrow;

// Left to itself, the compiler regroups a chain of integer additions, and the waiting terms overflow the registers.
inline __attribute__((always_inline)) Ints settled(Ints sums) {
  asm("" : "+x"(sums));
  return sums;
}

// The weights' signs move to the inputs. Two products of at most 128 * 127 then fit in 16 bits.
template <>
inline Ints dot<Dots::kSigned>(Ints sums, Bytes weights, Bytes inputs) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), _mm256_sign_epi8((__m256i)inputs, (__m256i)weights));
  return settled(sums + total_of<Dots::kNarrow>((Ints)pairs));
}

template <>
inline Ints dot<Dots::kNarrow>(Ints sums, Bytes weights, Bytes inputs) {
  return settled((Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs)));
}
}  // namespace
}  // namespace foredraft

#include "avx2_tiles.h"
#include "short_product.h"
#include "table.h"

namespace foredraft {
namespace {
inline Bits dot_shorts(Bits sums, Bits left, Bits right) {
  return sums + (Bits)_mm256_madd_epi16((__m256i)left, (__m256i)right);
}

constexpr KernelTable with_own_products(KernelTable table) {
  table.integers = multiply_in_tiles;
  table.rounded_product = rounded_product;
  table.shorts = linear<ShortProduct>;
  return table;
}
}  // namespace
}  // namespace foredraft

const foredraft::KernelTable foredraft::kAvx2 = with_own_products(kTable);
