// Rounds the inputs of a product on whole numbers. Every quantised format reads this one form.
#pragma once

#include "bytes.h"

namespace foredraft {
namespace {

// In the form of a lane of sums: one number, or for narrow sums one for each pair of a step's bytes.
inline std::uint32_t as_lane(std::int32_t early_pairs, std::int32_t late_pairs) {
  if constexpr (kDots != Dots::kNarrow) return early_pairs + late_pairs;
  return std::uint16_t(early_pairs) | std::uint32_t(late_pairs) << 16;
}

inline void quantise_group(const float* source, InputGroup& group) {
  std::int32_t bits[kGroupSize], most = 0;  // magnitudes order as their bits do, and a NaN comes out on top
  __builtin_memcpy(bits, source, sizeof bits);
  for (Index i = 0; i < kGroupSize; ++i) most = (bits[i] & 0x7fffffff) > most ? bits[i] & 0x7fffffff : most;
  float largest;
  __builtin_memcpy(&largest, &most, sizeof largest);
  group.scale = largest / 127;
  if (most >= 0x7f800000) {  // the scale spoils the sum anyway, and a NaN's low bits could overflow `dot`
    group = {{}, group.scale, {}, {}};
    return;
  }
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  float shifted[kGroupSize];  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  for (Index i = 0; i < kGroupSize; ++i) shifted[i] = source[i] * inverse + 12582912.0f;
  __builtin_memcpy(bits, shifted, sizeof bits);
  for (Index i = 0; i < kGroupSize; ++i) group.values[i] = static_cast<std::int8_t>(bits[i]);
  using Step = std::int32_t __attribute__((vector_size(16)));
  Step steps[kGroupSteps];
  __builtin_memcpy(steps, bits, sizeof steps);
  Step halves[2] = {};
  for (Index step = 0; step < kGroupSteps; ++step) halves[step / 4] -= steps[step] - 0x4b400000;
  const Step sums[] = {halves[0] + halves[1], halves[0], halves[1]};
  for (int i = 0; i < 3; ++i) group.negated_sums[i] = as_lane(sums[i][0] + sums[i][1], sums[i][2] + sums[i][3]);
  const auto total = [&](Step sum) { return group.scale * float(sum[0] + sum[1] + sum[2] + sum[3]); };
  group.negated_totals[0] = total(sums[0]);
  group.negated_totals[1] = total(sums[2]);
}

// A row's groups lie `stride` apart. With an order, stored column j takes the input that its entry j names, or zero.
inline void quantise_row(const float* source, const std::int32_t* order, Index depth, InputGroup* group, Index stride) {
  for (Index column = 0; column < depth; column += kGroupSize, group += stride) {
    if (!order && column + kGroupSize <= depth) {
      quantise_group(source + column, *group);
      continue;
    }
    float gathered[kGroupSize] = {};
    for (Index i = column; i < column + kGroupSize && i < depth; ++i)
      if (const Index input = order ? order[i] : i; input >= 0) gathered[i - column] = source[input];
    quantise_group(gathered, *group);
  }
}

}  // namespace
}  // namespace foredraft
