// The one inner loop behind matrix products, attention scores and attention values.
#pragma once

#include "vector.h"

namespace foredraft {
namespace {

// Memory to request while the loop runs: `step` bytes further for every cache line of the panel.
struct Prefetch {
  const void* start;
  Index step;
};

// `depth` steps of a panel, which lie `stride` numbers apart.
template <class T>
struct Segment {
  const T* first;
  Index stride, depth;
  Prefetch prefetch;
};

// A tile's rows, against the steps of some segments in turn.
template <class T>
struct Tile {
  const float* input;  // [rows, input_stride], each beginning with a float for every step
  Index input_stride;
  const Segment<T>* segments;
  Index num_segments;
  float* sums;  // [rows, sums_stride], each beginning with a Pair
  Index sums_stride;
  bool adds = false;      // to the sums that are there
  bool in_order = false;  // whether the sums are written as by `store_pair`
};

template <class T>
constexpr Index kStepBytes = kPanel * sizeof(T);

template <class T>
inline Pair load_step(const T* source, Index /*stride*/) {
  return load_pair(source);
}

template <class T>
inline Vec add_products(Vec inputs, Vec weights, Vec sums) {
  return multiply_add(inputs, weights, sums);
}

// sums[r] += input[r][k] * panel[k], for k in order. No sum mixes with another lane or row, so a result
// does not depend on the tile's height or on where the row or column sits in it.
template <int Rows, class T>
__attribute__((noinline)) void accumulate_rows(const Tile<T>& tile) {
  constexpr Index steps_per_line = kStepBytes<T> < kCacheLine ? kCacheLine / kStepBytes<T> : 1;
  constexpr Index lines_per_step = kStepBytes<T> > kCacheLine ? kStepBytes<T> / kCacheLine : 1;
  const Index input_stride = tile.input_stride, sums_stride = tile.sums_stride;
  const float* input = tile.input;
  float* const sums = tile.sums;
  Vec first[Rows], second[Rows];
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) first[row] = second[row] = Vec{};
  if (tile.adds) {
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row)
      first[row] = load(sums + row * sums_stride), second[row] = load(sums + row * sums_stride + kLanes);
  }
  for (const Segment<T>* segment = tile.segments; segment < tile.segments + tile.num_segments; ++segment) {
    const T* const panel = segment->first;
    const Index stride = segment->stride, depth = segment->depth, prefetch_step = segment->prefetch.step;
    const auto step = [&](Index k) __attribute__((always_inline)) {
      const Pair weights = load_step(panel + k * stride, stride);
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        const Vec value = splat(input[row * input_stride + k]);
        first[row] = add_products<T>(value, weights.first, first[row]);
        second[row] = add_products<T>(value, weights.second, second[row]);
      }
    };
    auto ahead = reinterpret_cast<std::uintptr_t>(segment->prefetch.start);  // an integer: it may run past the array
    Index k = 0;
    for (; k + steps_per_line <= depth; k += steps_per_line) {
      for (Index line = 0; line < lines_per_step; ++line, ahead += prefetch_step)
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
#pragma GCC unroll 4
      for (Index offset = 0; offset < steps_per_line; ++offset) step(k + offset);
    }
    for (; k < depth; ++k) step(k);
    input += depth;
  }
  if (kSharesLanes<T> && tile.in_order) {
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) store_pair<T>(sums + row * sums_stride, {first[row], second[row]});
    return;
  }
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) store_pair<float>(sums + row * sums_stride, {first[row], second[row]});
}

template <class T, int Rows = kTileRows>
inline void accumulate(Index rows, const Tile<T>& tile) {
  if (rows == Rows) return accumulate_rows<Rows>(tile);
  if constexpr (Rows > 1) accumulate<T, Rows - 1>(rows, tile);
}

}  // namespace
}  // namespace foredraft
