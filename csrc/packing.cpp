// Moves a matrix's own bits into panels. Only bf16 that becomes 16-bit integers is rounded.
#include "packing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "fields.h"
#include "team.h"

namespace foredraft {
namespace {

using Target = Column<std::uint8_t>;
using Byte = std::uint8_t;

constexpr Index kRowsPerTask = 32;
constexpr Index kWeightsPerTurn = 256;  // of a row, before the next row's, so that the fields being written stay in L1

// Some bits of each code. Byte j of a run has those of codes j, j + run and so on, from its lowest bits up.
struct Plane {
  int at = 0, bits = 0, run = 0;
};

struct Source {
  Index block_bytes;
  Plane low, high = {};
  std::uint32_t flip = 0;  // turns the codes into the panel's
};

constexpr Source source_of(Format format) {
  const Layout layout = layout_of(format);
  switch (format) {
    case Format::kInt8: return {32, {0, 8, 32}};
    case Format::kMxfp4: return {16, {0, 4, 1}};
    case Format::kQ8_0: return {34, {2, 8, 32}};
    case Format::kQ4_0:
    case Format::kIq4Nl: return {18, {2, 4, 16}};
    case Format::kQ4_1: return {20, {4, 4, 16}};
    case Format::kQ5_0: return {22, {6, 4, 16}, {2, 1, 1}};
    case Format::kQ5_1: return {24, {8, 4, 16}, {4, 1, 1}};
    case Format::kQ4_K: return {144, {16, 4, 32}};
    case Format::kQ5_K: return {176, {48, 4, 32}, {16, 1, 32}};
    case Format::kQ6_K: return {210, {0, 4, 64}, {128, 2, 32}};
    case Format::kIq4Xs: return {136, {8, 4, 16}};
    // A panel's block is two of these.
    case Format::kWide: return {20, {0, 8, 16}, {}, 0x80808080};
    case Format::kWideMin: return {24, {0, 8, 16}, {}, 0x80808080};
    default: return {layout.block_bytes(), {0, layout.bits, 16}, {}, layout.bits == 8 ? 0x80808080 : 0};
  }
}

constexpr bool is_wide(Format format) { return format == Format::kWide || format == Format::kWideMin; }

// The plane's bits of four codes from `first` on, in a byte each.
[[gnu::always_inline]] inline std::uint32_t read_step(const Plane plane, const Byte* block, unsigned first) {
  const unsigned per_run = plane.run * 8 / plane.bits;
  const std::uint32_t mask = (1u << plane.bits) - 1;
  const auto byte_of = [&](unsigned code) { return block + plane.at + code / per_run * plane.run + code % plane.run; };
  const auto shift_of = [&](unsigned code) { return code % per_run / plane.run * plane.bits; };
  if (plane.run > 1) return read_number<std::uint32_t>(byte_of(first)) >> shift_of(first) & mask * 0x01010101u;
  std::uint32_t step = 0;
  for (unsigned i = 0; i < 4; ++i) step |= (*byte_of(first + i) >> shift_of(first + i) & mask) << 8 * i;
  return step;
}

// A wide format's second half is in `later`.
template <Format F>
void write_codes(const Byte* block, const Byte* later, unsigned group, Target& target) {
  constexpr Source source = source_of(F);
  constexpr int bits = layout_of(F).bits;
  std::uint32_t fields[bits] = {};
#pragma GCC unroll 8
  for (unsigned step = 0; step < kGroupSteps; ++step) {
    const unsigned first = group * kGroupSize + 4 * (is_wide(F) ? step % 4 : step);
    const std::uint32_t low = read_step(source.low, is_wide(F) && step >= 4 ? later : block, first) ^ source.flip;
    if constexpr (bits == 8) fields[step] = low;
    if constexpr (bits < 6) fields[step % 4] |= low << step / 4 * 4;
    if constexpr (bits == 5) fields[4] |= read_step(source.high, block, first) << step;
    if constexpr (bits == 6) {
      const std::uint32_t codes = low | read_step(source.high, block, first) << 4;
      if (step < 6) {
        fields[step] = codes;
        continue;
      }
      for (unsigned part = 0; part < 3; ++part) fields[3 * (step - 6) + part] |= codes << (6 - 2 * part) & 0xc0c0c0c0;
    }
  }
  for (int field = 0; field < bits; ++field) target.write(4 * field, fields + field, 4);
  target.skip(4 * bits);
}

template <Format F>
void write_header(const Byte* block, const Byte* later, const Byte* scale, Target& target) {
  constexpr Layout layout = layout_of(F);
  if constexpr (layout.header == Header::kBf16) {
    std::memcpy(target.bf16_field(0), scale, 2);
  } else if constexpr (layout.header == Header::kExponent) {
    *target.field(0, 1) = read_number<std::uint16_t>(scale) >> 7;
  } else if constexpr (F == Format::kQ6_K) {
    target.write(0, block + 208, 2);
    for (Index i = 0; i < 16; ++i) *target.field(2 + i, 1) = block[192 + i];
  } else if constexpr (F == Format::kIq4Xs) {
    target.write(0, block, 2);
    for (Index i = 0; i < 8; ++i)
      *target.field(2 + i, 1) = ((block[4 + i / 2] >> i % 2 * 4 & 15) | (block[2 + i / 4] >> i % 4 * 2 & 3) << 4) - 32;
  } else if constexpr (layout.header == Header::kZeroPoint) {
    target.write(0, block + layout.groups * layout.code_bytes(), 4);
    target.write(4, block + layout.groups * layout.code_bytes() + 4, 1);
  } else if constexpr (is_wide(F)) {
    for (Index at = 0; at < layout.header_bytes(); at += 4)
      target.write(at, (at % 8 ? later : block) + 16 + at / 8 * 4, 4);
  } else {  // the source's own header, which begins with one or two fp16 numbers
    for (Index at = 0; at < layout.header_bytes(); at += at < 4 ? 2 : 4) target.write(at, block + at, at < 4 ? 2 : 4);
  }
  target.skip(layout.header_bytes());
}

// The scale is a power of two, so all but the weights far below the span's usual size keep every bit.
void write_span(const Byte* weights, Index count, Target target) {
  static_assert(kSpanSize == kWeightsPerTurn);
  float numbers[kSpanSize] = {};
  for (Index i = 0; i < count; ++i) numbers[i] = from_bf16(weights + 2 * i);
  double squares[8] = {};
  for (Index first = 0; first < kSpanSize; first += 8)
    for (Index i = 0; i < 8; ++i) squares[i] += double(numbers[first + i]) * numbers[first + i];
  const double length = std::sqrt(std::accumulate(squares, squares + 8, 0.0));
  const bool finite = std::isfinite(length);
  const int exponent = finite && length > 0 ? std::max(std::ilogb(length / kSpanLength) + 1, -126) : 0;
  const float scale = finite ? std::ldexp(1.0f, exponent) : NAN, inverse = std::ldexp(1.0f, -exponent);
  std::uint16_t shorts[kSpanSize];
  for (Index i = 0; i < kSpanSize; ++i) {  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    const float rounded = numbers[i] * inverse + 12582912.0f;
    shorts[i] = read_number<std::uint32_t>(reinterpret_cast<const Byte*>(&rounded));
  }
  target.write(0, &scale, 4);
  for (Index i = 0; i < count; i += 2) target.write(4 + 2 * i, shorts + i, 4);
}

// Writes the row's weights from `begin`, where the target is, up to `end`.
template <Format F>
void pack_part(const Byte* row, const Byte* scales, Index begin, Index end, Target target) {
  if constexpr (is_quantised(F)) {
    constexpr Index size = layout_of(F).groups * kGroupSize, bytes = source_of(F).block_bytes;
    constexpr Byte nothing[bytes] = {};
    for (Index first = begin; first < end; first += size) {
      const Byte* block = row + first / size * bytes * (is_wide(F) ? 2 : 1);
      const Byte* later = is_wide(F) && first + size / 2 < end ? block + bytes : nothing;
      write_header<F>(block, later, has_scales_apart(F) ? scales + first / size * 2 : nullptr, target);
      for (Index group = 0; group < layout_of(F).groups; ++group) write_codes<F>(block, later, group, target);
    }
  } else if constexpr (F == Format::kShorts) {
    write_span(row + 2 * begin, end - begin, target);
  } else if constexpr (F == Format::kBf16Pairs) {
    for (Index i = begin; i + 1 < end; i += 2) target.write(2 * (i - begin), row + 2 * i, 4);
    if (end % 2) {
      const std::uint32_t last = read_number<std::uint16_t>(row + 2 * (end - 1));
      target.write(2 * (end - 1 - begin), &last, 4);
    }
  } else {
    constexpr Index size = column_bytes(F, 1);
    for (Index i = begin; i < end; ++i, target.skip(size))
      std::memcpy(F == Format::kBf16 ? target.bf16_field(0) : target.field(0, size), row + size * i, size);
  }
}

template <Format F = Format::kFp32>
auto packer_of(Format format) {
  if constexpr (int(F) + 1 < kNumFormats)
    if (format != F) return packer_of<static_cast<Format>(int(F) + 1)>(format);
  return &pack_part<F>;
}

}  // namespace

Index source_bytes(Format format, Index depth) {
  if (!is_quantised(format)) return depth * (format == Format::kFp32 ? 4 : 2);
  const Index size = is_wide(format) ? kGroupSize / 2 : layout_of(format).groups * kGroupSize;
  return (depth + size - 1) / size * source_of(format).block_bytes;
}

void pack(const PackingArgs& args, int threads) {
  const auto packer = packer_of(args.format);
  const Index row_bytes = source_bytes(args.format, args.depth), groups = (args.depth + kGroupSize - 1) / kGroupSize;
  const Index turn_bytes = column_bytes(args.format, kWeightsPerTurn);
  for_each_in_runs((args.rows + kRowsPerTask - 1) / kRowsPerTask, threads, [&](Index task, Index) {
    for (Index begin = 0; begin < args.depth; begin += kWeightsPerTurn) {
      for (Index row = task * kRowsPerTask; row < std::min(args.rows, (task + 1) * kRowsPerTask); ++row) {
        const Index column = args.first_column + row + (args.gated ? row / args.lanes * args.lanes : 0);
        Target target(args.panels, args.format, args.lanes, args.depth, column);
        target.skip(begin / kWeightsPerTurn * turn_bytes);
        packer(args.values + row * row_bytes, args.scales ? args.scales + row * groups * 2 : nullptr, begin,
               std::min(args.depth, begin + kWeightsPerTurn), target);
      }
    }
  });
}

}  // namespace foredraft
