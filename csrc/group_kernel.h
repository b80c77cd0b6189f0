// The inner loops of the products with quantised weights.
//
// A group of 32 inputs meets a group of 32 weights in whole numbers, which is exact. The groups are then scaled and
// summed in order, so a result depends on no other row or column. The including file defines what bytes.h declares.
#pragma once

#include "linear.h"
#include "unpack.h"

namespace foredraft {
namespace {

constexpr int kRowsAtOnce = 2;  // enough independent sums to hide the dot product's latency

// Some rows' inputs, against some groups of one panel that begin with a block.
template <class Input>
struct RunOf {
  const char* blocks;
  const Input* inputs;  // [groups, input_stride], each beginning with these rows
  Pair* sums;           // [rows]
  Index rows, groups, input_stride, groups_per_block;
};
using GroupRun = RunOf<InputGroup>;

// One group of a panel.
template <Format F>
struct Group {
  static constexpr Layout kLayout = layout_of(F);
  static constexpr Index kBytes = kLayout.block_bytes() * kPanel / kLayout.groups;  // with its share of the header

  const char* header;
  Index number;                        // in the block
  const SixBitSteps* steps = nullptr;  // the block's, if they are unpacked already

  const char* codes() const { return header + (kLayout.header_bytes() + number * kLayout.code_bytes()) * kPanel; }
  const char* share() const { return header + number * kBytes; }
  Scales scales(int half) const { return steps ? steps->of(number, half) : unpack_scales<F>(header, number, half); }

  inline __attribute__((always_inline)) void prefetch_ahead() const {
#pragma GCC unroll 32
    for (Index line = 0; line < kBytes; line += kCacheLine) prefetch(share(), kPrefetchBytes + line);
  }
};

// Six-bit steps cost less when a whole block's are unpacked at once.
template <Format F, bool ByBlock = layout_of(F).header == Header::kSixBitSteps, class Input, class Body>
inline __attribute__((always_inline)) void for_each_group(const RunOf<Input>& run, const Body& body) {
  constexpr Layout layout = layout_of(F);
  const Index per_block = layout.header == Header::kZeroPoint ? run.groups_per_block : layout.groups;
  const Index stride = run.input_stride;
  const Input* inputs = run.inputs;
  const char* header = run.blocks;
  for (Index left = run.groups; left > 0; left -= per_block, header = Group<F>{header, per_block}.codes()) {
    SixBitSteps steps;
    if constexpr (ByBlock) steps.unpack(header);
#pragma GCC unroll 1
    for (Index number = 0, count = smaller(left, per_block); number < count; ++number, inputs += stride)
      body(Group<F>{header, number, ByBlock ? &steps : nullptr}, inputs);
  }
}

// With two parts, their scales are in the product already. A single scale meets the input's first, off the longest chain.
template <Format F>
inline __attribute__((always_inline)) Vec add_group(Vec product, const Scales& weights, const InputGroup& input,
                                                    Vec sum) {
  constexpr Layout layout = layout_of(F);
  if constexpr (layout.has_minima()) sum = multiply_add(weights.minima[0], splat(input.negated_totals[0]), sum);
  if constexpr (layout.has_minima() && layout.parts == 2)
    sum = multiply_add(weights.minima[1] - weights.minima[0], splat(input.negated_totals[1]), sum);
  return multiply_add(product, layout.parts == 1 ? weights.scales[0] * input.scale : splat(input.scale), sum);
}

// One format's inner loops. Nothing else is compiled for each format.
template <Format F>
class GroupKernel {
 public:
  // A group's weights are unpacked once, and wait in registers, if there are enough, while the rows pass.
  [[gnu::flatten]] static void add_rows(const GroupRun& run) {
    const Index rows = run.rows;
    Pair* const sums = run.sums;
    for_each_group<F>(run, [&](const Group<F>& group, const InputGroup* inputs) {
      const Scales scales[] = {group.scales(0), group.scales(1)};
      GroupWeights weights;
      unpack_codes<F, kRaise>(group.codes(), weights);
      // Requests to memory are spread among the rows. In one burst they would stall the arithmetic behind them.
      Index fetched = 0;
      const auto fetch_some = [&]() __attribute__((always_inline)) {
        for (Index line = 0; line < divide_up(kGroupBytes, 4); line += kCacheLine, fetched += kCacheLine)
          prefetch(group.share(), kPrefetchBytes + fetched);
      };
      Index row = 0;
      for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce) {
        if (fetched < kGroupBytes) fetch_some();
        add<kRowsAtOnce>(weights, scales, inputs + row, sums + row);
      }
      while (fetched < kGroupBytes) fetch_some();
      if (row < rows) add<1>(weights, scales, inputs + row, sums + row);
    });
  }

