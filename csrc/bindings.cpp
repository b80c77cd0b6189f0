// The boundary with Python. Shapes and indices are checked here, so that the kernels need not.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace foredraft {
namespace {

using Floats = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Rows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Stored = nb::ndarray<nb::c_contig, nb::device::cpu>;  // fp32, or the bits of bf16 as int16
using Indices = std::vector<Index>;

constexpr int kMaxThreads = 1024;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Array>
Index extent(const Array& array, size_t axis) {
  return static_cast<Index>(array.shape(axis));
}

Index length(const Indices& indices) { return static_cast<Index>(indices.size()); }

bool holds_bf16(const Stored& array) {
  const bool bf16 = array.dtype() == nb::dtype<std::int16_t>();
  require(bf16 || array.dtype() == nb::dtype<float>(), "stored numbers must be float32, or bfloat16 bits as int16");
  return bf16;
}

const float* optional_vector(const std::optional<Floats>& vector, Index size) {
  require(!vector || extent(*vector, 0) == size, "a norm weight or bias has the wrong length");
  return vector ? vector->data() : nullptr;
}

float* scratch_floats(Index count) {
  thread_local std::vector<float> scratch;
  if (static_cast<Index>(scratch.size()) < count) scratch.resize(count);
  return scratch.data();
}

const KernelTable* table_for(const std::string& isa) {
#ifdef FOREDRAFT_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef FOREDRAFT_EMULATE_AVX512
  const bool avx512 = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f");
#endif
  if (isa == "avx512" && avx512) return &kAvx512;
  if (isa == "avx2" && avx2) return &kAvx2;
#endif
  return isa == "portable" ? &kPortable : nullptr;
}

struct Matrix {
  Matrix(Stored panels_, Index width, bool gated, std::optional<Floats> bias_, std::optional<Floats> norm_,
         float epsilon)
      : panels(panels_), bias(bias_), norm(norm_), width(width), gated(gated), bf16(holds_bf16(panels)),
        epsilon(epsilon) {
    require(panels.ndim() == 3 && panels.size() > 0, "panels must be [panels, depth, columns]");
    const Index per_panel = extent(panels, 2) / (gated ? 2 : 1), capacity = extent(panels, 0) * per_panel;
    require(width > capacity - per_panel && width <= capacity, "the width does not match the panels");
    optional_vector(bias, extent(panels, 0) * extent(panels, 2));
    optional_vector(norm, extent(panels, 1));
  }

  Stored panels;
  std::optional<Floats> bias, norm;
  Index width;
  bool gated, bf16;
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
    require(row_starts.size() == pages.size() + 1 && row_starts.front() == 0 && row_starts.back() == length(begins) &&
                std::is_sorted(row_starts.begin(), row_starts.end()),
            "row_starts must divide the rows among the page tables");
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

class Kernels {
 public:
  Kernels(const std::string& isa, int threads) : table_(table_for(isa)), threads_(threads) {
    require(table_, "this processor lacks that instruction set");
    require(threads > 0 && threads <= kMaxThreads, "the thread count is out of range");
  }

  Index lanes() const { return table_->lanes; }

  void norm(Rows input, Floats weight, float epsilon, Rows output) const {
    const Index rows = extent(input, 0), width = extent(input, 1);
    require(extent(weight, 0) == width && extent(output, 0) == rows && extent(output, 1) == width,
            "the norm's shapes differ");
    nb::gil_scoped_release released;
    table_->norm({input.data(), weight.data(), output.data(), rows, width, epsilon}, threads_);
  }

  void linear(Rows input, const Matrix& matrix, Rows output, bool add) const {
    const Index rows = extent(input, 0), depth = extent(input, 1);
    require(extent(matrix.panels, 2) == 2 * lanes(), "the matrix was packed for another instruction set");
    require(extent(matrix.panels, 1) == depth && extent(output, 0) == rows && extent(output, 1) == matrix.width,
            "the product's shapes differ");
    require(!(add && matrix.gated), "a gated product cannot add to its output");
    nb::gil_scoped_release released;
    const float* source = input.data();
    if (matrix.norm) {
      float* normed = scratch_floats(rows * depth);
      table_->norm({source, matrix.norm->data(), normed, rows, depth, matrix.epsilon}, threads_);
      source = normed;
    }
    const Epilogue epilogue = matrix.gated ? Epilogue::kGate : add ? Epilogue::kAdd : Epilogue::kStore;
    table_->linear({source, matrix.panels.data(), matrix.bias ? matrix.bias->data() : nullptr, output.data(), rows,
                    depth, matrix.width, extent(matrix.panels, 0), matrix.bf16, epilogue},
                   threads_);
  }

