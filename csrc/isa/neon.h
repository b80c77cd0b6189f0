#pragma once

#include <arm_neon.h>

#include "kernels.h"

namespace foredraft {
namespace {
constexpr Index kLanes = 4;
constexpr Index kTileRows = 8;  // 16 of the 32 registers hold sums, and each row's input needs one of its own
using Vec = float __attribute__((vector_size(16)));
inline Vec multiply_add(Vec a, Vec b, Vec c) { return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
inline Vec load_fp16(const void* source) {
  return (Vec)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const std::uint8_t*>(source))));
}
}  // namespace
}  // namespace foredraft

#include "bytes.h"

namespace foredraft {
namespace {
constexpr Dots kDots = Dots::kSigned;

template <>
inline Ints dot<Dots::kSigned>(Ints sums, Bytes weights, Bytes inputs) {
  const int8x16_t left = (int8x16_t)weights, right = (int8x16_t)inputs;
#ifdef __ARM_FEATURE_DOTPROD
  return (Ints)vdotq_s32((int32x4_t)sums, left, right);
#else  // two products of at most 128 * 127 fit in 16 bits
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
  return (Ints)vpadalq_s16((int32x4_t)sums, pairs);
#endif
}

inline Bytes look_up(Bytes table, Bytes codes) {
  return (Bytes)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)codes);
}

inline Ints load_bytes(const void* source) {
  std::int32_t four;
  __builtin_memcpy(&four, source, sizeof four);
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
}

inline void store_bytes(std::int8_t* target, Ints lanes) {
  const std::int32_t four = ((Ints)look_up((Bytes)lanes, (Bytes)(0x0c080400 + Ints{})))[0];
  __builtin_memcpy(target, &four, sizeof four);
}

inline std::int32_t largest_lane(Ints lanes) { return vmaxvq_s32((int32x4_t)lanes); }
}  // namespace
}  // namespace foredraft
