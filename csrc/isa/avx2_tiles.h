// Quantised weights against tiles of a few rows, for 16 registers and no VNNI.
//
// A group's unpacked weights alone would fill the registers. So a tile's sums stay there instead, and each step is
// unpacked as it is needed. The whole numbers are those of GroupKernel, so no bit of a result changes.
#pragma once

#include "integer_product.h"

namespace foredraft {
namespace {

constexpr int kGroupTileRows = 4;

// With more rows, it pays to unpack codes of so many bits only once, into memory. Measured on Zen 3.
constexpr Index most_tiled_rows(int bits) { return bits == 4 ? 24 : bits == 5 ? 4 : 12; }

template <Format F>
class TileKernel : GroupKernel<F> {
  using Base = GroupKernel<F>;

 public:
  static constexpr bool kSplitsInputs = Base::kFillsByte;

  template <class Input>
  [[gnu::flatten]] static void add_tiles(const RunOf<Input>& run) {
    const Index rows = run.rows;
    Pair* const sums = run.sums;
    for_each_group<F>(run, [&](const Group<F>& group, const Input* inputs) {
      const Scales scales[] = {group.scales(0), group.scales(1)};
      Index row = 0;
#pragma GCC unroll 1
      for (; row + kGroupTileRows <= rows; row += kGroupTileRows)
        add_tile<kGroupTileRows>(group, scales, inputs + row, sums + row);
      if (rows - row == 3) add_tile<3>(group, scales, inputs + row, sums + row);
      if (rows - row == 2) add_tile<2>(group, scales, inputs + row, sums + row);
      if (rows - row == 1) add_tile<1>(group, scales, inputs + row, sums + row);
    });
  }

 private:
  static inline __attribute__((always_inline)) Ints start_of(const InputGroup& input, Index piece) {
    return Base::start_of(input, piece);
  }

  static inline __attribute__((always_inline)) Ints start_of(const SplitGroup& input, Index piece) {
    return (Ints)(input.negated_sums[Base::kPieces == 1 ? 0 : 1 + piece] + Bits{});
  }

  static inline __attribute__((always_inline)) Ints add_step(Ints sums, Bytes weights, const InputGroup& input,
                                                             Index step) {
    return dot<Base::kKind>(sums, weights, step_of(input, step));
  }

  // A negative input x flips its weight's bits, to -w - 1. Its magnitude times that is xw - |x|, and the sum began
  // with that |x|. Any pipe flips bits, where moving a sign takes one that multiplies.
  static inline __attribute__((always_inline)) Ints add_step(Ints sums, Bytes weights, const SplitGroup& input,
                                                             Index step) {
    const Bytes flipped = weights ^ step_of(input.signs, step);
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)step_of(input, step), (__m256i)flipped);
    return settled(sums + total_of<Dots::kNarrow>((Ints)pairs));
  }

  template <int Rows, class Input>
  static inline __attribute__((always_inline)) void add_tile(const Group<F>& group, const Scales (&scales)[2],
                                                             const Input* inputs, Pair* __restrict sums) {
    constexpr Index step_bytes = divide_up(Base::kGroupBytes, kGroupSteps * kCacheLine) * kCacheLine;
    const char* codes = group.codes();
    const auto sum_piece = [&](Index piece, Ints(&dots)[Rows][2]) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) dots[row][0] = dots[row][1] = start_of(inputs[row], piece);
#pragma GCC unroll 8
      for (Index step = piece * Base::kPieceSteps; step < (piece + 1) * Base::kPieceSteps; ++step) {
        asm volatile("" : "+r"(codes));  // or the compiler keeps what other steps and tiles have read, on the stack
#pragma GCC unroll 2
        for (Index line = step * step_bytes; line < (step + 1) * step_bytes; line += kCacheLine)
          if (line < Base::kGroupBytes) prefetch(group.share(), kPrefetchBytes + line);
        const Bytes first = (Bytes)settled((Ints)unpack_step<F, Base::kRaise>(codes, step, 0));
        const Bytes second = (Bytes)settled((Ints)unpack_step<F, Base::kRaise>(codes, step, 1));
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          dots[row][0] = add_step(dots[row][0], first, inputs[row], step);
          dots[row][1] = add_step(dots[row][1], second, inputs[row], step);
        }
      }
    };
    Base::template add_pieces<Rows>(scales, inputs, sums, sum_piece);
  }
};

inline void split_signs(SplitGroup& group) {
  const __m256i values = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(group.values));
  const __m256i signs = _mm256_cmpgt_epi8(__m256i{}, values), magnitudes = _mm256_abs_epi8(values);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(group.values), magnitudes);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(group.signs), signs);
  const __m256i quarters = _mm256_sad_epu8(magnitudes & signs, __m256i{});
  group.negated_sums[1] = std::uint32_t(quarters[0] + quarters[1]);
  group.negated_sums[2] = std::uint32_t(quarters[2] + quarters[3]);
  group.negated_sums[0] = group.negated_sums[1] + group.negated_sums[2];
}

// The inputs are split exactly where the weights fill a byte.
template <class Input>
struct TiledProduct : GroupedInputs<Input> {
  using Base = GroupedInputs<Input>;
  using Add = void (*)(const RunOf<Input>&);
  static constexpr bool kHasLoneRow = false;
  static constexpr bool kSplits = sizeof(Input) == sizeof(SplitGroup);

  static void convert(const LinearArgs& args, Index row, Index matrix, const float* source) {
    Base::convert(args, row, matrix, source);
    if constexpr (kSplits) {
      SplitGroup* const first = Base::first_group(args, row);
      const Index stride = Base::tile_rows(args, row);
      for (Index group = 0; group < Base::groups(args); ++group) split_signs(first[group * stride]);
    }
  }

  static void multiply(const LinearArgs& args, const void*, const char* weights, Index first_row, Index rows,
                       Index panel) {
    const Add add = with_kernel<TileKernel>(args.format, [](auto kernel) -> Add {
      using Kernel = decltype(kernel);
      if constexpr (Kernel::kSplitsInputs == kSplits) return Kernel::template add_tiles<Input>;
      return nullptr;
    });
    Base::multiply_with(add, args, weights, first_row, rows, panel);
  }
};

// A lone row is read in streams, and experts mostly have lone rows.
void multiply_in_tiles(const LinearArgs& args, const RowGroups* groups, int threads) {
  if (groups || args.rows == 1) return kIntegerProduct(args, groups, threads);
  const Layout layout = layout_of(args.format);
  if (layout.fills_byte()) return linear<TiledProduct<SplitGroup>>(args, groups, threads);
  (args.rows <= most_tiled_rows(layout.bits) ? linear<TiledProduct<InputGroup>> : kIntegerProduct)(args, groups, threads);
}

}  // namespace
}  // namespace foredraft
