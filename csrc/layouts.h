// How the weights of each format lie in a panel.
//
// A panel holds 2 * lanes rows of a matrix, which are its columns. It is a sequence of fields, and a field has the same
// 1, 2 or 4 bytes of every column side by side, so that a vector reads one for each lane. The exception is bf16 that is
// to be widened, where the panel's two halves take turns.
//
// bf16 may also be kept as 16-bit integers, in spans: an fp32 scale, and then fields of two neighbouring weights.
//
// A quantised panel is a sequence of blocks: a header, then the codes of each group of 32 weights. A weight stands for
// scale * (code - centre) - minimum, or has one of 16 levels in the place of code - centre. Codes lie in fields of 4
// bytes, whose bytes are four neighbouring weights, a step:
//   8 bits   a field for each step, of signed bytes
//   4 bits   four fields, with steps 0 to 3 in their low nibbles and steps 4 to 7 in their high ones
//   5 bits   one more field, with step s in bit s
//   6 bits   six fields, with steps 0 to 5 in their low six bits. The top two bits of three fields make step 6 or 7,
//            from its lowest bits up.
#pragma once

#include <cstdint>

namespace foredraft {

using Index = std::int64_t;

constexpr Index kGroupSize = 32;  // weights that are summed in whole numbers, and inputs that share a scale
constexpr Index kGroupSteps = kGroupSize / 4;
constexpr Index kSpanSize = 256;      // 16-bit integers that share a scale
constexpr float kSpanLength = 32767;  // the most that a span of weights has, as a vector

// clang-format off
enum class Format {
  kFp32, kBf16, kBf16Pairs, kFp16, kShorts,
  kInt8, kMxfp4,
  kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K, kIq4Nl, kIq4Xs,
  kU4G32, kU4G64, kU4G128, kU8G32, kU8G64, kU8G128, kWide, kWideMin,
};
// clang-format on
constexpr int kNumFormats = static_cast<int>(Format::kWideMin) + 1;

// The fields of a block's header.
enum class Header {
  kBf16,         // a scale
  kExponent,     // a byte e, for a scale of 2 ^ (e - 128)
  kFp16,         // a scale
  kFp16Offset,   // a scale, and the negative of a minimum
  kSixBitSteps,  // fp16 factors of the scales and of the minima, then GGUF's 12 bytes of their steps in three fields
  kByteSteps,    // an fp16 factor, then a signed byte for each scale
  kZeroPoint,    // an fp32 scale, and a byte: the code that stands for zero
  kFp32,         // a scale for each half of the group
  kFp32Minima,   // the same, then a minimum for each half
};

enum class Levels { kEven, kIq4, kMxfp4 };

constexpr std::int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
// Twice what each code stands for, which makes whole numbers of them.
constexpr std::int8_t kMxfp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Its functions are always inlined: the linker would otherwise pick one instruction set's copy for all.
struct Layout {
  int bits;
  Header header;
  Index groups = 1;  // in a block
  Index parts = 1;   // of a group, each with a scale of its own
  Levels levels = Levels::kEven;

  [[gnu::always_inline]] constexpr bool has_minima() const {
    return header == Header::kFp16Offset || header == Header::kSixBitSteps || header == Header::kZeroPoint ||
           header == Header::kFp32Minima;
  }

  [[gnu::always_inline]] constexpr bool fills_byte() const { return bits == 8 || levels == Levels::kIq4; }

  [[gnu::always_inline]] constexpr int centre() const {
    return bits == 8 || has_minima() || levels != Levels::kEven ? 0 : 1 << (bits - 1);
  }

  // These sizes are one column's.
  [[gnu::always_inline]] constexpr Index header_bytes() const {
    switch (header) {
      case Header::kExponent: return 1;
      case Header::kBf16:
      case Header::kFp16: return 2;
      case Header::kFp16Offset: return 4;
      case Header::kSixBitSteps: return 16;
      case Header::kByteSteps: return 2 + groups * parts;
      case Header::kZeroPoint: return 5;
      case Header::kFp32: return 8;
      case Header::kFp32Minima: return 16;
    }
    return 0;
  }
  [[gnu::always_inline]] constexpr Index code_bytes() const { return kGroupSize * bits / 8; }
  [[gnu::always_inline]] constexpr Index block_bytes() const { return header_bytes() + groups * code_bytes(); }
};

[[gnu::always_inline]] constexpr bool is_quantised(Format format) { return format >= Format::kInt8; }

// Of a quantised format.
[[gnu::always_inline]] constexpr Layout layout_of(Format format) {
  switch (format) {
    case Format::kMxfp4: return {4, Header::kExponent, 1, 1, Levels::kMxfp4};
    case Format::kQ8_0: return {8, Header::kFp16};
    case Format::kQ4_0: return {4, Header::kFp16};
    case Format::kQ4_1: return {4, Header::kFp16Offset};
    case Format::kQ5_0: return {5, Header::kFp16};
    case Format::kQ5_1: return {5, Header::kFp16Offset};
    case Format::kQ4_K: return {4, Header::kSixBitSteps, 8};
    case Format::kQ5_K: return {5, Header::kSixBitSteps, 8};
    case Format::kQ6_K: return {6, Header::kByteSteps, 8, 2};
    case Format::kIq4Nl: return {4, Header::kFp16, 1, 1, Levels::kIq4};
    case Format::kIq4Xs: return {4, Header::kByteSteps, 8, 1, Levels::kIq4};
    case Format::kU4G32: return {4, Header::kZeroPoint, 1};
    case Format::kU4G64: return {4, Header::kZeroPoint, 2};
    case Format::kU4G128: return {4, Header::kZeroPoint, 4};
    case Format::kU8G32: return {8, Header::kZeroPoint, 1};
    case Format::kU8G64: return {8, Header::kZeroPoint, 2};
    case Format::kU8G128: return {8, Header::kZeroPoint, 4};
    case Format::kWide: return {8, Header::kFp32, 1, 2};
    case Format::kWideMin: return {8, Header::kFp32Minima, 1, 2};
    default: return {8, Header::kBf16};
  }
}

// The magnitude to which the largest of a group's inputs is rounded. Q4_K's leave room in a byte for a code.
[[gnu::always_inline]] constexpr int largest_input(Format format) { return format == Format::kQ4_K ? 120 : 127; }

// What one column of this many weights takes in a panel.
[[gnu::always_inline]] constexpr Index column_bytes(Format format, Index depth) {
  if (format == Format::kFp32) return 4 * depth;
  if (format == Format::kShorts) return 2 * (depth + depth % 2) + 4 * ((depth + kSpanSize - 1) / kSpanSize);
  if (!is_quantised(format)) return 2 * (format == Format::kBf16Pairs ? depth + depth % 2 : depth);
  const Layout layout = layout_of(format);
  const Index block = layout.groups * kGroupSize;
  return (depth + block - 1) / block * layout.block_bytes();
}

}  // namespace foredraft
