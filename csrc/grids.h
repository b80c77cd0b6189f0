// Rounding weights.
#pragma once

#include "kernels.h"

namespace foredraft {

constexpr Index kMostGridSize = 32;

// From `count` groups of `size` weights, three rows of `count`: their scales, their minima and their mean codes.
void best_grids(const float* weights, Index count, Index size, int bits, bool has_minimum, float* grids);

}  // namespace foredraft
