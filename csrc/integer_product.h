// Products with quantised weights.
//
// A group of 32 inputs meets a group of 32 weights in whole numbers, which is exact. The groups are then scaled and
// summed in order, so a result depends on no other row or column. The including file defines what bytes.h declares.
#pragma once

#include "input_groups.h"
#include "linear.h"
#include "unpack.h"

namespace foredraft {
namespace {

// Some rows' inputs, against some groups of one panel that begin with a block.
struct GroupRun {
  const char* blocks;
  const InputGroup* inputs;  // [groups, input_stride], each beginning with these rows
  Pair* sums;                // [rows]
  Index rows, groups, input_stride, groups_per_block;
  Index prefetch_bytes;
};

// One format's inner loop. Nothing else is compiled for each format.
template <Format F>
class GroupKernel {
 public:
  // A group's weights stay in registers while the rows pass, so that they are unpacked once.
  static void add(const GroupRun& run) {
    const Index rows = run.rows, stride = run.input_stride, per_block = kLayout.groups > 1 ? kLayout.groups : 
                (kLayout.header == Header::kZeroPoint ? run.groups_per_block : 1);
    // Requests to memory are spread among the rows. In one burst they would stall the arithmetic behind them.
    const Index burst = divide_up(kLayout.block_bytes() * kPanel / kLayout.groups, kCacheLine * divide_up(rows, kRowsAtOnce));
    const InputGroup* inputs = run.inputs;
    Pair* const sums = run.sums;
    const char* stored = run.blocks;
    const Index distance = run.prefetch_bytes;
    auto ahead = reinterpret_cast<std::uintptr_t>(stored) + distance;
    for (Index left = run.groups; left > 0; left -= per_block) {
      const char* header = stored;
      stored += kLayout.header_bytes() * kPanel;
      for (Index group = 0; group < smaller(left, per_block); ++group, inputs += stride) {
        GroupWeights weights;
        unpack_codes<F, kRaise>(stored, weights);
        const Scales scales[] = {unpack_scales<F>(header, group, 0), unpack_scales<F>(header, group, 1)};
        stored += kLayout.code_bytes() * kPanel;
        const auto goal = reinterpret_cast<std::uintptr_t>(stored) + distance;
        const auto fetch_some = [&]() __attribute__((always_inline)) {
          for (Index line = 0; line < burst && ahead < goal; ++line, ahead += kCacheLine)
            __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        };
        Index row = 0;
        for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce)
          fetch_some(), add_rows<kRowsAtOnce>(weights, scales, inputs + row, sums + row);
        for (; row < rows; ++row) fetch_some(), add_rows<1>(weights, scales, inputs + row, sums + row);
      }
    }
  }

 private:
  static constexpr Layout kLayout = layout_of(F);
  static constexpr bool kFillsByte = kLayout.bits == 8 || kLayout.levels == Levels::kIq4;
  static constexpr Dots kKind = kDots == Dots::kNarrow && kFillsByte ? Dots::kSigned : kDots;
  // What makes the weights unsigned. A sum starts from that many times the negated sum of its inputs.
  static constexpr int kRaise = kKind == Dots::kSigned              ? 0
                                : kFillsByte                        ? 128
                                : kLayout.levels == Levels::kMxfp4 ? 16
                                                                    : kLayout.centre();
  // A narrow sum ends within 16 bits if it has 16 products with weights of up to 16, or 8 with weights of up to 32.
  static constexpr Index kPieces =
      kKind == Dots::kNarrow && kLayout.bits == 5 && kLayout.has_minima() ? 2 : kLayout.parts;

  static inline __attribute__((always_inline)) Ints start_of(const InputGroup& input, Index piece) {
    if constexpr (kRaise == 0) return Ints{};
    const Bits sums = input.negated_sums[kPieces == 1 ? 0 : 1 + piece] + Bits{};
    using Halves = std::uint16_t __attribute__((vector_size(sizeof(Vec))));
    return kKind == Dots::kNarrow ? (Ints)((Halves)sums * std::uint16_t{kRaise}) : (Ints)(sums * kRaise);
  }

