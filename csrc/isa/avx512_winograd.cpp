// Q4_K by Winograd's inner product, which trades multiplications for additions. AMD's cores multiply in only two of
// their four vector pipes. With weights v and w, and their inputs x and y:
//   (v + y)(w + x) = vx + wy + vw + xy
// The last two terms belong to a column alone and to a row alone. All of it is exact, so no bit of a result changes.
#include "avx512_vnni.h"
#include "integer_product.h"

namespace foredraft {
namespace {

constexpr Format kFormat = Format::kQ4_K;
constexpr Index kCrossedSteps = 6;  // in pairs. The other two are multiplied as usual, which evens out the pipes.

// With these added to the codes, v + y fits an unsigned byte and w + x a signed one.
constexpr std::int8_t kEarlyOffset = 120, kLateOffset = -8;
static_assert(largest_input(kFormat) <= kEarlyOffset);

// A sum that starts from these bits of 1.5 * 2^23 stays a float, and holds its whole number in the low bits.
constexpr std::int32_t kRounderBits = 0x4b400000;

inline Bytes plus(Bytes left, Bytes right) { return (Bytes)_mm512_add_epi8((__m512i)left, (__m512i)right); }

// One group in half of a panel.
struct CrossedGroup {
  Bytes weights[kGroupSteps];
  Vec surplus;  // the rounder, and the column's term
  Scales scales;

  CrossedGroup(const GroupWeights& codes, const Scales& scales, int half) : scales(scales) {
    Ints sums = Ints{} + kRounderBits;
#pragma GCC unroll 8
    for (Index step = 0; step < kGroupSteps; ++step) {
      weights[step] = codes[step][half];
      if (step >= kCrossedSteps) continue;
      weights[step] = plus(weights[step], step % 2 ? Bytes{} + kLateOffset : Bytes{} + kEarlyOffset);
      if (step % 2) sums = dot<kDots>(sums, weights[step - 1], weights[step]);
    }
    surplus = (Vec)sums;
  }

  Vec added(const InputGroup& input, Vec sum) const {
    Ints dots = (Ints)(input.negated_sums[0] + Bits{});
#pragma GCC unroll 2
    for (Index step = kCrossedSteps; step < kGroupSteps; ++step)
      dots = dot<kDots>(dots, weights[step], step_of(input, step));
#pragma GCC unroll 4
    for (Index step = 0; step < kCrossedSteps; step += 2) {
      const Bytes early = plus(weights[step], step_of(input, step + 1));
      dots = dot<kDots>(dots, early, plus(weights[step + 1], step_of(input, step)));
    }
    return add_group<kFormat>((Vec)dots - surplus, scales, input, sum);
  }
};

[[gnu::flatten]] void add_crossed_rows(const GroupRun& run) {
  const Index rows = run.rows;
  Pair* const sums = run.sums;
  for_each_group<kFormat>(run, [&](const Group<kFormat>& group, const InputGroup* inputs) {
    GroupWeights codes;
    unpack_codes<kFormat, 0>(group.codes(), codes);
    const CrossedGroup halves[] = {{codes, group.scales(0), 0}, {codes, group.scales(1), 1}};
    group.prefetch_ahead();
    for (Index row = 0; row < rows; ++row)
      sums[row] = {halves[0].added(inputs[row], sums[row].first), halves[1].added(inputs[row], sums[row].second)};
  });
}

// Q4_K's codes need no raise, so the place of the negated sum is free for the rounder less the row's term.
inline void note_start(InputGroup& input) {
  constexpr __mmask32 crossed = (1u << 4 * kCrossedSteps) - 1;
  const __m512i values = _mm512_maskz_loadu_epi8(crossed, input.values);  // a pair of steps in each 64 bits
  const Bytes early = plus((Bytes)_mm512_maskz_srli_epi64(-1, values, 32), Bytes{} + kEarlyOffset);
  const Bytes late = plus((Bytes)values, Bytes{} + kLateOffset);
  const Ints terms = dot<kDots>(Ints{}, early, late) - 4 * kEarlyOffset * kLateOffset;
  input.negated_sums[0] = kRounderBits - (terms[0] + terms[2] + terms[4]);
}

struct CrossedProduct : IntegerProduct {
  static void convert(const LinearArgs& args, Index row, Index matrix, const float* source) {
    IntegerProduct::convert(args, row, matrix, source);
    InputGroup* const first = first_group(args, row);
    const Index stride = tile_rows(args, row);
    for (Index group = 0; group < groups(args); ++group) note_start(first[group * stride]);
  }

  static void multiply(const LinearArgs& args, const void*, const char* weights, Index first_row, Index rows,
                       Index panel) {
    multiply_with(add_crossed_rows, args, weights, first_row, rows, panel);
  }
};

// Few rows do not repay the column's term, and experts mostly have few.
void multiply_integers(const LinearArgs& args, const RowGroups* groups, int threads) {
  const bool crosses = args.format == kFormat && args.rows > kRowsBoundByMemory && !groups;
  (crosses ? linear<CrossedProduct> : kAvx512Vnni)(args, groups, threads);
}

}  // namespace
}  // namespace foredraft

const foredraft::Multiply foredraft::kAvx512Winograd = multiply_integers;