  void rotate_and_store(Rows qkv, Rows rotation, std::optional<Floats> query_norm, std::optional<Floats> key_norm,
                        float epsilon, const Cache& cache, const Slots& slots) const {
    const Index rows = extent(qkv, 0), size = cache.layer.head_size;
    require(extent(rotation, 0) == rows && extent(rotation, 1) == size, "each row needs a rotation of the head's size");
    require(length(slots.slots) == rows && slots.last_page < cache.num_pages, "each row needs a slot in the cache");
    const RotaryArgs args = {qkv.data(), rotation.data(), optional_vector(query_norm, size),
                             optional_vector(key_norm, size), slots.slots.data(), cache.layer, rows,
                             cache.query_heads(qkv), epsilon};
    nb::gil_scoped_release released;
    table_->rotate_and_store(args, threads_);
  }

  void attend(Rows qkv, const Cache& cache, const Views& views, Rows output) const {
    const Index rows = extent(qkv, 0), heads = cache.query_heads(qkv), group = heads / cache.layer.kv_heads;
    require(views.row_starts.back() == rows && views.last_page < cache.num_pages, "each row needs a view of the cache");
    require(extent(output, 0) == rows && extent(output, 1) == heads * cache.layer.head_size,
            "the attention output has the wrong shape");
    nb::gil_scoped_release released;
    std::vector<AttentionTask> tasks;
    for (size_t request = 0; request < views.pages.size(); ++request) {
      const Index begin = views.row_starts[request] * group, end = views.row_starts[request + 1] * group;
      for (Index kv_head = 0; kv_head < cache.layer.kv_heads; ++kv_head)
        for (Index query = begin; query < end; query += table_->tile_rows)
          tasks.push_back({query, std::min(table_->tile_rows, end - query), kv_head});
    }
    const Index score_stride = views.longest + kPageSize;
    const Index scratch_size = kMaxTileRows * 2 * (score_stride + cache.layer.value_stride);
    table_->attend({qkv.data(), output.data(), views.rows.data(), tasks.data(), scratch_floats(threads_ * scratch_size),
                    cache.layer, static_cast<Index>(tasks.size()), heads, score_stride, scratch_size},
                   threads_);
  }

 private:
  const KernelTable* table_;
  int threads_;
};

using Keys = nb::ndarray<const std::uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using TokenIds = nb::ndarray<const Index, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

Indices race_rows(Rows scores, TokenIds token_ids, Keys keys) {
  const Index rows = extent(scores, 0), count = extent(scores, 1);
  const bool shared = extent(token_ids, 0) == 1;
  require(extent(keys, 0) == rows && extent(token_ids, 1) == count && (shared || extent(token_ids, 0) == rows),
          "each row needs a key, and each column a token id");
  nb::gil_scoped_release released;
  Indices winners(rows);
  for (Index row = 0; row < rows; ++row)
    winners[row] = race(scores.data() + row * count, token_ids.data() + (shared ? 0 : row * count), count, keys(row));
  return winners;
}

}  // namespace
}  // namespace foredraft

// No array may be converted: a kernel would write to the temporary copy.
NB_MODULE(_native, module) {
  using namespace foredraft;
  nb::set_leak_warnings(false);  // a model that is still referenced at exit is no leak
  module.def("supports", [](const std::string& isa) { return table_for(isa) != nullptr; });
  module.def("race", race_rows);
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<Stored, Index, bool, std::optional<Floats>, std::optional<Floats>, float>(),
           "panels"_a.noconvert(), "width"_a, "gated"_a, "bias"_a.noconvert().none(), "norm"_a.noconvert().none(),
           "epsilon"_a);
  nb::class_<Cache>(module, "Cache").def(nb::init<Stored, Stored>(), "keys"_a.noconvert(), "values"_a.noconvert());
  nb::class_<Slots>(module, "Slots").def(nb::init<Indices>());
  nb::class_<Views>(module, "Views")
      .def(nb::init<Indices, std::vector<Indices>, const Indices&, const Indices&, std::vector<Indices>>());
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("lanes", &Kernels::lanes)
      .def("norm", &Kernels::norm, "input"_a.noconvert(), "weight"_a.noconvert(), "epsilon"_a, "output"_a.noconvert())
      .def("linear", &Kernels::linear, "input"_a.noconvert(), "matrix"_a, "output"_a.noconvert(), "add"_a)
      .def("rotate_and_store", &Kernels::rotate_and_store, "qkv"_a.noconvert(), "rotation"_a.noconvert(),
           "query_norm"_a.noconvert().none(), "key_norm"_a.noconvert().none(), "epsilon"_a, "cache"_a, "slots"_a)
      .def("attend", &Kernels::attend, "qkv"_a.noconvert(), "cache"_a, "views"_a, "output"_a.noconvert());
}
