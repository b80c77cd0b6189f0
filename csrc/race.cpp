// The Gumbel-max draw. Its twin, which defines the noise, is foredraft/ops/gumbel.py.
#include <cmath>

#include "kernels.h"

namespace foredraft {
namespace {

constexpr double kLn2 = 0.6931471805599453;

std::uint64_t splitmix(std::uint64_t state, std::uint64_t counter) {
  std::uint64_t mixed = state + (counter + 1) * 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
  mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
  return mixed ^ mixed >> 31;
}

}  // namespace

Index race(const float* scores, const Index* token_ids, Index count, std::uint64_t key) {
  Index winner = 0;
  double best = -INFINITY;
  for (Index column = 0; column < count; ++column) {
    const std::uint64_t bits = splitmix(key, token_ids[column]) >> 11 | 1;
    // The noise is below -log(uniform), which the leading zeros bound. So few columns need the logarithms.
    if (scores[column] + (__builtin_clzll(bits) - 10) * kLn2 <= best) continue;
    const double total = scores[column] - std::log(-std::log1p(-0x1p-53 * bits));
    if (total > best) best = total, winner = column;
  }
  return winner;
}

}  // namespace foredraft