  // One row, against some panels that lie `panel_stride` bytes apart.
  [[gnu::flatten]] static void add_streams(const GroupRun& run, Index streams, Index panel_stride) {
    Pair* const sums = run.sums;
    for_each_group<F, false>(run, [&](Group<F> group, const InputGroup* inputs) {
#pragma GCC unroll 1
      for (Index stream = 0; stream < (kStreams > 1 ? streams : 1); ++stream, group.header += panel_stride) {
        if (streams > 1) prefetch_stream(group.share(), kGroupBytes);
        if (streams == 1) group.prefetch_ahead();
        const Scales scales[] = {group.scales(0), group.scales(1)};
        GroupWeights weights;
        unpack_codes<F, kRaise>(group.codes(), weights);
        add<1>(weights, scales, inputs, sums + stream);
      }
    });
  }

 protected:
  static constexpr Layout kLayout = layout_of(F);
  static constexpr bool kFillsByte = kLayout.fills_byte();
  static constexpr Dots kKind = kDots == Dots::kNarrow && kFillsByte ? Dots::kSigned : kDots;
  // What makes the weights unsigned. A sum starts from that many times the negated sum of its inputs.
  static constexpr int kRaise = kKind == Dots::kSigned              ? 0
                                : kFillsByte                        ? 128
                                : kLayout.levels == Levels::kMxfp4 ? 16
                                                                    : kLayout.centre();
  // A narrow sum ends within 16 bits if it has 16 products with weights of up to 16, or 8 with weights of up to 32.
  static constexpr Index kPieces =
      kKind == Dots::kNarrow && kLayout.bits == 5 && kLayout.has_minima() ? 2 : kLayout.parts;
  static constexpr Index kPieceSteps = kGroupSteps / kPieces;
  static constexpr Index kGroupBytes = Group<F>::kBytes;

  static inline __attribute__((always_inline)) Ints start_of(const InputGroup& input, Index piece) {
    if constexpr (kRaise == 0) return Ints{};
    const Bits sums = input.negated_sums[kPieces == 1 ? 0 : 1 + piece] + Bits{};
    using Halves = std::uint16_t __attribute__((vector_size(sizeof(Vec))));
    return kKind == Dots::kNarrow ? (Ints)((Halves)sums * std::uint16_t{kRaise}) : (Ints)(sums * kRaise);
  }

  template <int Rows>
  static inline __attribute__((always_inline)) void add(const GroupWeights& weights, const Scales (&scales)[2],
                                                        const InputGroup* inputs, Pair* __restrict sums) {
    add_pieces<Rows>(scales, inputs, sums, [&](Index piece, Ints(&dots)[Rows][2]) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) dots[row][0] = dots[row][1] = start_of(inputs[row], piece);
      add_dots<kKind, Rows>(weights, inputs, piece * kPieceSteps, kPieceSteps, dots);
    });
  }

  // `sum_piece` gives a piece's sums of whole numbers, for each row and half of the panel.
  template <int Rows, class Input, class SumPiece>
  static inline __attribute__((always_inline)) void add_pieces(const Scales (&scales)[2], const Input* inputs,
                                                               Pair* __restrict sums, const SumPiece& sum_piece) {
    Vec products[Rows][2];
#pragma GCC unroll 2
    for (Index piece = 0; piece < kPieces; ++piece) {
      Ints dots[Rows][2];
      sum_piece(piece, dots);
#pragma GCC unroll 8
      for (int index = 0; index < 2 * Rows; ++index) {
        const int row = index / 2, half = index % 2;
        Vec& product = products[row][half];
        const Vec own = to_floats(total_of<kKind>(dots[row][half]));
        if constexpr (kLayout.parts == 1)
          product = piece ? product + own : own;
        else
          product = piece ? multiply_add(own, scales[half].scales[1], product) : own * scales[half].scales[0];
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row)
      sums[row] = {add_group<F>(products[row][0], scales[0], inputs[row], sums[row].first),
                   add_group<F>(products[row][1], scales[1], inputs[row], sums[row].second)};
  }
};

}  // namespace
}  // namespace foredraft
