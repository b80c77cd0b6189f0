// What is handed to many kernel calls: weights, caches and a pass's plans. Each is checked once, when it is made.
#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace nb = nanobind;

namespace foredraft {
namespace {

using Floats = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Rows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Numbers = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using Stored = nb::ndarray<nb::c_contig, nb::device::cpu>;  // fp32, or the bits of bf16 as int16
using Panels = nb::ndarray<std::uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Columns = nb::ndarray<Index, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Indices = std::vector<Index>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Array>
Index extent(const Array& array, size_t axis) {
  return static_cast<Index>(array.shape(axis));
}

Index length(const Indices& indices) { return static_cast<Index>(indices.size()); }

bool divides(const Indices& starts, Index parts, Index rows) {
  return length(starts) == parts + 1 && starts.front() == 0 && starts.back() == rows &&
         std::is_sorted(starts.begin(), starts.end());
}

bool all_below(const Indices& indices, Index limit) {
  return std::all_of(indices.begin(), indices.end(), [&](Index index) { return 0 <= index && index < limit; });
}

bool holds_bf16(const Stored& array) {
  const bool bf16 = array.dtype() == nb::dtype<std::int16_t>();
  require(bf16 || array.dtype() == nb::dtype<float>(), "stored numbers must be float32, or bfloat16 bits as int16");
  return bf16;
}

const float* optional_vector(const std::optional<Floats>& vector, Index size) {
  require(!vector || extent(*vector, 0) == size, "a norm weight or bias has the wrong length");
  return vector ? vector->data() : nullptr;
}

enum class Format { kFp32, kBf16, kBf16Pairs, kInt8, kInt4 };

Index column_bytes(Format format, Index depth) {
  const Index groups = (depth + kGroupSize - 1) / kGroupSize;
  const Index sizes[] = {4 * depth, 2 * depth, 2 * (depth + depth % 2), groups * (kGroupSize + 2),
                         groups * (kGroupSize / 2 + 2)};
  return sizes[static_cast<int>(format)];
}

// One matrix, or several of one shape end to end.
struct Matrix {
  Matrix(Panels panels_, Format format, Index lanes, Index depth, Index width, bool gated, std::optional<Floats> bias_,
         std::optional<Floats> norm_, float epsilon, Index count)
      : panels(panels_), bias(bias_), norm(norm_), format(format), lanes(lanes), depth(depth), width(width),
        count(count), gated(gated), epsilon(epsilon) {
    require(0 < lanes && lanes <= kPageSize && 0 < depth && depth <= extent(panels, 1) && panels.size() > 0 &&
                extent(panels, 1) == 2 * lanes * column_bytes(format, depth) &&
                reinterpret_cast<std::uintptr_t>(panels.data()) % sizeof(float) == 0,
            "the panels do not fit their format and depth");
    require(count > 0 && extent(panels, 0) % count == 0, "each matrix needs as many panels");
    num_panels = extent(panels, 0) / count;
    const Index per_panel = gated ? lanes : 2 * lanes, capacity = num_panels * per_panel;
    require(width > capacity - per_panel && width <= capacity, "the width does not match the panels");
    optional_vector(bias, num_panels * 2 * lanes);
    optional_vector(norm, depth);
  }

  Panels panels;
  std::optional<Floats> bias, norm;
  Format format;
  Index lanes, depth, width, count, num_panels;
  bool gated;
  float epsilon;
};

struct Cache {
  Cache(Stored keys_, Stored values_) : keys(keys_), values(values_) {
    require(keys.ndim() == 4 && values.ndim() == 4 && keys.size() > 0, "keys and values need four axes");
    require(keys.dtype() == values.dtype(), "keys and values differ in type");
    num_pages = extent(keys, 0);
    layer = {keys.data(), values.data(), extent(keys, 1), extent(keys, 2), extent(values, 3), holds_bf16(keys)};
    require(extent(keys, 3) == kPageSize && layer.head_size % 2 == 0, "keys must be [pages, heads, even size, slots]");
    require(extent(values, 0) == num_pages && extent(values, 1) == layer.kv_heads && extent(values, 2) == kPageSize &&
                layer.value_stride >= layer.head_size && layer.value_stride % kPageSize == 0,
            "values must be [pages, heads, slots, padded size]");
  }

  Index query_heads(const Rows& qkv) const {
    const Index heads = extent(qkv, 1) / layer.head_size - 2 * layer.kv_heads;
    require(extent(qkv, 1) % layer.head_size == 0 && heads >= 0 && heads % layer.kv_heads == 0,
            "the rows do not hold this cache's heads");
    return heads;
  }

