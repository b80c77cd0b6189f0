// The kernel bodies, compiled once by each instruction set, after it defines Vec, kLanes, kTileRows, multiply_add,
// load_fp16 and what bytes.h declares.
//
// They stay in an unnamed namespace and use no standard templates. The linker keeps one copy of a shared
// inline function, and that copy might hold instructions that the processor lacks.
#pragma once

#include "attention.h"
#include "best.h"
#include "delta.h"
#include "float_product.h"
#include "integer_product.h"
#include "rowwise.h"

namespace foredraft {
namespace {
static_assert(kTileRows <= kMaxTileRows && kPageSize % kPanel == 0);
constexpr KernelTable kTable = {
    kLanes, kTileRows, norm, combine, add_weighted,
    linear<WidenedProduct<float>>, linear<WidenedProduct<Bf16>>, linear<WidenedProduct<Fp16>>, nullptr, kIntegerProduct,
    rotate_and_store, attend, delta_rule, short_convolution, best};
}  // namespace
}  // namespace foredraft
