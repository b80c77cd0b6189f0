#include "neon.h"

namespace foredraft {
namespace {
// One instruction takes eight values of two rows against eight of two columns, so two steps' lanes are zipped.
template <>
inline __attribute__((always_inline)) void add_dots<Dots::kSigned, 2>(const GroupWeights& weights,
                                                                      const InputGroup* inputs, Index first,
                                                                      Index steps, Ints (&sums)[2][2]) {
  int32x4_t squares[2][2] = {};  // by half of the panel and pair of columns, each [row, column]
#pragma GCC unroll 4
  for (Index step = first; step < first + steps; step += 2) {
    const int8x16_t rows = vcombine_s8(vld1_s8(inputs[0].values + 4 * step), vld1_s8(inputs[1].values + 4 * step));
    for (int half = 0; half < 2; ++half) {
      const int32x4_t early = (int32x4_t)weights[step][half], late = (int32x4_t)weights[step + 1][half];
      squares[half][0] = vmmlaq_s32(squares[half][0], rows, (int8x16_t)vzip1q_s32(early, late));
      squares[half][1] = vmmlaq_s32(squares[half][1], rows, (int8x16_t)vzip2q_s32(early, late));
    }
  }
  for (int half = 0; half < 2; ++half) {
    sums[0][half] += (Ints)vzip1q_s64((int64x2_t)squares[half][0], (int64x2_t)squares[half][1]);
    sums[1][half] += (Ints)vzip2q_s64((int64x2_t)squares[half][0], (int64x2_t)squares[half][1]);
  }
}
}  // namespace
}  // namespace foredraft

#include "integer_product.h"

const foredraft::Multiply foredraft::kNeonI8mm = kIntegerProduct;
