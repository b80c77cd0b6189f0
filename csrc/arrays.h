// Arrays and indices as Python hands them over. Their types settle dtype, axes and strides, and the rest is checked.
#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace nb = nanobind;

namespace foredraft {
namespace {

template <class Number, size_t Axes>
using Array = nb::ndarray<Number, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;

using Floats = Array<float, 1>;
using Rows = Array<float, 2>;
using Columns = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;  // a range of a wider array's, or all
using Table = Array<Index, 1>;
using Stored = nb::ndarray<nb::ndim<4>, nb::c_contig, nb::device::cpu>;  // fp32, fp16, int8, or bf16 bits as int16
using Indices = std::vector<Index>;  // a copy, which no other thread can change after the checks

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class... Traits>
Index extent(const nb::ndarray<Traits...>& array, size_t axis) {
  return static_cast<Index>(array.shape(axis));
}

// Extents are compared one by one, because a product of numbers from Python could overflow.
template <class... Traits, class... Extents>
bool has_shape(const nb::ndarray<Traits...>& array, Extents... extents) {
  size_t axis = 0;
  return ((extent(array, axis++) == extents) && ...);
}

Index length(const Indices& indices) { return static_cast<Index>(indices.size()); }

Indices copy_of(const Table& table) { return Indices(table.data(), table.data() + table.size()); }

Strided strided(const Columns& array) {
  const Index rows = extent(array, 0), width = extent(array, 1);
  require(rows == 0 || ((width <= 1 || array.stride(1) == 1) && (rows == 1 || array.stride(0) >= width)),
          "each row's columns must lie side by side, after those of the row before");
  return {array.data(), array.stride(0)};
}

bool divides(const Indices& starts, Index parts, Index rows) {
  return length(starts) == parts + 1 && starts.front() == 0 && starts.back() == rows &&
         std::is_sorted(starts.begin(), starts.end());
}

bool all_below(const Indices& indices, Index limit) {
  return std::all_of(indices.begin(), indices.end(), [&](Index index) { return 0 <= index && index < limit; });
}

// The addresses that an array takes up.
struct Memory {
  template <class... Traits>
  Memory(const nb::ndarray<Traits...>& array)
      : begin(reinterpret_cast<std::uintptr_t>(array.data())), end(begin + array.nbytes()) {
    require(begin == end || (begin & (array.itemsize() - 1)) == 0, "an array is not aligned to its numbers");
  }
  // From the first row's first column to the last one's last.
  Memory(const Columns& array) {
    const Strided rows = strided(array);
    if (array.size() == 0) return;
    begin = reinterpret_cast<std::uintptr_t>(rows.first);
    end = begin + ((extent(array, 0) - 1) * rows.stride + extent(array, 1)) * sizeof(float);
    require(begin % sizeof(float) == 0, "an array is not aligned to its numbers");
  }
  template <class Kind>
  Memory(const std::optional<Kind>& array) {
    if (array) *this = *array;
  }

  bool overlaps(const Memory& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }

  std::uintptr_t begin = 0, end = 0;
};

// Takes every array that a kernel touches. Its threads would race if it wrote to one that shares memory with another.
void check_memory(std::initializer_list<Memory> written, std::initializer_list<Memory> read) {
  for (const Memory& target : written) {
    const auto clashes = [&](const Memory& other) { return &other != &target && other.overlaps(target); };
    require(std::none_of(written.begin(), written.end(), clashes) && std::none_of(read.begin(), read.end(), clashes),
            "an output overlaps another array");
  }
}

}  // namespace
}  // namespace foredraft