  template <int Rows>
  static inline __attribute__((always_inline)) void add_rows(const GroupWeights& weights, const Scales (&scales)[2],
                                                             const InputGroup* inputs, Pair* __restrict sums) {
    Vec products[Rows][2];  // with two parts, their scales are in these already
#pragma GCC unroll 2
    for (Index piece = 0; piece < kPieces; ++piece) {
      Ints dots[Rows][2];
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) dots[row][0] = dots[row][1] = start_of(inputs[row], piece);
      add_dots<kKind, Rows>(weights, inputs, piece * kGroupSteps / kPieces, kGroupSteps / kPieces, dots);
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
      sums[row] = {scaled(products[row][0], scales[0], inputs[row], sums[row].first),
                   scaled(products[row][1], scales[1], inputs[row], sums[row].second)};
  }

  static inline __attribute__((always_inline)) Vec scaled(Vec product, const Scales& weights, const InputGroup& input,
                                                          Vec sum) {
    if constexpr (kLayout.has_minima()) sum = multiply_add(weights.minima[0], splat(input.negated_totals[0]), sum);
    if constexpr (kLayout.has_minima() && kLayout.parts == 2)
      sum = multiply_add(weights.minima[1] - weights.minima[0], splat(input.negated_totals[1]), sum);
    return multiply_add(product, kLayout.parts == 1 ? weights.scales[0] * input.scale : splat(input.scale), sum);
  }
};

using AddGroups = void (*)(const GroupRun&);

// Formats that differ only in the size of a block share a kernel.
template <Format F = Format::kInt8>
inline AddGroups kernel_of(Format format) {
  constexpr Layout layout = layout_of(F);
  constexpr Format same = layout.header != Header::kZeroPoint ? F : layout.bits == 4 ? Format::kU4G32 : Format::kU8G32;
  if constexpr (int(F) + 1 < kNumFormats)
    if (format != F) return kernel_of<static_cast<Format>(int(F) + 1)>(format);
  return GroupKernel<same>::add;
}

struct IntegerProduct {
  static constexpr bool kConverts = true;
  static constexpr Index kRows = 64;
  static constexpr Index kGroupsPerTurn = 8;  // of a stream: whole blocks of every format

  static Index row_bytes(Index depth) { return divide_up(depth, kGroupSize) * Index(sizeof(InputGroup)); }

  // The converted input is [groups, rows].
  static void convert(const LinearArgs& args, Index row, Index matrix, const float* source) {
    quantise_row(source, args.order ? args.order + matrix * args.stored_depth : nullptr, args.stored_depth,
                 static_cast<InputGroup*>(args.converted) + row, args.rows);
  }

  static void multiply(const LinearArgs& args, const void* input, const char* weights, Index first_row, Index rows,
                       Index panel) {
    const AddGroups add = kernel_of(args.format);
    const Index groups = divide_up(args.stored_depth, kGroupSize), per_block = layout_of(args.format).groups;
    for (Index begin = first_row; begin < first_row + rows; begin += kRows) {
      const Index count = smaller(kRows, first_row + rows - begin);
      Pair sums[kRows];
      for (Index row = 0; row < count; ++row) sums[row] = Pair{};
      add({weights, static_cast<const InputGroup*>(input) + begin, sums, count, groups, args.rows, per_block,
           kPrefetchBytes});
      for (Index row = 0; row < count; ++row) finish_row(args, begin + row, panel, sums[row]);
    }
  }

  static void multiply_row(const LinearArgs& args, const void* input, const char* weights, Index row, Index panel,
                           Index spacing) {
    const AddGroups add = kernel_of(args.format);
    const Index groups = divide_up(args.stored_depth, kGroupSize), per_block = layout_of(args.format).groups;
    const Index turn_bytes = column_bytes(args.format, kGroupsPerTurn * kGroupSize) * kPanel;
    Pair sums[kStreams] = {};
    for (Index group = 0; group < groups; group += kGroupsPerTurn, weights += turn_bytes)
      for (Index stream = 0; stream < kStreams; ++stream)
        add({weights + stream * spacing * args.panel_bytes, static_cast<const InputGroup*>(input) + group * args.rows + row,
             sums + stream, 1, smaller(kGroupsPerTurn, groups - group), args.rows, per_block, kStreamPrefetchBytes});
    for (Index stream = 0; stream < kStreams; ++stream) finish_row(args, row, panel + stream * spacing, sums[stream]);
  }
};

constexpr Multiply kIntegerProduct = linear<IntegerProduct>;

}  // namespace
}  // namespace foredraft
