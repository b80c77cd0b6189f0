// The kernel bodies, compiled once by each isa_*.cpp after it defines Vec, kLanes, kTileRows and multiply_add.
//
// They stay in an unnamed namespace and use no standard templates. The linker keeps one copy of a shared
// inline function, and that copy might hold instructions that the processor lacks.
#pragma once

#include "attention.h"
#include "delta.h"
#include "linear.h"
#include "rowwise.h"

namespace foredraft {
namespace {
static_assert(kTileRows <= kMaxTileRows && kPageSize % kPanel == 0);
constexpr KernelTable kTable = {
    kLanes, kTileRows, norm, gate, add_weighted, linear, grouped_linear, rotate_and_store, attend, delta_rule};
}  // namespace
}  // namespace foredraft
