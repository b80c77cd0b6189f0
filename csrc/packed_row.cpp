// A row of a packed matrix as floats, for an embedding table.
#include <algorithm>
#include <cmath>

#include "fields.h"
#include "packing.h"

namespace foredraft {
namespace {

using Stored = Column<const std::uint8_t>;

float from_fp16(std::uint32_t bits) {
  const std::uint32_t size = bits & 0x7fff;
  const float number = size < 0x400 ? size * 0x1p-24f : from_bits((size << 13) + ((size < 0x7c00 ? 112 : 224) << 23));
  return bits & 0x8000 ? -number : number;
}

// A weight is scale * (its whole number - zero) - minimum.
struct Grid {
  float scale, minimum = 0;
  int zero = 0;
};

// Parts are counted through the block.
Grid grid_of(const Layout& layout, const Stored& header, Index part) {
  const auto fp16 = [&](Index before) { return from_fp16(header.read<std::uint16_t>(before)); };
  switch (layout.header) {
    case Header::kBf16: return {from_bf16(header.bf16_field(0))};
    case Header::kExponent: return {std::ldexp(1.0f, header.read<std::uint8_t>(0) - 128)};
    case Header::kFp16: return {fp16(0)};
    case Header::kFp16Offset: return {fp16(0), -fp16(2)};
    case Header::kSixBitSteps: {
      const int scale = header.field(4, 4)[part % 4], minimum = header.field(8, 4)[part % 4];
      const int nibbles = header.field(12, 4)[part % 4];
      if (part < 4) return {fp16(0) * (scale & 63), fp16(2) * (minimum & 63)};
      return {fp16(0) * ((nibbles & 15) | scale >> 6 << 4), fp16(2) * (nibbles >> 4 | minimum >> 6 << 4)};
    }
    case Header::kByteSteps: return {fp16(0) * header.read<std::int8_t>(2 + part)};
    case Header::kZeroPoint:
      return {header.read<float>(0), 0, header.read<std::uint8_t>(4) - (layout.bits == 8 ? 128 : 0)};
    case Header::kFp32: return {header.read<float>(4 * part)};
    case Header::kFp32Minima: return {header.read<float>(4 * part), header.read<float>(8 + 4 * part)};
  }
  return {0};
}

int whole_number(const Layout& layout, const Stored& codes, Index index) {
  const Index step = index / 4;
  const auto byte = [&](Index field) { return codes.field(4 * field, 4)[index % 4]; };
  const auto tops = [&](Index first) { return byte(first) >> 6 | byte(first + 1) >> 6 << 2 | byte(first + 2) >> 6 << 4; };
  if (layout.bits == 8) return std::int8_t(byte(step));
  int code = byte(step % 4) >> step / 4 * 4 & 15;
  if (layout.bits == 5) code |= (byte(4) >> step & 1) << 4;
  if (layout.bits == 6) code = step < 6 ? byte(step) & 63 : tops(3 * (step - 6));
  if (layout.levels == Levels::kEven) return code - layout.centre();
  return (layout.levels == Levels::kIq4 ? kIq4Levels : kMxfp4Levels)[code];
}

void unpack_blocks(const Layout& layout, Stored stored, Index depth, float* output) {
  const Index part_size = kGroupSize / layout.parts;
  for (Index first = 0; first < depth;) {
    const Stored header = stored;
    stored.skip(layout.header_bytes());
    for (Index part = 0; part < layout.groups * layout.parts && first < depth; ++part, first += part_size) {
      const Grid grid = grid_of(layout, header, part);
      for (Index i = first; i < std::min(depth, first + part_size); ++i)
        output[i] = float(whole_number(layout, stored, i % kGroupSize) - grid.zero) * grid.scale - grid.minimum;
      if ((part + 1) % layout.parts == 0) stored.skip(layout.code_bytes());
    }
  }
}

float from_span(Stored stored, Index index) {
  stored.skip(column_bytes(Format::kShorts, index / kSpanSize * kSpanSize));
  const std::uint8_t* pair = stored.field(4 + index % kSpanSize / 2 * 4, 4);
  return stored.read<float>(0) * read_number<std::int16_t>(pair + index % 2 * 2);
}

}  // namespace

void unpack_column(const std::uint8_t* panels, Format format, Index lanes, Index depth, Index column, float* output) {
  const Stored stored(panels, format, lanes, depth, column);
  if (is_quantised(format)) return unpack_blocks(layout_of(format), stored, depth, output);
  for (Index i = 0; i < depth; ++i) {
    if (format == Format::kFp32) output[i] = stored.read<float>(4 * i);
    if (format == Format::kFp16) output[i] = from_fp16(stored.read<std::uint16_t>(2 * i));
    if (format == Format::kBf16) output[i] = from_bf16(stored.bf16_field(2 * i));
    if (format == Format::kBf16Pairs) output[i] = from_bf16(stored.field(i / 2 * 4, 4) + i % 2 * 2);
    if (format == Format::kShorts) output[i] = from_span(stored, i);
  }
}

}  // namespace foredraft
