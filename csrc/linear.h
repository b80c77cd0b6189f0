// What the matrix products share: how threads divide the work, and the bias, residual add or gate at the end.
//
// A Product gives a kind of weights its meaning:
//   kConverts           whether it reads its input in another form than fp32 rows
//   kRows               how many rows it likes to take at a time
//   row_bytes(depth)    the size of an input row in that form
//   convert(...)        writes a row in that form
//   multiply(...)       finishes some rows of one panel
//   kHasLoneRow         whether it has the next one
//   multiply_row(...)   finishes one row of kStreams panels, which lie `spacing` panels apart
#pragma once

#include "gate.h"
#include "norm.h"
#include "team.h"

namespace foredraft {
namespace {

constexpr Index kInputBlockBytes = 256 * 1024;  // input rows that stay in L2 while the panels stream past
constexpr Index kRowsBoundByMemory = 24;
// One row of a narrow panel has too few sums to keep memory busy, so it reads several panels side by side, each as a
// stream of its own. With more rows, taking turns among panels gained nothing, nor did prefetching out of order.
constexpr Index kStreams = kLanes < 16 ? 4 : 1;
constexpr Index kStreamPrefetchBytes = 640;

inline void prefetch_stream(const void* start, Index bytes) {
  const auto ahead = reinterpret_cast<std::uintptr_t>(start) + kStreamPrefetchBytes;
  for (Index line = 0; line < bytes; line += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line), 0, 3);
}

inline void write_columns(const LinearArgs& args, Index row, Index column, Vec values) {
  const Index count = args.width - column;
  if (count <= 0) return;
  float* target = args.output.row(row) + column;
  store(target, args.epilogue == Epilogue::kAdd ? load(target, count) + values : values, count);
}

inline void finish_row(const LinearArgs& args, Index row, Index panel, Pair sums) {
  if (args.bias) {
    const Pair bias = load_pair(args.bias + panel * kPanel);
    sums = {sums.first + bias.first, sums.second + bias.second};
  }
  if (args.epilogue == Epilogue::kGate)
    return write_columns(args, row, panel * kLanes, gated(args.gate, sums.first, sums.second));
  write_columns(args, row, panel * kPanel, sums.first);
  write_columns(args, row, panel * kPanel + kLanes, sums.second);
}

inline Index matrix_of(const RowGroups* groups, Index row) {
  if (!groups) return 0;
  Index group = 0;
  while (groups->row_starts[group + 1] <= row) ++group;
  return groups->matrices[group];
}

// Norms and converts the rows. Returns the input as the product reads it.
template <class Product>
const void* prepare_input(const LinearArgs& args, const RowGroups* groups, int threads) {
  if (!Product::kConverts && !args.norm) return args.input;
  for_each_in_runs(args.prepared ? 0 : args.rows, threads, [&](Index row, Index member) {
    const float* source = args.input + row * args.depth;
    if (args.norm) {
      float* normed = args.normed + (Product::kConverts ? member : row) * args.depth;
      norm_row(source, args.norm, normed, args.depth, args.epsilon);
      source = normed;
    }
    if constexpr (Product::kConverts) Product::convert(args, row, args.order ? matrix_of(groups, row) : 0, source);
  });
  return Product::kConverts ? args.converted : args.normed;
}

// Some rows against one matrix, whose panels are divided into shares. A share is a run of steps: first those that take
// a panel from each of kStreams streams, if the row is alone, and then single panels.
template <class Product>
struct Shares {
  const LinearArgs& args;
  const void* input;
  Index matrix, first_row, rows, count;

  Index first_panel(Index share) const { return args.num_panels * share / count; }
  Index size(Index share) const { return first_panel(share + 1) - first_panel(share); }
  Index spacing(Index share) const {
    return Product::kHasLoneRow && rows == 1 && args.in_streams ? size(share) / kStreams : 0;
  }
  Index steps(Index share) const { return size(share) - spacing(share) * (kStreams - 1); }

  [[gnu::noinline]] void multiply(Index share, Index step, Index end) const {
    const char* panels = static_cast<const char*>(args.panels) + matrix * args.num_panels * args.panel_bytes;
    const Index first = first_panel(share), apart = spacing(share);
    if constexpr (Product::kHasLoneRow) {
      for (; step < smaller(end, apart); ++step)
        Product::multiply_row(args, input, panels + (first + step) * args.panel_bytes, first_row, first + step, apart);
    }
    for (; step < end; ++step) {
      const Index panel = first + apart * (kStreams - 1) + step;
      Product::multiply(args, input, panels + panel * args.panel_bytes, first_row, rows, panel);
    }
  }

  void multiply(Index share) const { multiply(share, 0, steps(share)); }

  Runs runs() const {
    return {count, [](const void* self, Index share) { return static_cast<const Shares*>(self)->steps(share); },
            [](const void* self, Index share, Index begin, Index end) {
              static_cast<const Shares*>(self)->multiply(share, begin, end);
            },
            this};
  }
};

// Threads split panels and rows, never a sum.
template <class Product>
void multiply_all_rows(const LinearArgs& args, const void* input, int threads) {
  const Index tiles = divide_up(args.rows, Product::kRows);
  const Index tiles_per_block = larger(2, kInputBlockBytes / (Product::kRows * Product::row_bytes(args.stored_depth)));
  const Index blocks = divide_up(tiles, tiles_per_block);
  // A pass bound by memory wants one unbroken stream per thread; one bound by arithmetic wants balance.
  const Index shares = smaller(args.num_panels, args.rows > kRowsBoundByMemory ? 6 * threads : threads);
  if (args.rows <= kRowsBoundByMemory && blocks == 1)
    return run_evenly(threads, Shares<Product>{args, input, 0, 0, args.rows, shares}.runs());
  for_each_task(blocks * shares, threads, [&](Index task, Index) {
    const Index block = task / shares, begin = tiles * block / blocks * Product::kRows;
    const Index rows = smaller(args.rows, tiles * (block + 1) / blocks * Product::kRows) - begin;
    Shares<Product>{args, input, 0, begin, rows, shares}.multiply(task % shares);
  });
}

// Each run of rows meets its own matrix, out of many that lie end to end. Every panel is read once.
template <class Product>
void multiply_groups(const LinearArgs& args, const void* input, const RowGroups& groups, int threads) {
  const Index shares = smaller(args.num_panels, threads);
  for_each_task(groups.count * shares, threads, [&](Index task, Index) {
    const Index group = task / shares, begin = groups.row_starts[group], rows = groups.row_starts[group + 1] - begin;
    LinearArgs own = args;
    if (own.bias) own.bias += groups.matrices[group] * args.num_panels * kPanel;
    Shares<Product>{own, input, groups.matrices[group], begin, rows, shares}.multiply(task % shares);
  });
}

template <class Product>
void linear(const LinearArgs& args, const RowGroups* groups, int threads) {
  in_team(threads, [&] {
    const void* input = prepare_input<Product>(args, groups, threads);
    groups ? multiply_groups<Product>(args, input, *groups, threads) : multiply_all_rows<Product>(args, input, threads);
  });
}

}  // namespace
}  // namespace foredraft
