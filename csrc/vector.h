// Loads, stores and lane-wise maths on the including file's Vec.
#pragma once

#include "kernels.h"

namespace foredraft {
namespace {

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));

constexpr Index kPanel = 2 * kLanes;  // columns in a panel
constexpr Index kCacheLine = 64;
constexpr Index kPrefetchBytes = 6144;  // enough lines in flight to cover the latency of memory

inline Index smaller(Index a, Index b) { return a < b ? a : b; }
inline Index larger(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

inline Vec splat(float value) { return value - Vec{}; }

inline Vec load(const float* source) {
  Vec vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

inline void store(float* target, Vec vector) { __builtin_memcpy(target, &vector, sizeof vector); }

// These touch at most `count` floats, and none if it is negative. The missing lanes load as zero.
inline Vec load(const float* source, Index count) {
  if (count >= kLanes) return load(source);
  Vec vector = {};
  for (Index lane = 0; lane < count; ++lane) vector[lane] = source[lane];
  return vector;
}

inline void store(float* target, Vec vector, Index count) {
  if (count >= kLanes) return store(target, vector);
  for (Index lane = 0; lane < count; ++lane) target[lane] = vector[lane];
}

// The address may lie past the array, so it is computed as an integer.
inline void prefetch(const void* start, Index bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(start) + bytes_ahead), 0, 2);
}

// One step of a panel. Two bf16 columns share a 32-bit lane, so that each widens with one instruction:
// `first` gets the even columns and `second` the odd ones. In fp32 and fp16 they get the two halves.
struct Pair {
  Vec first, second;
};

inline Pair load_pair(const float* source) { return {load(source), load(source + kLanes)}; }

inline Pair load_pair(const Bf16* source) {
  Bits bits;
  __builtin_memcpy(&bits, source, sizeof bits);
  return {(Vec)(bits << 16), (Vec)(bits & 0xffff0000u)};
}

inline Pair load_pair(const Fp16* source) { return {load_fp16(source), load_fp16(source + kLanes)}; }

// The lanes of both in turn, from lane `First` of each.
template <Index First>
inline Vec zip(Vec even, Vec odd) {
#ifdef __clang__
  Vec zipped = {};
  for (Index lane = 0; lane < kLanes; ++lane) zipped[lane] = (lane % 2 ? odd : even)[First + lane / 2];
  return zipped;
#else
  Bits sources = {};
#pragma GCC unroll 16
  for (Index lane = 0; lane < kLanes; ++lane) sources[lane] = lane % 2 * kLanes + First + lane / 2;
  return __builtin_shuffle(even, odd, sources);
#endif
}

template <class T>
constexpr bool kSharesLanes = __is_same(T, Bf16);

// Writes sums in the memory order of the T columns that they came from.
template <class T>
inline void store_pair(float* target, Pair pair) {
  store(target, kSharesLanes<T> ? zip<0>(pair.first, pair.second) : pair.first);
  store(target + kLanes, kSharesLanes<T> ? zip<kLanes / 2>(pair.first, pair.second) : pair.second);
}

inline void narrow(float value, float& target) { target = value; }

inline void narrow(float value, Bf16& target) {
  std::uint32_t bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  const std::uint32_t nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
  target.bits = value == value ? nearest_even >> 16 : 0x7fc0;
}

// A finite number stays finite: beyond the range of fp16 it becomes the largest.
inline void narrow(float value, Fp16& target) {
  std::uint32_t bits, subnormal;
  __builtin_memcpy(&bits, &value, sizeof bits);
  const std::uint32_t size = bits & 0x7fffffff;
  const float shifted = __builtin_fabsf(value) + 0.5f;  // a step of the last bit is 2^-24 there
  __builtin_memcpy(&subnormal, &shifted, sizeof subnormal);
  const std::uint32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const std::uint32_t finite = size < 113 << 23 ? subnormal & 0x7ff : normal < 0x7bff ? normal : 0x7bff;
  target.bits = (bits >> 16 & 0x8000) | (size < 0x7f800000 ? finite : size == 0x7f800000 ? 0x7c00 : 0x7e00);
}

// Calls `body` with a number of a cache's format.
template <class Body>
inline void with_type_of(Format format, const Body& body) {
  format == Format::kBf16 ? body(Bf16{}) : format == Format::kFp16 ? body(Fp16{}) : body(float{});
}

inline float sum_lanes(Vec vector) {
  float total = 0;
  for (Index lane = 0; lane < kLanes; ++lane) total += vector[lane];
  return total;
}

inline float max_lane(Vec vector) {
  float most = vector[0];
  for (Index lane = 1; lane < kLanes; ++lane) most = vector[lane] > most ? vector[lane] : most;
  return most;
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2. Exactly zero where the result would be subnormal.
inline Vec exponential(Vec x) {
  const auto underflows = x < -87.0f;
  x = underflows ? Vec{} : x;
  x = x > 88.0f ? splat(88.0f) : x;
  const Vec rounder = splat(12582912.0f);  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vec shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Vec n = shifted - rounder;
  Vec r = multiply_add(n, splat(-0.693359375f), x);  // ln(2) in two parts; the first product is exact
  r = multiply_add(n, splat(2.12194440e-4f), r);
  constexpr float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Vec series = splat(1.0f / 5040);
  for (float coefficient : taylor) series = multiply_add(series, r, splat(coefficient));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return underflows ? Vec{} : series * power;
}

}  // namespace
}  // namespace foredraft
