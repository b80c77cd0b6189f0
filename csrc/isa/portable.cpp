#include "kernels.h"

namespace foredraft {
namespace {
constexpr Index kLanes = 4;
constexpr Index kTileRows = 4;  // without a fused multiply-add, the products need registers too
using Vec = float __attribute__((vector_size(16)));
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec load_fp16(const void* source) {
  using Words = std::uint32_t __attribute__((vector_size(16)));
  std::uint16_t __attribute__((vector_size(8))) stored;
  __builtin_memcpy(&stored, source, sizeof stored);
  const Words bits = __builtin_convertvector(stored, Words), size = bits & 0x7fff;
  const Words normal = (size << 13) + (size < 0x7c00 ? Words{} + (112 << 23) : Words{} + (224 << 23));
  const Words subnormal = (Words)((Vec)(size | 0x3f000000) - 0.5f);  // a step of the last bit is 2^-24 there
  return (Vec)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}
}  // namespace
}  // namespace foredraft

#include "bytes.h"

namespace foredraft {
namespace {
constexpr Dots kDots = Dots::kSigned;

// Bytes widen in place to 16 bits, where two products of at most 128 * 127 fit.
template <>
inline Ints dot<Dots::kSigned>(Ints sums, Bytes weights, Bytes inputs) {
  using Shorts = std::int16_t __attribute__((vector_size(16)));
  using UnsignedShorts = std::uint16_t __attribute__((vector_size(16)));
  using UnsignedInts = std::uint32_t __attribute__((vector_size(16)));
  const auto low = [](Bytes bytes) { return (Shorts)((UnsignedShorts)bytes << 8) >> 8; };
  const Shorts pairs = low(weights) * low(inputs) + ((Shorts)weights >> 8) * ((Shorts)inputs >> 8);
  return sums + ((Ints)((UnsignedInts)pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

inline Bytes look_up(Bytes table, Bytes codes) {
  Bytes found = {};
  for (Index i = 0; i < Index(sizeof found); ++i) found[i] = table[codes[i]];
  return found;
}

inline Ints load_bytes(const void* source) {
  const auto* bytes = static_cast<const std::int8_t*>(source);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

inline void store_bytes(std::int8_t* target, Ints lanes) {
  for (Index lane = 0; lane < kLanes; ++lane) target[lane] = static_cast<std::int8_t>(lanes[lane]);
}

inline std::int32_t largest_lane(Ints lanes) {
  std::int32_t most = lanes[0];
  for (Index lane = 1; lane < kLanes; ++lane) most = lanes[lane] > most ? lanes[lane] : most;
  return most;
}
}  // namespace
}  // namespace foredraft

#include "table.h"

const foredraft::KernelTable foredraft::kPortable = kTable;
