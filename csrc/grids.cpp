// The search for the evenly spaced numbers that a group of weights is rounded to. ops/grids.py is its twin.
#include "grids.h"

#include <algorithm>
#include <cmath>

namespace foredraft {
namespace {

// A lane for each of four groups, which every processor has.
constexpr int kLanes = 4;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

constexpr float kOutside[][2] = {{0, 0}, {0.5f, 0}, {0, 0.5f}, {-0.4f, 0}, {0, -0.4f}, {0.5f, 0.5f}};
constexpr float kCentredShares[] = {1, 31.0f / 32, 30.0f / 32, 29.0f / 32};

Lanes lesser(Lanes a, Lanes b) { return a < b ? a : b; }
Lanes greater(Lanes a, Lanes b) { return a > b ? a : b; }
Lanes ratio(Lanes a, Lanes b) { return b != 0 ? a / b : Lanes{}; }

// Adding 1.5 * 2^23 leaves no bit for a fraction.
Lanes nearest(Lanes x) { return (x + 12582912.0f) - 12582912.0f; }

struct Sums {
  Lanes codes{}, squares{}, products{};
};

struct Groups {
  Groups(const float* first, Index count, Index size) : size(size) {
    Lanes squares{};
    for (Index i = 0; i < size; ++i) {
      Lanes x{};
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = first[std::min<Index>(lane, count - 1) * size + i];
      numbers[i] = x;
      squares += x * x;
      low = lesser(low, x);
      high = i ? greater(high, x) : x;
    }
    Lanes typical{};
    for (int lane = 0; lane < kLanes; ++lane) typical[lane] = std::sqrt(squares[lane] / static_cast<float>(size));
    for (Index i = 0; i < size; ++i) {
      importances[i] = greater(numbers[i], -numbers[i]) + typical;
      importance += importances[i];
      total += importances[i] * numbers[i];
    }
  }

  Sums sums(Lanes scale, Lanes minimum, float least, float most) const {
    const Lanes inverse = ratio(Lanes{} + 1, scale), lowest = Lanes{} + least, highest = Lanes{} + most;
    Sums found;
    for (Index i = 0; i < size; ++i) {
      const Lanes code = nearest(lesser(greater((numbers[i] + minimum) * inverse, lowest), highest));
      const Lanes weighted = code * importances[i];
      found.codes += weighted;
      found.squares += weighted * code;
      found.products += weighted * numbers[i];
    }
    return found;
  }

  Index size;
  Lanes numbers[kMostGridSize], importances[kMostGridSize];
  Lanes low{}, high{}, importance{}, total{};
};

// Where no error is a number, the scale is none either.
struct Best {
  void consider(const Groups& groups, const Sums& sums, Lanes a, Lanes b) {
    const Lanes found = a * (a * sums.squares - 2 * (sums.products + b * sums.codes)) +
                        b * (b * groups.importance + 2 * groups.total);
    const auto better = found < error;
    error = better ? found : error;
    scale = better ? a : scale;
    minimum = better ? b : minimum;
    mean_code = better ? ratio(sums.codes, groups.importance) : mean_code;
  }

  Lanes error = Lanes{} + INFINITY, scale = Lanes{} + NAN, minimum{}, mean_code{};
};

Best with_minimum(const Groups& groups, float most) {
  Best best;
  for (const auto& [below, above] : kOutside) {
    const Lanes step = (groups.high - groups.low) / (most + below + above);
    const Sums sums = groups.sums(step, -groups.low - below * step, 0, most);
    const Lanes spread = groups.importance * sums.squares - sums.codes * sums.codes;
    const Lanes free = ratio(groups.importance * sums.products - groups.total * sums.codes, spread);
    const auto needs_minimum =
        (spread > 0.01f * groups.importance * groups.importance) & (free * sums.codes > groups.total);
    const Lanes scale = needs_minimum ? free : ratio(sums.products, sums.squares);
    const Lanes minimum = ratio(scale * sums.codes - groups.total, groups.importance);
    best.consider(groups, sums, scale, greater(minimum, Lanes{}));
  }
  return best;
}

Best centred(const Groups& groups, float zero) {
  const Lanes extreme = groups.high > -groups.low ? groups.high : groups.low;
  Best best;
  for (const float share : kCentredShares) {
    const Sums sums = groups.sums(extreme / (-zero * share), Lanes{}, -zero, zero - 1);
    best.consider(groups, sums, ratio(sums.products, sums.squares), Lanes{});
  }
  return best;
}

}  // namespace

void best_grids(const float* weights, Index count, Index size, int bits, bool has_minimum, float* grids) {
  const float codes = static_cast<float>(1 << bits);
  for (Index first = 0; first < count; first += kLanes) {
    const Groups groups(weights + first * size, count - first, size);
    const Best best = has_minimum ? with_minimum(groups, codes - 1) : centred(groups, codes / 2);
    for (int lane = 0; lane < std::min<Index>(kLanes, count - first); ++lane) {
      grids[first + lane] = best.scale[lane];
      grids[count + first + lane] = best.minimum[lane];
      grids[2 * count + first + lane] = best.mean_code[lane];
    }
  }
}

}  // namespace foredraft
