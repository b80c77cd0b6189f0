// Keys and values in bf16, or in 8 bits, which bf16 holds exactly, times queries and weights that are rounded to bf16.
#include "avx512.h"
#include "attention.h"

namespace foredraft {
namespace {

// A number of a cache, whose steps take two of its rows.
//
// The instruction is defined as two fused multiply-adds, of the high halves and then of the low ones. So the earlier
// row goes high, and a sum runs in order however its terms fall into pairs.
template <class T>
struct InRows {
  T number;
};

template <class T>
constexpr Index kStepBytes<InRows<T>> = 2 * kPanel * sizeof(T);

constexpr Bits kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

template <>
inline Pair load_step(const InRows<Bf16>* source, Index stride) {
  const __m512i early = _mm512_loadu_si512(source), late = _mm512_loadu_si512(source + (stride >> 1));
  const Bits sources = kLaneNumbers * 0x10001 + kPanel;
  return {(Vec)_mm512_permutex2var_epi16(early, (__m512i)sources, late),
          (Vec)_mm512_permutex2var_epi16(early, (__m512i)(sources + kLanes * 0x10001), late)};
}

template <>
inline Pair load_step(const InRows<Int8>* source, Index stride) {
  const Pair early = load_pair(&source->number), late = load_pair(&source[stride >> 1].number);
  const __m512i high_halves = (__m512i)(kLaneNumbers * 0x20002 + 0x10001 + kPanel);
  return {(Vec)_mm512_permutex2var_epi16((__m512i)early.first, high_halves, (__m512i)late.first),
          (Vec)_mm512_permutex2var_epi16((__m512i)early.second, high_halves, (__m512i)late.second)};
}

template <>
inline Vec add_products<InRows<Bf16>>(Vec inputs, Vec weights, Vec sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)inputs, (__m512bh)weights);
}

template <>
inline Vec add_products<InRows<Int8>>(Vec inputs, Vec weights, Vec sums) {
  return add_products<InRows<Bf16>>(inputs, weights, sums);
}

template <class T>
struct Paired {
  using Number = InRows<T>;
  static constexpr Index kPerStep = 2;

  // Within 1e-4, which is far less than the rounding that follows.
  static Vec weight_of(Vec exponent) {
    const Vec rest = exponent - _mm512_maskz_roundscale_ps(-1, exponent, _MM_FROUND_FLOOR);
    Vec series = splat(7.7067042e-2f);
    constexpr float fitted[] = {2.2764499e-1f, 6.9511679e-1f, 1.0f};
    for (float coefficient : fitted) series = multiply_add(series, rest, splat(coefficient));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(exponent, splat(kLeastExponent), _CMP_NLT_UQ), series, exponent);
  }

  static Vec in_pairs(Vec early, Vec late) {
    const Bits pairs = (Bits)_mm512_cvtne2ps_pbh(late, early);
    return (Vec)(pairs << 16 | pairs >> 16);
  }

  static void make_input(float* numbers, Index count) {
    for (Index i = 0; i < count; i += kPanel)
      store(numbers + i / 2, in_pairs(load(numbers + i), load(numbers + i + kLanes)));
  }

  static Pair add_entry(float weight, const Number* value, Pair sums) {
    const Vec weights = (Vec)((Bits)in_pairs(splat(weight), splat(weight)) << 16);
    const Pair values = load_step(value, 0);
    return {add_products<Number>(weights, values.first, sums.first),
            add_products<Number>(weights, values.second, sums.second)};
  }
};

void attend_in_pairs(const AttentionArgs& args, int threads) {
  (args.cache.format == Format::kInt8 ? attend_with<Paired<Int8>> : attend_with<Paired<Bf16>>)(args, threads);
}

}  // namespace
}  // namespace foredraft

const foredraft::Attend foredraft::kAvx512Bf16Attend = attend_in_pairs;
