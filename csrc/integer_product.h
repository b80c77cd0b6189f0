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

constexpr int kRowsAtOnce = 2;  // enough independent sums to hide the dot product's latency

// Some rows' inputs, against some groups of one panel that begin with a block.
struct GroupRun {
  const char* blocks;
  const InputGroup* inputs;  // [groups, input_stride], each beginning with these rows
  Pair* sums;                // [rows]
  Index rows, groups, input_stride, groups_per_block;
};

// One format's inner loops. Nothing else is compiled for each format.
template <Format F>
class GroupKernel {
 public:
  // A group's weights stay in registers while the rows pass, so that they are unpacked once.
  [[gnu::flatten]] static void add_rows(const GroupRun& run) {
    const Index rows = run.rows;
    Pair* const sums = run.sums;
    for_each_group(run, [&](const char* header, Index group, const InputGroup* inputs) {
      const Scales scales[] = {unpack_scales<F>(header, group, 0), unpack_scales<F>(header, group, 1)};
      GroupWeights weights;
      unpack_codes<F, kRaise>(codes_of(header, group), weights);
      // Requests to memory are spread among the rows. In one burst they would stall the arithmetic behind them.
      Index fetched = 0;
      const auto fetch_some = [&]() __attribute__((always_inline)) {
        for (Index line = 0; line < divide_up(kGroupBytes, 4); line += kCacheLine, fetched += kCacheLine)
          prefetch(header, group * kGroupBytes + kPrefetchBytes + fetched);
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

  // One row, against kStreams panels that lie `panel_stride` bytes apart.
  [[gnu::flatten]] static void add_streams(const GroupRun& run, Index panel_stride) {
    Pair* const sums = run.sums;
    for_each_group(run, [&](const char* header, Index group, const InputGroup* inputs) {
#pragma GCC unroll 1
      for (Index stream = 0; stream < kStreams; ++stream, header += panel_stride) {
        prefetch_stream(header + group * kGroupBytes, kGroupBytes);
        const Scales scales[] = {unpack_scales<F>(header, group, 0), unpack_scales<F>(header, group, 1)};
        GroupWeights weights;
        unpack_codes<F, kRaise>(codes_of(header, group), weights);
        add<1>(weights, scales, inputs, sums + stream);
      }
    });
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

  static constexpr Index kGroupBytes = kLayout.block_bytes() * kPanel / kLayout.groups;  // with its share of the header

  template <class Body>
  static inline __attribute__((always_inline)) void for_each_group(const GroupRun& run, const Body& body) {
    const Index per_block = kLayout.header == Header::kZeroPoint ? run.groups_per_block : kLayout.groups;
    const Index stride = run.input_stride;
    const InputGroup* inputs = run.inputs;
    const char* header = run.blocks;
    for (Index left = run.groups; left > 0; left -= per_block, header = codes_of(header, per_block))
      for (Index group = 0; group < smaller(left, per_block); ++group, inputs += stride) body(header, group, inputs);
  }

  static const char* codes_of(const char* header, Index group) {
    return header + (kLayout.header_bytes() + group * kLayout.code_bytes()) * kPanel;
  }

  static inline __attribute__((always_inline)) Ints start_of(const InputGroup& input, Index piece) {
    if constexpr (kRaise == 0) return Ints{};
    const Bits sums = input.negated_sums[kPieces == 1 ? 0 : 1 + piece] + Bits{};
    using Halves = std::uint16_t __attribute__((vector_size(sizeof(Vec))));
    return kKind == Dots::kNarrow ? (Ints)((Halves)sums * std::uint16_t{kRaise}) : (Ints)(sums * kRaise);
  }

  template <int Rows>
  static inline __attribute__((always_inline)) void add(const GroupWeights& weights, const Scales (&scales)[2],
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

struct GroupKernels {
  void (*add_rows)(const GroupRun&);
  void (*add_streams)(const GroupRun&, Index panel_stride);
};

// Formats that differ only in the size of a block share their kernels.
template <Format F = Format::kInt8>
inline GroupKernels kernels_of(Format format) {
  constexpr Layout layout = layout_of(F);
  constexpr Format same = layout.header != Header::kZeroPoint ? F : layout.bits == 4 ? Format::kU4G32 : Format::kU8G32;
  if constexpr (int(F) + 1 < kNumFormats)
    if (format != F) return kernels_of<static_cast<Format>(int(F) + 1)>(format);
  using Kernel = GroupKernel<same>;
  return {Kernel::add_rows, Kernel::add_streams};
}

// The converted input is a series of tiles, each [groups, its rows], so that a kernel reads it from end to end.
struct IntegerProduct {
  static constexpr bool kConverts = true;
  static constexpr bool kHasLoneRow = true;
  static constexpr Index kRows = 64;

  static Index row_bytes(Index depth) { return divide_up(depth, kGroupSize) * Index(sizeof(InputGroup)); }
  static Index groups(const LinearArgs& args) { return divide_up(args.stored_depth, kGroupSize); }
  static Index tile_rows(const LinearArgs& args, Index row) { return smaller(kRows, args.rows - row / kRows * kRows); }

  static InputGroup* first_group(const LinearArgs& args, Index row) {
    return static_cast<InputGroup*>(args.converted) + row / kRows * kRows * groups(args) + row % kRows;
  }

  static GroupRun run_of(const LinearArgs& args, const char* weights, Index row, Index rows, Pair* sums) {
    const Index groups_per_block = layout_of(args.format).groups;
    return {weights, first_group(args, row), sums, rows, groups(args), tile_rows(args, row), groups_per_block};
  }

  static void convert(const LinearArgs& args, Index row, Index matrix, const float* source) {
    quantise_row(source, args.order ? args.order + matrix * args.stored_depth : nullptr, args.stored_depth,
                 first_group(args, row), tile_rows(args, row));
  }

  static void multiply(const LinearArgs& args, const void*, const char* weights, Index first_row, Index rows,
                       Index panel) {
    const auto add_rows = kernels_of(args.format).add_rows;
    for (Index begin = first_row, count; begin < first_row + rows; begin += count) {
      count = smaller(kRows - begin % kRows, first_row + rows - begin);
      Pair sums[kRows];
      for (Index row = 0; row < count; ++row) sums[row] = Pair{};
      add_rows(run_of(args, weights, begin, count, sums));
      for (Index row = 0; row < count; ++row) finish_row(args, begin + row, panel, sums[row]);
    }
  }

  static void multiply_row(const LinearArgs& args, const void*, const char* weights, Index row, Index panel,
                           Index spacing) {
    Pair sums[kStreams] = {};
    kernels_of(args.format).add_streams(run_of(args, weights, row, 1, sums), spacing * args.panel_bytes);
    for (Index stream = 0; stream < kStreams; ++stream) finish_row(args, row, panel + stream * spacing, sums[stream]);
  }
};

constexpr Multiply kIntegerProduct = linear<IntegerProduct>;

}  // namespace
}  // namespace foredraft
