// Matrix product over packed panels, with bias, residual add or SwiGLU applied to the finished sums.
#pragma once

#include "tile.h"

namespace foredraft {
namespace {

constexpr Index kInputBlockBytes = 256 * 1024;  // input rows that stay in L2 while the panels stream past

inline void write_columns(const LinearArgs& args, Index row, Index column, Vec values) {
  const Index count = args.width - column;
  if (count <= 0) return;
  float* target = args.output + row * args.width + column;
  store(target, args.epilogue == Epilogue::kAdd ? load(target, count) + values : values, count);
}

inline void finish_row(const LinearArgs& args, Index row, Index panel, Pair sums) {
  if (args.bias) {
    const Pair bias = load_pair(args.bias + panel * kPanel);
    sums = {sums.first + bias.first, sums.second + bias.second};
  }
  if (args.epilogue == Epilogue::kGate)
    return write_columns(args, row, panel * kLanes, silu(sums.first) * sums.second);
  write_columns(args, row, panel * kPanel, sums.first);
  write_columns(args, row, panel * kPanel + kLanes, sums.second);
}

template <class T>
void multiply_panel(const LinearArgs& args, Index first_row, Index rows, Index panel) {
  const Index panel_size = args.depth * kPanel;
  const T* weights = static_cast<const T*>(args.panels) + panel * panel_size;
  const Index tiles = divide_up(rows, kTileRows);
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index begin = first_row + rows * tile / tiles, end = first_row + rows * (tile + 1) / tiles;
    // Several tiles share the fetching of the next panel, so that memory is busy during all of them.
    const Index ahead = tiles == 1 ? kPrefetchBytes : (panel_size + panel_size * tile / tiles) * Index(sizeof(T));
    const Prefetch prefetch = {reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(weights) + ahead),
                               divide_up(kCacheLine, tiles)};
    Pair sums[kTileRows] = {};
    accumulate(end - begin, args.input + begin * args.depth, args.depth, weights, kPanel, args.depth, prefetch, sums);
    for (Index row = begin; row < end; ++row) finish_row(args, row, panel, sums[row - begin]);
  }
}

inline void multiply_share(const LinearArgs& args, Index first_row, Index rows, Index share, Index shares) {
  for (Index panel = args.num_panels * share / shares; panel < args.num_panels * (share + 1) / shares; ++panel)
    args.bf16 ? multiply_panel<Bf16>(args, first_row, rows, panel) : multiply_panel<float>(args, first_row, rows, panel);
}

// Threads split panels and rows, never a sum.
void linear(const LinearArgs& args, int threads) {
  const Index tiles = divide_up(args.rows, kTileRows);
  const Index tiles_per_block = larger(4, kInputBlockBytes / (kTileRows * args.depth * Index(sizeof(float))));
  const Index blocks = divide_up(tiles, tiles_per_block);
  // A pass bound by memory wants one unbroken stream per thread; one bound by arithmetic wants balance.
  const Index shares = smaller(args.num_panels, tiles > 2 ? 6 * threads : threads);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (Index task = 0; task < blocks * shares; ++task) {
    const Index block = task / shares, share = task % shares;
    const Index begin = tiles * block / blocks * kTileRows;
    const Index rows = smaller(args.rows, tiles * (block + 1) / blocks * kTileRows) - begin;
    multiply_share(args, begin, rows, share, shares);
  }
}

// Each run of rows meets its own matrix, out of many that lie end to end. Every panel is read once.
void grouped_linear(const LinearArgs& args, const RowGroups& groups, int threads) {
  const Index matrix_bytes = args.num_panels * args.depth * kPanel * (args.bf16 ? sizeof(Bf16) : sizeof(float));
  const Index shares = smaller(args.num_panels, threads);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (Index task = 0; task < groups.count * shares; ++task) {
    const Index group = task / shares, begin = groups.row_starts[group];
    LinearArgs own = args;
    own.panels = static_cast<const char*>(args.panels) + groups.matrices[group] * matrix_bytes;
    multiply_share(own, begin, groups.row_starts[group + 1] - begin, task % shares, shares);
  }
}

}  // namespace
}  // namespace foredraft
