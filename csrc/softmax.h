// A softmax that takes its scores a block at a time, and whose parts can be joined.
#pragma once

#include "vector.h"

namespace foredraft {
namespace {

constexpr float kLog2E = 1.44269504f;  // scores are kept as powers of two
constexpr float kLeastExponent = -80;  // a smaller weight is zero, lest its products be subnormal and slow

// 2^x for x up to zero, within 2e-7.
inline Vec power_of_two(Vec x) {
  const Vec rounder = splat(12582912.0f + 127);  // adding it leaves the nearest integer's exponent in the low bits
  const Vec shifted = x + rounder, rest = x - (shifted - rounder);
  constexpr float fitted[] = {9.67154102e-3f, 5.55073374e-2f, 2.40222421e-1f, 6.93146978e-1f, 1.0f};
  Vec series = splat(1.32647272e-3f);
  for (float coefficient : fitted) series = multiply_add(series, rest, splat(coefficient));
  return x < kLeastExponent ? Vec{} : series * (Vec)((Bits)shifted << 23);
}

inline Vec higher(Vec a, Vec b) { return a > b ? a : b; }

// In every lane. Floats are in the order of their bits once those of the negative ones are turned over.
inline Vec highest(Vec numbers) {
  const auto turned = [](Ints bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
  return (Vec)turned(largest_lane(turned((Ints)numbers)) + Ints{});
}

// What a query has gathered from some of its entries. A weight is 2 ^ (score - peak).
class Gathered {
 public:
  Gathered(float* memory, Index width) : sums(memory), width_(width) {}

  void clear() const {
    for (Index i = 0; i < width_ + kLanes; i += kLanes) store(sums + i, Vec{});
    store(peak(), splat(-__FLT_MAX__));
  }

  // Replaces scores by their weights, whose values the caller adds. Overwrites up to kPanel floats past the end.
  template <class Arithmetic>
  void weigh(float* scores, Index count) const {
    store_pair<float>(scores + count, {splat(-__builtin_inff()), splat(-__builtin_inff())});
    Vec most = load(peak());
    for (Index i = 0; i < count; i += kPanel) most = higher(higher(load(scores + i), load(scores + i + kLanes)), most);
    most = highest(most);
    raise_peak(most);
    Vec total = load(totals());
    for (Index i = 0; i < count; i += kLanes) {
      const Vec weights = Arithmetic::weight_of(load(scores + i) - most);
      store(scores + i, weights);
      total += weights;
    }
    store(totals(), total);
  }

  void add(const Gathered& later) const {
    raise_peak(load(later.peak()));
    const Vec factor = power_of_two(load(later.peak()) - load(peak()));
    for (Index i = 0; i < width_ + kLanes; i += kLanes)
      store(sums + i, multiply_add(load(later.sums + i), factor, load(sums + i)));
  }

  // Of all weights and the sink's, whose score is minus infinity for none.
  float total_with(float sink) const {
    raise_peak(splat(sink));
    return sum_lanes(load(totals())) + power_of_two(sink - load(peak()))[0];
  }

  float* const sums;  // of weights times values: [width], in lane order

 private:
  float* totals() const { return sums + width_; }  // of weights, by lane
  float* peak() const { return totals() + kLanes; }

  void raise_peak(Vec score) const {
    if (!(score[0] > *peak())) return;
    const Vec factor = power_of_two(load(peak()) - score);
    for (Index i = 0; i < width_ + kLanes; i += kLanes) store(sums + i, load(sums + i) * factor);
    store(peak(), score);
  }

  const Index width_;
};

}  // namespace
}  // namespace foredraft