  Stored keys, values;
  CacheLayer layer;
  Index num_pages;
};

struct Slots {
  explicit Slots(Indices slots_) : slots(std::move(slots_)) {
    for (Index slot : slots) {
      require(slot >= 0, "a slot is negative");
      last_page = std::max(last_page, slot / kPageSize);
    }
  }

  Indices slots;
  Index last_page = 0;
};

// Owns copies of its indices, so that nothing can change them after the checks.
struct Views {
  Views(Indices row_starts_, std::vector<Indices> pages_, const Indices& begins, const Indices& ends,
        std::vector<Indices> branches_)
      : row_starts(std::move(row_starts_)), pages(std::move(pages_)), branches(std::move(branches_)) {
    require(divides(row_starts, pages.size(), length(begins)), "row_starts must divide the rows among the page tables");
    require(ends.size() == begins.size() && branches.size() == begins.size(), "each row needs a range and a branch");
    for (size_t request = 0; request < pages.size(); ++request) {
      for (Index page : pages[request]) {
        require(page >= 0, "a page is negative");
        last_page = std::max(last_page, page);
      }
      const Index capacity = length(pages[request]) * kPageSize;
      longest = std::max(longest, capacity);
      for (Index row = row_starts[request]; row < row_starts[request + 1]; ++row)
        add_row({pages[request].data(), branches[row].data(), begins[row], ends[row], length(branches[row])}, capacity);
    }
  }
  Views(const Views&) = delete;

  void add_row(const RowView& row, Index capacity) {
    require(0 <= row.begin && row.begin <= row.end && row.end <= capacity, "a row's range leaves its pages");
    require(row.begin < row.end || row.branch_size > 0, "a row sees nothing");
    for (Index i = 0, lowest = row.end; i < row.branch_size; lowest = row.branch[i++] + 1)
      require(lowest <= row.branch[i] && row.branch[i] < capacity, "a branch must ascend within its pages");
    rows.push_back(row);
  }

  Indices row_starts;
  std::vector<Indices> pages, branches;
  std::vector<RowView> rows;
  Index last_page = 0, longest = 0;
};

struct DeltaWeights {
  DeltaWeights(Index key_heads, Index key_size, Rows convolution_, Floats decay_rates_, Floats decay_bias_,
               Floats norm_, float epsilon)
      : convolution(convolution_), decay_rates(decay_rates_), decay_bias(decay_bias_), norm(norm_), epsilon(epsilon),
        sizes{key_heads, extent(decay_rates, 0), key_size, extent(norm, 0), extent(convolution, 0)} {
    require(key_heads > 0 && key_size > 0 && sizes.value_heads % key_heads == 0 && sizes.kernel_size > 0 &&
                extent(convolution, 1) == sizes.channels() && extent(decay_bias, 0) == sizes.value_heads,
            "the delta rule's weights do not fit its heads");
  }

  Rows convolution;
  Floats decay_rates, decay_bias, norm;
  float epsilon;
  DeltaSizes sizes;
};

struct Scan {
  Scan(const Indices& seats, const Indices& row_starts, const Indices& num_certain, Indices parents_,
       std::vector<Indices> steps_)
      : parents(std::move(parents_)), steps(std::move(steps_)) {
    require(divides(row_starts, length(seats), length(parents)) && num_certain.size() == seats.size() &&
                steps.size() == seats.size(),
            "row_starts must divide the rows among the seats");
    for (Index index = 0; index < length(seats); ++index) {
      const Index first = row_starts[index], end = row_starts[index + 1], tentative = first + num_certain[index];
      require(seats[index] >= 0 && first <= tentative && tentative <= end, "a seat or a count of rows is out of range");
      for (Index row = first; row < end; ++row) {
        require(parents[row] == -1 || (first <= parents[row] && parents[row] < row), "a parent must be an earlier row");
        request_of.push_back(index);
      }
      for (Index row : steps[index]) require(tentative <= row && row < end, "a step must be a tentative row");
      last_seat = std::max(last_seat, seats[index]);
      requests.push_back({seats[index], first, end, num_certain[index], steps[index].data(), length(steps[index])});
    }
  }
  Scan(const Scan&) = delete;

  Indices parents, request_of;
  std::vector<Indices> steps;
  std::vector<ScanRequest> requests;
  Index last_seat = 0;
};

}  // namespace
}  // namespace foredraft
