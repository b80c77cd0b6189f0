// A product of two fp32 matrices in 16-bit integers, on the including file's `dot_shorts`.
//
// Each row of the left and each column of the right, a line, is scaled to the length kLineLength and rounded. No sum
// of products can then exceed the square of that length, so one 32-bit sum takes a whole line without rescaling.
#pragma once

#include "bytes.h"
#include "vector.h"

namespace foredraft {
namespace {

constexpr Index kBlockLines = kBlockVectors * kLanes;
constexpr Index kPairedDepth = 2 * kLanes;
constexpr float kLineLength = 32000;
constexpr float kShortestLine = 1e-15f;  // the squares of a shorter one underflow, and it counts as zero
constexpr Index kStepsAtOnce = 64;       // of two blocks, which stay near the core while all their tiles are summed
// The tiles share the fetching of the right block's next steps.
constexpr Index kFetchedByTile = kStepsAtOnce * kTileRows * kPanel * Index(sizeof(std::uint32_t)) / kBlockLines;

static_assert(kBlockLines % kTileRows == 0 && kBlockLines % kPanel == 0);

// Each lane of `sums`, plus the products of its two 16-bit numbers in `left` with those in `right`.
inline Bits dot_shorts(Bits sums, Bits left, Bits right);

inline Bits load_bits(const std::uint32_t* source) {
  Bits bits;
  __builtin_memcpy(&bits, source, sizeof bits);
  return bits;
}

inline void store_bits(std::uint32_t* target, Bits bits) { __builtin_memcpy(target, &bits, sizeof bits); }

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
inline Bits rounded_pairs(Vec low, Vec high, Vec factor) {
  const Vec rounder = splat(12582912.0f);
  return ((Bits)multiply_add(low, factor, rounder) & 0xffffu) | (Bits)multiply_add(high, factor, rounder) << 16;
}

// A line that is not finite gets a scale that spoils its sums.
inline void choose_scale(float sum_of_squares, float& scale, float& factor) {
  const float length = __builtin_sqrtf(sum_of_squares);
  scale = length / kLineLength;
  factor = length > kShortestLine ? kLineLength / length : 0;
}

inline void round_along(const float* source, Index lines, Index depth, std::uint32_t* pairs, float* scales) {
  float factors[kBlockLines];
  for (Index line = 0; line < lines; ++line) {
    Vec squares[2] = {};
    for (Index k = 0; k < depth; k += kPairedDepth)
      for (Index half = 0; half < 2; ++half) {
        const Vec values = load(source + line * depth + smaller(k + half * kLanes, depth), depth - k - half * kLanes);
        squares[half] = multiply_add(values, values, squares[half]);
      }
    choose_scale(sum_lanes(squares[0] + squares[1]), scales[line], factors[line]);
  }
  for (Index k = 0; k < depth; k += kPairedDepth, pairs += kLanes * kBlockLines)
    for (Index line = 0; line < kBlockLines; ++line) {
      Bits bits = {};
      if (line < lines) {
        const float* own = source + line * depth;
        bits = rounded_pairs(load(own + k, depth - k), load(own + smaller(k + kLanes, depth), depth - k - kLanes),
                             splat(factors[line]));
      }
      for (Index step = 0; step < kLanes; ++step) pairs[step * kBlockLines + line] = bits[step];
    }
}

inline void round_across(const float* source, Index lines, Index stride, Index depth, std::uint32_t* pairs,
                         float* scales) {
  constexpr Index rows_ahead = 24;
  const auto read = [&](Index k, Index vector) __attribute__((always_inline)) {
    return k < depth && vector * kLanes < lines ? load(source + k * stride + vector * kLanes, lines - vector * kLanes)
                                                : Vec{};
  };
  Vec squares[kBlockVectors] = {};
  for (Index k = 0; k < depth; ++k)
#pragma GCC unroll 8
    for (Index vector = 0; vector < kBlockVectors; ++vector) {
      prefetch(source, ((k + rows_ahead) * stride + (vector + 1) * kLanes - 1) * Index(sizeof(float)));
      const Vec values = read(k, vector);
      squares[vector] = multiply_add(values, values, squares[vector]);
    }
  float factors[kBlockLines];
  for (Index line = 0; line < kBlockLines; ++line)
    choose_scale(squares[line / kLanes][line % kLanes], scales[line], factors[line]);
  for (Index first = 0; first < depth; first += kPairedDepth)
    for (Index k = first; k < first + kLanes; ++k)
#pragma GCC unroll 8
      for (Index vector = 0; vector < kBlockVectors; ++vector, pairs += kLanes)
        store_bits(pairs, rounded_pairs(read(k, vector), read(k + kLanes, vector), load(factors + vector * kLanes)));
}

inline void round_block(const RoundedOperand& operand, Index block, Index depth) {
  const Index first = block * kBlockLines, lines = smaller(kBlockLines, operand.lines - first);
  std::uint32_t* pairs = operand.pairs + first * paired_steps(depth, kLanes);
  float* scales = operand.scales + first;
  if (operand.transposed) return round_across(operand.values + first, lines, operand.lines, depth, pairs, scales);
  round_along(operand.values + first * depth, lines, depth, pairs, scales);
}

// Inlined, its sums would not stay in registers.
__attribute__((noinline)) void add_tile(const std::uint32_t* left, const std::uint32_t* right, Index steps,
                                        std::uint32_t* totals) {
  const auto total = [&](Index i) { return totals + i / 2 * kBlockLines + i % 2 * kLanes; };
  Bits sums[kTileRows][2];
#pragma GCC unroll 24
  for (Index i = 0; i < 2 * kTileRows; ++i) sums[i / 2][i % 2] = load_bits(total(i));
  for (Index step = 0; step < steps; ++step, left += kBlockLines, right += kBlockLines) {
    const Bits first = load_bits(right), second = load_bits(right + kLanes);
#pragma GCC unroll 12
    for (Index row = 0; row < kTileRows; ++row) {
      const Bits pair = left[row] + Bits{};
      sums[row][0] = dot_shorts(sums[row][0], pair, first);
      sums[row][1] = dot_shorts(sums[row][1], pair, second);
    }
  }
#pragma GCC unroll 24
  for (Index i = 0; i < 2 * kTileRows; ++i) store_bits(total(i), sums[i / 2][i % 2]);
}

inline void multiply_blocks(const RoundedArgs& args, Index first_row, Index first_column) {
  const Index steps = paired_steps(args.depth, kLanes), width = args.right.lines;
  const Index rows = smaller(kBlockLines, args.left.lines - first_row);
  const Index columns = smaller(kBlockLines, width - first_column);
  alignas(kCacheLine) std::uint32_t totals[kBlockLines][kBlockLines] = {};
  for (Index step = 0; step < steps; step += kStepsAtOnce) {
    const std::uint32_t* left = args.left.pairs + first_row * steps + step * kBlockLines;
    const std::uint32_t* right = args.right.pairs + first_column * steps + step * kBlockLines;
    const Index count = smaller(kStepsAtOnce, steps - step), bytes = count * kBlockLines * Index(sizeof *right);
    Index fetched = 0;
    for (Index column = 0; column < columns; column += kPanel)
      for (Index row = 0; row < rows; row += kTileRows) {
        for (const Index end = fetched + kFetchedByTile; fetched < end; fetched += kCacheLine)
          prefetch(right, bytes + fetched);
        add_tile(left + row, right + column, count, &totals[row][column]);
      }
  }
  for (Index row = 0; row < rows; ++row)
    for (Index column = 0; column < columns; column += kLanes) {
      const Vec sums = __builtin_convertvector((Ints)load_bits(&totals[row][column]), Vec);
      const Vec scales = load(args.right.scales + first_column + column, columns - column);
      store(args.output + (first_row + row) * width + first_column + column,
            sums * scales * args.left.scales[first_row + row], columns - column);
    }
}

void rounded_product(const RoundedArgs& args, int threads) {
  const Index left_blocks = divide_up(args.left.lines, kBlockLines);
  const Index right_blocks = divide_up(args.right.lines, kBlockLines);
  // Neighbouring tasks share their left block, but every thread needs some tasks.
  const Index tasks = left_blocks * right_blocks, chunk = larger(1, smaller(8, tasks / (4 * threads)));
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static) nowait
    for (Index block = 0; block < left_blocks; ++block) round_block(args.left, block, args.depth);
#pragma omp for schedule(static)
    for (Index block = 0; block < right_blocks; ++block) round_block(args.right, block, args.depth);
#pragma omp for schedule(dynamic, chunk) nowait
    for (Index task = 0; task < tasks; ++task)
      multiply_blocks(args, task / right_blocks * kBlockLines, task % right_blocks * kBlockLines);
  }
}

}  // namespace
}  // namespace foredraft
