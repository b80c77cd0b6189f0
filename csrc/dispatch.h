// Which kernels this processor can run.
#pragma once

#include <optional>
#include <string>

#if defined(FOREDRAFT_X86)
#include <cpuid.h>
#elif defined(FOREDRAFT_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(FOREDRAFT_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels.h"

namespace foredraft {
namespace {

#ifdef FOREDRAFT_X86
// For features that `__builtin_cpu_supports` knows only in some compilers. Registers count from EAX.
bool leaf_has(unsigned leaf, unsigned subleaf, int index, int bit) {
  unsigned found[4] = {};
  return __get_cpuid_count(leaf, subleaf, &found[0], &found[1], &found[2], &found[3]) && found[index] >> bit & 1;
}
#endif

#ifdef FOREDRAFT_ARM
struct ArmFeatures {
  bool dotprod = false, i8mm = false;
};

ArmFeatures arm_features() {
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_I8MM")};
#elif defined(__linux__)
  return {bool(getauxval(AT_HWCAP) >> 20 & 1), bool(getauxval(AT_HWCAP2) >> 13 & 1)};
#else
  return {};
#endif
}
#endif

[[maybe_unused]] KernelTable extended(KernelTable table, Multiply integers, RoundedProduct rounded = nullptr,
                                      Multiply shorts = nullptr, Multiply pairs = nullptr,
                                      Attend attend_in_pairs = nullptr) {
  table.integers = integers;
  table.rounded_product = rounded;
  table.shorts = shorts;
  table.bf16_pairs = pairs;
  table.attend_in_pairs = attend_in_pairs;
  return table;
}

std::optional<KernelTable> table_for(const std::string& isa) {
#ifdef FOREDRAFT_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && leaf_has(1, 0, 2, 29);  // F16C
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (isa == "avx512-bf16" && vnni && __builtin_cpu_supports("avx512bf16"))
    return extended(kAvx512, kAvx512Winograd, kAvx512VnniRounded, kAvx512VnniShorts, kAvx512Bf16, kAvx512Bf16Attend);
  if (isa == "avx512-vnni" && vnni) return extended(kAvx512, kAvx512Vnni, kAvx512VnniRounded, kAvx512VnniShorts);
  if (isa == "avx512" && avx512) return kAvx512;
#ifndef FOREDRAFT_NO_AVX_VNNI
  if (isa == "avx-vnni" && avx2 && leaf_has(7, 1, 0, 4)) return extended(kAvx2, kAvxVnni, kAvxVnniRounded, kAvxVnniShorts);
#endif
  if (isa == "avx2" && avx2) return kAvx2;
#endif
#ifdef FOREDRAFT_ARM
  const ArmFeatures features = arm_features();
  if (isa == "neon-i8mm" && features.dotprod && features.i8mm) return extended(kNeon, kNeonI8mm);
  if (isa == "neon-dotprod" && features.dotprod) return extended(kNeon, kNeonDotprod);
  if (isa == "neon") return kNeon;
#endif
  if (isa == "portable") return kPortable;
  return std::nullopt;
}

// A lone row's streams gain a sixth on Zen 3, and lose half on Zen 5.
[[maybe_unused]] bool streams_pay() {
#ifdef FOREDRAFT_X86
  return !__builtin_cpu_supports("avx512f");
#else
  return true;
#endif
}

[[maybe_unused]] bool made_by_intel() {
#ifdef FOREDRAFT_X86
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace
}  // namespace foredraft
