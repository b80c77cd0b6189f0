// Runs the kernels of each Arm instruction set beside the portable ones, which have the same layouts and are tested
// against their PyTorch twins. Prints a line for each: its largest error, and whether a row is the same when alone.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "attention_plan.h"
#include "dispatch.h"

using namespace foredraft;
using Floats = std::vector<float>;

constexpr Index kRows = 67, kColumns = 8;

Floats normals(Index count, unsigned seed) {
  std::mt19937 generator(seed);
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

// Random panels, whose scales and plain weights are of one moderate size.
Floats product(const KernelTable& table, Format format, Index first, Index rows, int threads) {
  constexpr Index depth = 300, panels = 5, width = panels * kColumns / 2 - 1;
  std::mt19937 generator(0);
  std::vector<std::uint8_t> weights(panels * kColumns * column_bytes(format, depth));
  for (std::uint8_t& byte : weights) byte = generator();
  const Index header = is_quantised(format) ? layout_of(format).header_bytes() * kColumns : 1;
  const Index block = is_quantised(format) ? layout_of(format).block_bytes() * kColumns : 1;
  for (size_t i = 0; i < weights.size(); ++i)
    if (Index(i) % block < header)
      weights[i] = format == Format::kMxfp4 ? 120 + weights[i] % 8 : (weights[i] & 0x83) | 0x38;
  Floats input = normals(kRows * depth, 2), norm = normals(depth, 3), bias = normals(panels * kColumns, 4);
  Floats output(rows * width), normed(kRows * depth), converted(kRows * depth);
  const Multiply plain = format == Format::kFp32 ? table.fp32 : format == Format::kBf16 ? table.bf16 : table.fp16;
  const bool quantised = is_quantised(format);  // a norm's last bit could round an input the other way
  (quantised ? table.integers : plain)(
      {input.data() + first * depth, weights.data(), bias.data(), quantised ? nullptr : norm.data(), nullptr,
       {output.data(), width}, normed.data(), converted.data(), format, rows, depth, depth, width, panels,
       Index(weights.size()) / panels, 1e-6f, Epilogue::kGate},
      nullptr, threads);
  return output;
}

// Every row is stored, and those from `first` on attend, each to all before it and itself.
Floats attention(const KernelTable& table, Format format, Index first, Index rows, int threads) {
  constexpr Index size = 32, heads = 3, pages[] = {2, 0, 1};
  Floats qkv = normals(kRows * (heads + 2) * size, 1), rotation = normals(kRows * size, 2);
  Floats keys(3 * size * kPageSize), values(keys.size()), output(rows * heads * size);
  const CacheLayer cache = {keys.data(), values.data(), 1, size, size, format};
  std::vector<Index> slots;
  for (Index row = 0; row < kRows; ++row) slots.push_back(pages[row / kPageSize] * kPageSize + row % kPageSize);
  table.rotate_and_store({qkv.data(), rotation.data(), nullptr, nullptr, slots.data(), cache, kRows, heads, size, 0}, threads);
  std::vector<RowView> views;
  for (Index row = first; row < first + rows; ++row) views.push_back({pages, nullptr, 0, row + 1, 0});
  const AttentionPlan plan(views, {0, rows}, cache, heads, table.tile_rows, threads);
  const float sinks[heads] = {-1, 0, 2};
  Floats scratch(plan.num_floats());
  const float* queries = qkv.data() + first * (heads + 2) * size;
  table.attend(plan.arguments(queries, heads + 2, 0.2f, sinks, output.data(), scratch.data()), threads);
  return output;
}

template <class Kernel>
void compare(const char* isa, const char* name, Kernel kernel, Format format) {
  const KernelTable table = *table_for(isa);
  const Floats actual = kernel(table, format, 0, kRows, 3), expected = kernel(kPortable, format, 0, kRows, 1);
  float error = 0, largest = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const float difference = std::abs(actual[i] - expected[i]);
    error = difference <= error ? error : std::isnan(error) ? error : difference;
    largest = std::max(largest, std::abs(expected[i]));
  }
  Floats alone;
  Floats among;
  for (const Index row : {Index(0), Index(1), Index(33), kRows - 1}) {
    const Floats own = kernel(table, format, row, 1, 1);
    alone.insert(alone.end(), own.begin(), own.end());
    among.insert(among.end(), actual.begin() + row * own.size(), actual.begin() + (row + 1) * own.size());
  }
  std::printf("%s %s%d %g %d\n", isa, name, int(format), error / largest, alone == among);
}

int main() {
  for (const char* isa : {"neon", "neon-dotprod", "neon-i8mm"}) {
    if (!table_for(isa)) continue;
    for (int format = 0; format < kNumFormats; ++format)
      if (Format(format) != Format::kBf16Pairs && Format(format) != Format::kShorts)
        compare(isa, "product", product, Format(format));
    for (Format format : {Format::kFp32, Format::kBf16, Format::kFp16, Format::kInt8})
      compare(isa, "attention", attention, format);
  }
}
