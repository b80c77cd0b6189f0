// A group of weights times a group of inputs, four bytes to a lane, on the including file's `dot`.
#pragma once

#include "kernels.h"

namespace foredraft {
namespace {

using Ints = std::int32_t __attribute__((vector_size(sizeof(Vec))));
using Bytes = std::int8_t __attribute__((vector_size(sizeof(Vec))));

using GroupWeights = Bytes[kGroupSteps][2];

// The ways to multiply bytes. The including file names its best as `kDots`.
enum class Dots {
  kSigned,    // signed weights, into 32 bits
  kUnsigned,  // unsigned weights, into 32 bits
  kNarrow,    // small unsigned weights, into two sums of 16 bits that may wrap around; other weights are kSigned
};

// Each lane of `sums`, plus the products of its four weights with its four inputs.
template <Dots>
inline Ints dot(Ints sums, Bytes weights, Bytes inputs);

// A lane's sum in 32 bits.
template <Dots>
inline Ints total_of(Ints sums) {
  return sums;
}

// The table's byte for each code from 0 to 15. The table repeats every 16 bytes.
inline Bytes look_up(Bytes table, Bytes codes);

// A signed byte for each lane.
inline Ints load_bytes(const void* source);

// Each lane's lowest byte.
inline void store_bytes(std::int8_t* target, Ints lanes);

inline std::int32_t largest_lane(Ints lanes);

// The four inputs of a step, in every lane.
inline Bytes step_of(const std::int8_t* values, Index step) {
  std::int32_t four;
  __builtin_memcpy(&four, values + 4 * step, sizeof four);
  return (Bytes)(four + Ints{});
}

inline Bytes step_of(const InputGroup& input, Index step) { return step_of(input.values, step); }

// Adds some steps of a group to the sums of each row and half of the panel.
template <Dots Kind, int Rows>
inline __attribute__((always_inline)) void add_dots(const GroupWeights& weights, const InputGroup* inputs, Index first,
                                                    Index steps, Ints (&sums)[Rows][2]) {
#pragma GCC unroll 8
  for (Index step = first; step < first + steps; ++step) {
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const Bytes values = step_of(inputs[row], step);
      sums[row][0] = dot<Kind>(sums[row][0], weights[step][0], values);
      sums[row][1] = dot<Kind>(sums[row][1], weights[step][1], values);
    }
  }
}

}  // namespace
}  // namespace foredraft
