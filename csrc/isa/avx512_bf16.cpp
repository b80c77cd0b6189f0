// bf16 weights times numbers that are rounded to bf16: two products to a lane, and so twice the rows in the same time.
#include "avx512.h"
#include "float_product.h"

namespace foredraft {
namespace {

// Two neighbouring weights of a column. To the tile they are one float, and so are two neighbouring inputs.
struct Bf16Pair {
  Bf16 weights[2];
};

inline Pair load_pair(const Bf16Pair* source) { return load_pair(reinterpret_cast<const float*>(source)); }

template <>
inline Vec add_products<Bf16Pair>(Vec inputs, Vec weights, Vec sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)inputs, (__m512bh)weights);
}

struct PairedProduct {
  static constexpr bool kConverts = true;
  static constexpr bool kHasLoneRow = false;
  static constexpr Index kRows = kTileRows;

  static Index row_bytes(Index depth) { return divide_up(depth, 2) * Index(sizeof(Bf16Pair)); }

  static void convert(const LinearArgs& args, Index row, Index, const float* source) {
    const Index pairs = divide_up(args.depth, 2);
    float* target = static_cast<float*>(args.converted) + row * pairs;
    for (Index pair = 0; pair < pairs; pair += kLanes) {
      const Index left = args.depth - 2 * pair;
      const Vec low = load(source + 2 * pair, left), high = left > kLanes ? load(source + 2 * pair + kLanes, left - kLanes) : Vec{};
      store(target + pair, (Vec)_mm512_cvtne2ps_pbh(high, low), pairs - pair);
    }
  }

  static void multiply(const LinearArgs& args, const void* input, const char* weights, Index first_row, Index rows,
                       Index panel) {
    const Index pairs = divide_up(args.depth, 2);
    multiply_floats<Bf16Pair>(args, static_cast<const float*>(input), weights, pairs, first_row, rows, panel);
  }
};

}  // namespace
}  // namespace foredraft

const foredraft::Multiply foredraft::kAvx512Bf16 = linear<PairedProduct>;
