#include "avx512.h"

namespace foredraft {
namespace {
constexpr Dots kDots = Dots::kNarrow;

// The weights' signs move to the inputs. Two products of at most 128 * 127 then fit in 16 bits.
template <>
inline Ints dot<Dots::kSigned>(Ints sums, Bytes weights, Bytes inputs) {
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)weights), (__m512i)(weights < 0 ? -inputs : inputs));
  return sums + total_of<Dots::kNarrow>((Ints)pairs);
}

template <>
inline Ints dot<Dots::kNarrow>(Ints sums, Bytes weights, Bytes inputs) {
  return (Ints)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs));
}
}  // namespace
}  // namespace foredraft

#include "table.h"

const foredraft::KernelTable foredraft::kAvx512 = kTable;
