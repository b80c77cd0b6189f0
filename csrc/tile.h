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

template <class T>
inline Vec add_products(Vec inputs, Vec weights, Vec sums) {
  return multiply_add(inputs, weights, sums);
}

// sums[r] += input[r][k] * panel[k], for k in order. No sum mixes with another lane or row, so a result
// does not depend on the tile's height or on where the row or column sits in it.
template <int Rows, class T>
inline __attribute__((always_inline)) void accumulate_rows(const float* input, Index input_stride, const T* panel,
                                                           Index panel_stride, Index depth, Prefetch prefetch,
                                                           Pair* sums) {
  Vec first[Rows], second[Rows];
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) first[row] = sums[row].first, second[row] = sums[row].second;
  const auto step = [&](Index k) __attribute__((always_inline)) {
    const Pair weights = load_pair(panel + k * panel_stride);
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const Vec value = splat(input[row * input_stride + k]);
      first[row] = add_products<T>(value, weights.first, first[row]);
      second[row] = add_products<T>(value, weights.second, second[row]);
    }
  };
  constexpr Index step_bytes = kPanel * sizeof(T);
  constexpr Index steps_per_line = step_bytes < kCacheLine ? kCacheLine / step_bytes : 1;
  constexpr Index lines_per_step = step_bytes > kCacheLine ? step_bytes / kCacheLine : 1;
  auto ahead = reinterpret_cast<std::uintptr_t>(prefetch.start);  // an integer: it may run past the array
  Index k = 0;
  for (; k + steps_per_line <= depth; k += steps_per_line) {
    for (Index line = 0; line < lines_per_step; ++line, ahead += prefetch.step)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
#pragma GCC unroll 4
    for (Index offset = 0; offset < steps_per_line; ++offset) step(k + offset);
  }
  for (; k < depth; ++k) step(k);
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) sums[row] = {first[row], second[row]};
}

template <int Rows, class T>
__attribute__((noinline)) void accumulate_tile(const float* input, Index input_stride, const T* panel,
                                               Index panel_stride, Index depth, Prefetch prefetch, Pair* sums) {
  accumulate_rows<Rows>(input, input_stride, panel, panel_stride, depth, prefetch, sums);
}

template <class T, int Rows = kTileRows>
inline void accumulate(Index rows, const float* input, Index input_stride, const T* panel, Index panel_stride,
                       Index depth, Prefetch prefetch, Pair* sums) {
  if (rows == Rows) return accumulate_tile<Rows>(input, input_stride, panel, panel_stride, depth, prefetch, sums);
  if constexpr (Rows > 1)
    accumulate<T, Rows - 1>(rows, input, input_stride, panel, panel_stride, depth, prefetch, sums);
}

}  // namespace
}  // namespace foredraft
