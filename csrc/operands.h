// What is handed to many kernel calls: weights, caches and a pass's plans. Each is checked once, when it is made.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "arrays.h"

namespace foredraft {
namespace {

using ReadBytes = Array<const std::uint8_t, 2>;  // which may be mapped from a file
using Orders = Array<std::int32_t, 2>;

Format format_of(const Stored& array) {
  if (array.dtype() == nb::dtype<std::int8_t>()) return Format::kInt8;
  if (array.dtype() == nb::dtype<std::int16_t>()) return Format::kBf16;
  if (array.dtype() == nb::dlpack::dtype{std::uint8_t(nb::dlpack::dtype_code::Float), 16, 1}) return Format::kFp16;
  require(array.dtype() == nb::dtype<float>(), "stored numbers must be float32, float16, int8, or bfloat16 bits as int16");
  return Format::kFp32;
}

const float* optional_vector(const std::optional<Floats>& vector, Index size) {
  require(!vector || extent(*vector, 0) == size, "a vector of weights or biases has the wrong length");
  return vector ? vector->data() : nullptr;
}

// Returns how many panels there are.
template <class Panels>
Index check_panels(const Panels& panels, Format format, Index lanes, Index depth) {
  require(0 < lanes && lanes <= kPageSize && 0 < depth && depth <= extent(panels, 1) && panels.size() > 0 &&
              extent(panels, 1) == 2 * lanes * column_bytes(format, depth) &&
              reinterpret_cast<std::uintptr_t>(panels.data()) % sizeof(float) == 0,
          "the panels do not fit their format and depth");
  return extent(panels, 0);
}

// One matrix, or several of one shape end to end. The rows of `rest`, which may have another format, follow its own.
struct Matrix {
  Matrix(ReadBytes panels_, Format format, Index lanes, Index depth, Index width, std::optional<Gate> gate,
         std::optional<Floats> bias_, std::optional<Floats> norm_, float epsilon, Index count,
         const std::optional<Orders>& orders, const Matrix* rest_)
      : panels(panels_), bias(bias_), norm(norm_), format(format), lanes(lanes), depth(depth),
        stored_depth(orders ? extent(*orders, 1) : depth), width(width), count(count), gate(gate), epsilon(epsilon) {
    require(count > 0 && check_panels(panels, format, lanes, stored_depth) % count == 0,
            "each matrix needs as many panels");
    num_panels = extent(panels, 0) / count;
    const Index per_panel = gate ? lanes : 2 * lanes, capacity = num_panels * per_panel;
    require(width > capacity - per_panel && width <= capacity, "the width does not match the panels");
    optional_vector(bias, count * num_panels * 2 * lanes);
    optional_vector(norm, depth);
    if (orders) take_orders(*orders);
    if (rest_) take_rest(*rest_);
  }

  Index whole_width() const { return width + (rest ? rest->whole_width() : 0); }

  ReadBytes panels;
  std::optional<Floats> bias, norm;
  std::shared_ptr<const std::vector<std::int32_t>> order;  // a copy, which no other thread can change after the checks
  std::shared_ptr<const Matrix> rest;
  Format format;
  Index lanes, depth, stored_depth, width, count, num_panels;
  std::optional<Gate> gate;
  float epsilon;
  bool prepares_rest = false;  // whether the rest reads the input in the same form

 private:
  void take_orders(const Orders& orders) {
    check_memory({}, {orders});
    require(is_quantised(format) && extent(orders, 0) == count, "each matrix needs an order, and must be quantised");
    order = std::make_shared<const std::vector<std::int32_t>>(orders.data(), orders.data() + orders.size());
    const auto is_there = [&](Index input) { return -1 <= input && input < depth; };
    require(depth > 0 && std::all_of(order->begin(), order->end(), is_there), "an order names an input that is not there");
  }

