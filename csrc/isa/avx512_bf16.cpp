// bf16 weights, keys and values times numbers that are rounded to bf16: two products to a lane, and so twice the rows
// in the same time.
#include "avx512.h"
#include "attention.h"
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

// A number of a cache, whose steps take two of its rows.
//
// The instruction is defined as two fused multiply-adds, of the high halves and then of the low ones. So the earlier
// row goes high, and a sum runs in order however its terms fall into pairs.
struct Bf16InRows {
  Bf16 number;
};

template <>
constexpr Index kStepBytes<Bf16InRows> = 2 * kPanel * sizeof(Bf16);

template <>
inline Pair load_step(const Bf16InRows* source, Index stride) {
  const __m512i early = _mm512_loadu_si512(source), late = _mm512_loadu_si512(source + (stride >> 1));
  const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, sources = lanes * 0x10001 + kPanel;
  return {(Vec)_mm512_permutex2var_epi16(early, (__m512i)sources, late),
          (Vec)_mm512_permutex2var_epi16(early, (__m512i)(sources + kLanes * 0x10001), late)};
}

template <>
inline Vec add_products<Bf16InRows>(Vec inputs, Vec weights, Vec sums) {
  return add_products<Bf16Pair>(inputs, weights, sums);
}

struct PairedAttention {
  using Number = Bf16InRows;
  static constexpr Index kPerStep = 2;

  static Vec in_pairs(Vec early, Vec late) {
    const Bits pairs = (Bits)_mm512_cvtne2ps_pbh(late, early);
    return (Vec)(pairs << 16 | pairs >> 16);
  }

  static Strided as_input(Strided numbers, Index rows, Index count, float* room) {
    const Index stride = divide_up(count, kPanel) * kLanes;
    for (Index row = 0; row < rows; ++row) {
      const float* source = numbers.row(row);
      for (Index i = 0; i < count; i += kPanel) {
        const __mmask32 there = count - i < kPanel ? (1u << (count - i)) - 1 : ~0u;
        store(room + row * stride + i / 2, in_pairs(_mm512_maskz_loadu_ps(there, source + i),
                                                    _mm512_maskz_loadu_ps(there >> kLanes, source + i + kLanes)));
      }
    }
    return {room, stride};
  }

  static Pair add_entry(float weight, const Bf16InRows* value, Pair sums) {
    const Vec weights = (Vec)((Bits)in_pairs(splat(weight), splat(weight)) << 16);
    const Pair values = load_step(value, 0);
    return {add_products<Number>(weights, values.first, sums.first),
            add_products<Number>(weights, values.second, sums.second)};
  }
};

}  // namespace
}  // namespace foredraft

const foredraft::Attend foredraft::kAvx512Bf16Attend = attend_with<PairedAttention>;
const foredraft::Multiply foredraft::kAvx512Bf16 = linear<PairedProduct>;
