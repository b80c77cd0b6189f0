#include "kernels.h"

namespace foredraft {
namespace {
constexpr Index kLanes = 4;
constexpr Index kTileRows = 4;  // without a fused multiply-add, the products need registers too
using Vec = float __attribute__((vector_size(16)));
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
}  // namespace
}  // namespace foredraft

#include "table.h"

const foredraft::KernelTable foredraft::kPortable = kTable;