  void take_rest(const Matrix& other) {
    require(count == 1 && other.count == 1 && !gate && !other.gate && other.depth == depth && other.lanes == lanes,
            "only single matrices of one depth, without gates, can follow each other");
    rest = std::make_shared<const Matrix>(other);
    const auto data_of = [](const std::optional<Floats>& vector) { return vector ? vector->data() : nullptr; };
    // Weights that fill a byte may read their inputs as SplitGroups.
    prepares_rest = is_quantised(format) && is_quantised(other.format) &&
                    layout_of(format).fills_byte() == layout_of(other.format).fills_byte() &&
                    largest_input(format) == largest_input(other.format) && data_of(norm) == data_of(other.norm) &&
                    epsilon == other.epsilon && (order && other.order ? *order == *other.order : order == other.order);
  }
};

struct Router {
  std::optional<Floats> choice_bias, scales;
  bool sigmoid, renormalised;
  float epsilon;
};

struct Cache {
  Cache(Stored keys_, Stored values_) : keys(keys_), values(values_) {
    require(keys.size() > 0, "a cache cannot be empty");
    require(keys.dtype() == values.dtype(), "keys and values differ in type");
    num_pages = extent(keys, 0);
    layer = {keys.data(), values.data(), extent(keys, 1), extent(keys, 2), extent(values, 3), format_of(keys)};
    if (layer.format == Format::kInt8) {
      layer.head_size -= kScaleRows;
      require(0 < layer.head_size && layer.head_size <= kMostScaledChannels, "an 8-bit cache's heads are out of range");
    }
    require(extent(keys, 3) == kPageSize && layer.head_size % 2 == 0, "keys must be [pages, heads, even size, slots]");
    require(has_shape(values, num_pages, layer.kv_heads, kPageSize, layer.value_stride) &&
                layer.value_stride >= layer.head_size && layer.value_stride % kPageSize == 0,
            "values must be [pages, heads, slots, padded size]");
  }

  Index query_heads(const Rows& qkv, bool queries_only = false) const {
    const Index heads = extent(qkv, 1) / layer.head_size - (queries_only ? 0 : 2 * layer.kv_heads);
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
  Index last_page = 0;
};

struct DeltaWeights {
  DeltaWeights(Index key_heads, Index key_size, Rows convolution_, Floats decay_rates_, Floats decay_bias_,
               Floats norm_, float epsilon)
      : convolution(convolution_), decay_rates(decay_rates_), decay_bias(decay_bias_), norm(norm_), epsilon(epsilon),
        sizes{key_heads, extent(decay_rates, 0), key_size, extent(norm, 0), extent(convolution, 0)} {
    require(key_heads > 0 && key_size > 0 && sizes.value_heads > 0 && sizes.value_size > 0 && sizes.kernel_size > 0,
            "the delta rule's sizes must be positive");
    const Index channels = extent(convolution, 1);  // the divisions come first, so that the products cannot overflow
    require(key_size <= channels / key_heads && sizes.value_size <= channels / sizes.value_heads &&
                sizes.channels() == channels && sizes.value_heads % key_heads == 0 &&
                has_shape(decay_bias, sizes.value_heads),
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
    Indices sorted = seats;
    std::sort(sorted.begin(), sorted.end());
    require(std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end(), "two requests share a seat");
    for (Index index = 0; index < length(seats); ++index) {
      const Index first = row_starts[index], end = row_starts[index + 1];
      require(seats[index] >= 0 && 0 <= num_certain[index] && num_certain[index] <= end - first,
              "a seat or a count of rows is out of range");
      for (Index row = first; row < end; ++row) {
        require(parents[row] == -1 || (first <= parents[row] && parents[row] < row), "a parent must be an earlier row");
        request_of.push_back(index);
      }
      check_steps(steps[index], first + num_certain[index], end);
      last_seat = std::max(last_seat, seats[index]);
      requests.push_back({seats[index], first, end, num_certain[index], steps[index].data(), length(steps[index])});
    }
  }
  Scan(const Scan&) = delete;

  Convolution convolution(const float* inputs, Index stride, const Rows& taps, const Array<float, 3>& history) const {
    const Index kernel_size = extent(taps, 0), channels = extent(taps, 1), seats = extent(history, 0);
    require(kernel_size > 0 && channels > 0 && has_shape(history, seats, kernel_size - 1, channels),
            "the convolution's shapes differ");
    require(last_seat < seats, "each request needs a seat in the states");
    return {inputs, taps.data(), history.data(), requests.data(), request_of.data(), parents.data(),
            stride, channels,    kernel_size,    Index(requests.size())};
  }

  // A step that did not follow its parent would start from whatever trial state the thread had last, even another
  // request's. A row without a step would leave its output unwritten.
  void check_steps(const Indices& rows, Index first_tentative, Index end) const {
    std::vector<bool> taken(end - first_tentative);
    Index previous = -1;
    for (Index row : rows) {
      require(first_tentative <= row && row < end, "a step must be a tentative row");
      require(parents[row] < first_tentative || parents[row] == previous, "a step must follow its parent");
      taken[row - first_tentative] = true;
      previous = row;
    }
    require(std::find(taken.begin(), taken.end(), false) == taken.end(), "each tentative row needs a step");
  }

  Indices parents, request_of;
  std::vector<Indices> steps;
  std::vector<ScanRequest> requests;
  Index last_seat = 0;
};

}  // namespace
}  // namespace foredraft
