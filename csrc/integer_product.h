// Products with quantised weights: where the rounded inputs lie, and which inner loop meets them.
#pragma once

#include "group_kernel.h"
#include "input_groups.h"

namespace foredraft {
namespace {

// Calls `use` with a format's kernel. Formats that differ only in the size of a block share theirs.
template <template <Format> class Kernel, Format F = Format::kInt8, class Use>
inline auto with_kernel(Format format, const Use& use) {
  constexpr Layout layout = layout_of(F);
  constexpr Format same = layout.header != Header::kZeroPoint ? F : layout.bits == 4 ? Format::kU4G32 : Format::kU8G32;
  if constexpr (int(F) + 1 < kNumFormats)
    if (format != F) return with_kernel<Kernel, static_cast<Format>(int(F) + 1)>(format, use);
  return use(Kernel<same>{});
}

struct GroupKernels {
  void (*add_rows)(const GroupRun&);
  void (*add_streams)(const GroupRun&, Index streams, Index panel_stride);
};

inline GroupKernels kernels_of(Format format) {
  return with_kernel<GroupKernel>(format, [](auto kernel) { return GroupKernels{kernel.add_rows, kernel.add_streams}; });
}

// The converted input is a series of tiles, each [groups, its rows], so that a kernel reads it from end to end.
template <class Input>
struct GroupedInputs {
  static constexpr bool kConverts = true;
  static constexpr Index kRows = 64;

  static Index row_bytes(Index depth) { return divide_up(depth, kGroupSize) * Index(sizeof(Input)); }
  static Index groups(const LinearArgs& args) { return divide_up(args.stored_depth, kGroupSize); }
  static Index tile_rows(const LinearArgs& args, Index row) { return smaller(kRows, args.rows - row / kRows * kRows); }

  static Input* first_group(const LinearArgs& args, Index row) {
    return static_cast<Input*>(args.converted) + row / kRows * kRows * groups(args) + row % kRows;
  }

  static RunOf<Input> run_of(const LinearArgs& args, const char* weights, Index row, Index rows, Pair* sums) {
    const Index groups_per_block = layout_of(args.format).groups;
    return {weights, first_group(args, row), sums, rows, groups(args), tile_rows(args, row), groups_per_block};
  }

  static void convert(const LinearArgs& args, Index row, Index matrix, const float* source) {
    quantise_row(source, args.order ? args.order + matrix * args.stored_depth : nullptr, args.stored_depth,
                 largest_input(args.format), first_group(args, row), tile_rows(args, row));
  }

  template <class Add>
  static void multiply_with(const Add& add, const LinearArgs& args, const char* weights, Index first_row, Index rows,
                            Index panel) {
    for (Index begin = first_row, count; begin < first_row + rows; begin += count) {
      count = smaller(kRows - begin % kRows, first_row + rows - begin);
      Pair sums[kRows];
      for (Index row = 0; row < count; ++row) sums[row] = Pair{};
      add(run_of(args, weights, begin, count, sums));
      for (Index row = 0; row < count; ++row) finish_row(args, begin + row, panel, sums[row]);
    }
  }
};

struct IntegerProduct : GroupedInputs<InputGroup> {
  static constexpr bool kHasLoneRow = kStreams > 1;

  static void multiply(const LinearArgs& args, const void*, const char* weights, Index first_row, Index rows,
                       Index panel) {
    const GroupKernels kernels = kernels_of(args.format);
    const auto add = [&](const GroupRun& run) { run.rows == 1 ? kernels.add_streams(run, 1, 0) : kernels.add_rows(run); };
    multiply_with(add, args, weights, first_row, rows, panel);
  }

  static void multiply_row(const LinearArgs& args, const void*, const char* weights, Index row, Index panel,
                           Index spacing) {
    Pair sums[kStreams] = {};
    kernels_of(args.format).add_streams(run_of(args, weights, row, 1, sums), kStreams, spacing * args.panel_bytes);
    for (Index stream = 0; stream < kStreams; ++stream) finish_row(args, row, panel + stream * spacing, sums[stream]);
  }
};

constexpr Multiply kIntegerProduct = linear<IntegerProduct>;

}  // namespace
}  // namespace foredraft
