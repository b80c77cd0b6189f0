// bf16 weights in 16-bit integers, which gives two products to a lane where bf16 has no dot product of its own.
//
// A span of a column, and of an input row, is scaled to a bounded length and rounded. A sum of their products cannot
// exceed the product of the lengths, which fits in 32 bits. That is finer than rounding the inputs to bf16.
#pragma once

#include "float_product.h"
#include "rounded_product.h"

namespace foredraft {
namespace {

constexpr float kInputLength = 65000;
static_assert((kInputLength + 16) * (kSpanLength + 16) < 0x1p31f);  // rounding adds at most 8 to a length

// Two neighbouring weights of a column. To the tile they are one float, and so are two inputs and each sum.
struct ShortPair {
  std::int16_t weights[2];
};

inline Pair load_pair(const ShortPair* source) { return load_pair(reinterpret_cast<const float*>(source)); }

template <>
inline Vec add_products<ShortPair>(Vec inputs, Vec weights, Vec sums) {
  sums = (Vec)dot_shorts((Bits)sums, (Bits)inputs, (Bits)weights);
  asm("" : "+v"(sums));  // or GCC carries each sum through the loop in both types, and runs out of registers
  return sums;
}

// Writes the span's scale, and then its pairs.
inline void round_span(const float* source, Index count, float* target) {
  Ints most = {};  // magnitudes order as their bits do, and a NaN comes out on top
  for (Index i = 0; i < count; i += kLanes) {
    const Ints bits = (Ints)load(source + i, count - i) & 0x7fffffff;
    most = bits > most ? bits : most;
  }
  const float largest = ((Vec)(largest_lane(most) + Ints{}))[0];
  const float inverse = largest > 1e-30f ? 1 / largest : 0;
  Vec squares = {};
  for (Index i = 0; i < count; i += kLanes) {
    const Vec shares = load(source + i, count - i) * inverse;
    squares = multiply_add(shares, shares, squares);
  }
  const float allowed = kInputLength / __builtin_sqrtf(sum_lanes(squares));
  const float steps = allowed < 32767 ? allowed : 32767;
  target[0] = largest / steps;
  using Shorts = std::uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));
  for (Index i = 0; i < count; i += kLanes) {  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    const Vec rounded = multiply_add(load(source + i, count - i) * inverse, splat(steps), splat(12582912.0f));
    const Shorts shorts = __builtin_convertvector((Bits)rounded, Shorts);
    __builtin_memcpy(target + 1 + i / 2, &shorts, sizeof shorts);
  }
}

// A converted row lies as a column of the weights does.
struct ShortProduct {
  static constexpr bool kConverts = true;
  static constexpr bool kHasLoneRow = kStreams > 1;
  static constexpr Index kRows = kTileRows;
  static constexpr Index kRowsInTurn = 4 * kTileRows;  // that meet a span of a panel while it is in L1
  static constexpr Index kGroupFloats = 1 + kGroupSize / 2;
  static_assert(kGroupFloats <= kConvertedFloats);
  static constexpr Index kSpanFields = 1 + kSpanSize / 2;
  static constexpr Index kSpanBytes = kSpanFields * kStepBytes<ShortPair>;

  static Index row_floats(Index depth) { return divide_up(depth, kGroupSize) * kGroupFloats; }
  static Index row_bytes(Index depth) { return row_floats(depth) * Index(sizeof(float)); }
  static Index steps_from(Index begin, Index depth) { return divide_up(smaller(kSpanSize, depth - begin), 2); }

  static void convert(const LinearArgs& args, Index row, Index, const float* source) {
    float* target = static_cast<float*>(args.converted) + row * row_floats(args.depth);
    for (Index begin = 0; begin < args.depth; begin += kSpanSize, target += kSpanFields)
      round_span(source + begin, smaller(kSpanSize, args.depth - begin), target);
  }

  static void add_span(Pair products, const char* span, float input_scale, Pair& sums) {
    const Pair scales = load_pair(reinterpret_cast<const float*>(span));
    const auto scaled = [&](Vec whole, Vec scale, Vec sum) {
      return multiply_add(__builtin_convertvector((Ints)whole, Vec) * scale, splat(input_scale), sum);
    };
    sums = {scaled(products.first, scales.first, sums.first), scaled(products.second, scales.second, sums.second)};
  }

  static void add_rows(const float* input, const char* span, Index rows, Index depth, Pair* sums) {
    const Index stride = row_floats(depth), tiles = divide_up(rows, kTileRows);
    for (Index begin = 0; begin < depth; begin += kSpanSize, input += kSpanFields, span += kSpanBytes) {
      const Index steps = steps_from(begin, depth), step_bytes = kStepBytes<ShortPair>;
      // The tiles share the fetching of as many bytes as this span has, a whole span ahead.
      for (Index line = 0; line < step_bytes; line += kCacheLine) prefetch(span, kSpanBytes + line);
      for (Index tile = 0; tile < tiles; ++tile) {
        const Index first = rows * tile / tiles, count = rows * (tile + 1) / tiles - first;
        const auto ahead = reinterpret_cast<std::uintptr_t>(span) + kSpanBytes + step_bytes * (1 + steps * tile / tiles);
        const Segment<ShortPair> pairs = {reinterpret_cast<const ShortPair*>(span + step_bytes), kPanel, steps,
                                          {reinterpret_cast<const void*>(ahead), divide_up(kCacheLine, tiles)}};
        Pair products[kTileRows];
        const float* const own = input + first * stride;
        accumulate<ShortPair>(count, {own + 1, stride, &pairs, 1, reinterpret_cast<float*>(products), kPanel});
        for (Index row = 0; row < count; ++row) add_span(products[row], span, own[row * stride], sums[first + row]);
      }
    }
  }

  static void multiply(const LinearArgs& args, const void* input, const char* weights, Index first_row, Index rows,
                       Index panel) {
    for (Index begin = first_row, count; begin < first_row + rows; begin += count) {
      count = smaller(kRowsInTurn, first_row + rows - begin);
      Pair sums[kRowsInTurn];
      for (Index row = 0; row < count; ++row) sums[row] = Pair{};
      add_rows(static_cast<const float*>(input) + begin * row_floats(args.depth), weights, count, args.depth, sums);
      for (Index row = 0; row < count; ++row) finish_row(args, begin + row, panel, sums[row]);
    }
  }

  static void multiply_row(const LinearArgs& args, const void* input, const char* span, Index row, Index panel,
                           Index spacing) {
    const float* values = static_cast<const float*>(input) + row * row_floats(args.depth);
    const Index apart = spacing * args.panel_bytes;
    Pair sums[kStreams] = {};
    for (Index begin = 0; begin < args.depth; begin += kSpanSize, values += kSpanFields, span += kSpanBytes) {
      Pair products[kStreams] = {};
      add_streams<ShortPair>(values + 1, span + kStepBytes<ShortPair>, steps_from(begin, args.depth), apart, products);
      for (Index stream = 0; stream < kStreams; ++stream)
        add_span(products[stream], span + stream * apart, values[0], sums[stream]);
    }
    for (Index stream = 0; stream < kStreams; ++stream) finish_row(args, row, panel + stream * spacing, sums[stream]);
  }
};

}  // namespace
}  // namespace foredraft
