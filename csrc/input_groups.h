// Rounds the inputs of a product on whole numbers.
#pragma once

#include "bytes.h"
#include "vector.h"

namespace foredraft {
namespace {

// Of 16 values, each raised by 128: the sum of every step's first two in the low 16 bits, and of its last two above.
inline std::uint32_t sums_of_pairs(const std::int8_t* values) {
  constexpr std::uint64_t low_bytes = 0x00ff00ff00ff00ff;
  std::uint64_t words[2], sums = 0;
  __builtin_memcpy(words, values, sizeof words);
  for (std::uint64_t word : words) {
    word ^= 0x8080808080808080;
    sums += (word & low_bytes) + (word >> 8 & low_bytes);
  }
  return std::uint32_t(sums + (sums >> 32));
}

inline void note_sums(InputGroup& group) {
  const std::uint32_t early = sums_of_pairs(group.values), late = sums_of_pairs(group.values + kGroupSize / 2);
  const std::uint32_t raised[] = {early + late, early, late};
#pragma GCC unroll 3
  for (int part = 0; part < 3; ++part) {
    const std::int32_t raise = 128 * (part ? kGroupSize / 4 : kGroupSize / 2);
    const std::int32_t low = raise - std::int32_t(raised[part] & 0xffff);
    const std::int32_t high = raise - std::int32_t(raised[part] >> 16);
    group.negated_sums[part] = kDots == Dots::kNarrow ? std::uint16_t(low) | std::uint32_t(high) << 16 : low + high;
    if (part != 1) group.negated_totals[part / 2] = group.scale * float(low + high);
  }
}

// The bits of the largest magnitude. Magnitudes order as their bits do, and a NaN comes out on top.
inline std::int32_t largest_bits(const float* source) {
  Ints most = {};
  for (Index i = 0; i < kGroupSize; i += kLanes) {
    const Ints bits = (Ints)load(source + i) & 0x7fffffff;
    most = bits > most ? bits : most;
  }
  return largest_lane(most);
}

inline void quantise_group(const float* source, float limit, InputGroup& group) {
  const std::int32_t most = largest_bits(source);
  float largest;
  __builtin_memcpy(&largest, &most, sizeof largest);
  group.scale = largest / limit;
  if (most >= 0x7f800000) {  // the scale spoils the sum anyway, and a NaN's low bits could overflow `dot`
    group = {{}, group.scale, {}, {}};
    return;
  }
  const float inverse = largest > 1e-30f ? limit / largest : 0;
  for (Index i = 0; i < kGroupSize; i += kLanes)  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    store_bytes(group.values + i, (Ints)(load(source + i) * inverse + 12582912.0f));
  note_sums(group);
}

// A row's groups lie `stride` apart. With an order, stored column j takes the input that its entry j names, or zero.
template <class Input>
inline void quantise_row(const float* source, const std::int32_t* order, Index depth, float limit, Input* group,
                         Index stride) {
  for (Index column = 0; column < depth; column += kGroupSize, group += stride) {
    if (!order && column + kGroupSize <= depth) {
      quantise_group(source + column, limit, *group);
      continue;
    }
    float gathered[kGroupSize] = {};
    for (Index i = column; i < column + kGroupSize && i < depth; ++i)
      if (const Index input = order ? order[i] : i; input >= 0) gathered[i - column] = source[input];
    quantise_group(gathered, limit, *group);
  }
}

}  // namespace
}  // namespace foredraft
