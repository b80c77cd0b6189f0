// Products with fp32, bf16 or fp16 weights.
#pragma once

#include "linear.h"
#include "tile.h"

namespace foredraft {
namespace {

// `depth` counts steps of the tile, and `input` has that many floats in a row.
template <class T>
void multiply_floats(const LinearArgs& args, const float* input, const char* weights, Index depth, Index first_row,
                     Index rows, Index panel) {
  const Index tiles = divide_up(rows, kTileRows);
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index begin = first_row + rows * tile / tiles, end = first_row + rows * (tile + 1) / tiles;
    // Several tiles share the fetching of the next panel, so that memory is busy during all of them.
    const Index ahead = tiles == 1 ? kPrefetchBytes : args.panel_bytes + args.panel_bytes * tile / tiles;
    const Prefetch prefetch = {reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(weights) + ahead),
                               divide_up(kCacheLine, tiles)};
    const Segment<T> whole = {reinterpret_cast<const T*>(weights), kPanel, depth, prefetch};
    Pair sums[kTileRows];
    accumulate<T>(end - begin, {input + begin * depth, depth, &whole, 1, reinterpret_cast<float*>(sums), kPanel});
    for (Index row = begin; row < end; ++row) finish_row(args, row, panel, sums[row - begin]);
  }
}

// One row, against kStreams panels that lie `apart` bytes apart.
template <class T>
inline __attribute__((always_inline)) void add_streams(const float* values, const char* weights, Index depth,
                                                       Index apart, Pair (&sums)[kStreams]) {
  constexpr Index steps_per_line = kPanel * Index(sizeof(T)) < kCacheLine ? kCacheLine / (kPanel * sizeof(T)) : 1;
  const auto step = [&](Index k, bool fetches) __attribute__((always_inline)) {
    const Vec value = splat(values[k]);
#pragma GCC unroll 4
    for (Index stream = 0; stream < kStreams; ++stream) {
      const T* source = reinterpret_cast<const T*>(weights + stream * apart) + k * kPanel;
      if (fetches) prefetch_stream(source, kPanel * sizeof(T));
      const Pair own = load_pair(source);
      sums[stream] = {add_products<T>(value, own.first, sums[stream].first),
                      add_products<T>(value, own.second, sums[stream].second)};
    }
  };
  Index k = 0;
  for (; k + steps_per_line <= depth; k += steps_per_line)
#pragma GCC unroll 4
    for (Index offset = 0; offset < steps_per_line; ++offset) step(k + offset, offset == 0);
  for (; k < depth; ++k) step(k, false);
}

// The input stays fp32, and the weights are widened to it.
template <class T>
struct WidenedProduct {
  static constexpr bool kConverts = false;
  static constexpr bool kHasLoneRow = kStreams > 1;
  static constexpr Index kRows = kTileRows;

  static Index row_bytes(Index depth) { return depth * Index(sizeof(float)); }

  static void multiply(const LinearArgs& args, const void* input, const char* weights, Index first_row, Index rows,
                       Index panel) {
    multiply_floats<T>(args, static_cast<const float*>(input), weights, args.depth, first_row, rows, panel);
  }

  static void multiply_row(const LinearArgs& args, const void* input, const char* weights, Index row, Index panel,
                           Index spacing) {
    const float* values = static_cast<const float*>(input) + row * args.depth;
    Pair sums[kStreams] = {};
    add_streams<T>(values, weights, args.depth, spacing * args.panel_bytes, sums);
#pragma GCC unroll 4
    for (Index stream = 0; stream < kStreams; ++stream) finish_row(args, row, panel + stream * spacing, sums[stream]);
  }
};

}  // namespace
}  // namespace foredraft
