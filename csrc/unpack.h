// From the fields of a quantised panel, as layouts.h describes them, to vectors.
#pragma once

#include "bytes.h"
#include "vector.h"

namespace foredraft {
namespace {

// Half of a field of 4 bytes, counted among such fields.
inline Bits load_field(const char* fields, Index index, int half) {
  Bits bits;
  __builtin_memcpy(&bits, fields + (2 * index + half) * sizeof bits, sizeof bits);
  return bits;
}

inline Vec to_floats(Ints numbers) { return __builtin_convertvector(numbers, Vec); }

inline Bits shifted_left(Bits bits, int places) { return places < 0 ? bits >> -places : bits << places; }

inline Bytes table_of(const std::int8_t (&levels)[16]) {
  Bytes table = {};
#pragma GCC unroll 64
  for (Index i = 0; i < Index(sizeof table); ++i) table[i] = levels[i % 16];
  return table;
}

inline __attribute__((always_inline)) Bits six_bit_codes(const char* codes, int step, int half) {
  if (step < 6) return load_field(codes, step, half) & 0x3f3f3f3fu;
  const auto top = [&](int part) { return load_field(codes, 3 * (step - 6) + part, half) >> (6 - 2 * part); };
  return (top(0) & 0x03030303u) | (top(1) & 0x0c0c0c0cu) | (top(2) & 0x30303030u);
}

// Each weight's whole number, plus `Raise`.
template <Format F, int Raise>
inline __attribute__((always_inline)) Bytes unpack_step(const char* codes, int step, int half) {
  constexpr Layout layout = layout_of(F);
  constexpr auto shift = static_cast<std::uint8_t>(Raise - layout.centre());
  using Unsigned = std::uint8_t __attribute__((vector_size(sizeof(Vec))));
  Bits bits = layout.bits == 8   ? load_field(codes, step, half)
              : layout.bits == 6 ? six_bit_codes(codes, step, half)
                                 : load_field(codes, step % 4, half) >> (step / 4 * 4) & 0x0f0f0f0fu;
  if constexpr (layout.bits == 5) bits |= shifted_left(load_field(codes, 4, half), 4 - step) & 0x10101010u;
  if constexpr (layout.levels == Levels::kEven) {
    return (Bytes)((Unsigned)bits + shift);
  } else {
    const Bytes levels = table_of(layout.levels == Levels::kIq4 ? kIq4Levels : kMxfp4Levels);
    return look_up((Bytes)((Unsigned)levels + shift), (Bytes)bits);
  }
}

template <Format F, int Raise>
inline __attribute__((always_inline)) void unpack_codes(const char* codes, GroupWeights& weights) {
#pragma GCC unroll 8
  for (int step = 0; step < kGroupSteps; ++step) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) weights[step][half] = unpack_step<F, Raise>(codes, step, half);
  }
}

// Of one group in half of a panel, for each part of the group.
struct Scales {
  Vec scales[2], minima[2];
};

template <Format F>
inline __attribute__((always_inline)) Scales unpack_scales(const char* header, Index group, int half) {
  constexpr Layout layout = layout_of(F);
  // Each takes the bytes that a column has in the fields before it.
  const auto fp16 = [&](Index before) { return load_fp16(header + before * kPanel + half * kLanes * 2); };
  const auto byte = [&](Index before) { return load_bytes(header + before * kPanel + half * kLanes); };
  const auto word = [&](Index before) { return load_field(header, before / 4, half); };
  Scales found = {};
  if constexpr (layout.header == Header::kBf16) {
    const Pair both = load_pair(reinterpret_cast<const Bf16*>(header));
    found.scales[0] = half ? both.second : both.first;
  } else if constexpr (layout.header == Header::kExponent) {
    const Bits exponents = (Bits)byte(0) & 255;
    found.scales[0] = (Vec)(exponents == 0 ? Bits{} + (1 << 22) : exponents << 23) * 0.5f;
  } else if constexpr (layout.header == Header::kFp16) {
    found.scales[0] = fp16(0);
  } else if constexpr (layout.header == Header::kFp16Offset) {
    found.scales[0] = fp16(0);
    found.minima[0] = -fp16(2);
  } else if constexpr (layout.header == Header::kSixBitSteps) {
    const int shift = group % 4 * 8;
    Bits scales = word(4) >> shift, minima = word(8) >> shift;
    if (group >= 4) {
      const Bits nibbles = word(12) >> shift;
      scales = (nibbles & 15) | (scales >> 2 & ~15u);
      minima = (nibbles >> 4 & 15) | (minima >> 2 & ~15u);
    }
    found.scales[0] = fp16(0) * to_floats((Ints)(scales & 63));
    found.minima[0] = fp16(2) * to_floats((Ints)(minima & 63));
  } else if constexpr (layout.header == Header::kByteSteps) {
    for (Index part = 0; part < layout.parts; ++part)
      found.scales[part] = fp16(0) * to_floats(byte(2 + group * layout.parts + part));
  } else if constexpr (layout.header == Header::kZeroPoint) {
    found.scales[0] = (Vec)word(0);
    found.minima[0] = found.scales[0] * to_floats((byte(4) & 255) - (layout.bits == 8 ? 128 : 0));
  } else {
    for (Index part = 0; part < 2; ++part) {
      found.scales[part] = (Vec)word(4 * part);
      if constexpr (layout.has_minima()) found.minima[part] = (Vec)word(8 + 4 * part);
    }
  }
  return found;
}

// Those of every group in a block.
struct SixBitSteps {
  static constexpr Index kGroups = layout_of(Format::kQ4_K).groups;
  Vec scales[kGroups][2], minima[kGroups][2];

  inline __attribute__((always_inline)) void unpack(const char* header) {
#pragma GCC unroll 16
    for (Index index = 0; index < 2 * kGroups; ++index) {
      const Index group = index % kGroups, half = index / kGroups;
      const Scales own = unpack_scales<Format::kQ4_K>(header, group, half);
      scales[group][half] = own.scales[0];
      minima[group][half] = own.minima[0];
    }
  }

  Scales of(Index group, int half) const { return {{scales[group][half]}, {minima[group][half]}}; }
};

}  // namespace
}  // namespace foredraft
