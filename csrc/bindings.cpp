// The boundary with Python. Shapes, indices and addresses are checked here, so that the kernels need not.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "dispatch.h"
#include "operands.h"

using namespace nb::literals;

namespace foredraft {
namespace {

constexpr int kMaxThreads = 1024;

float* scratch_floats(Index count) {
  thread_local std::vector<float> scratch;
#ifdef __SANITIZE_ADDRESS__  // what an earlier call left would hide an overrun, or a read before a write
  scratch = std::vector<float>(count, NAN);
#endif
  if (static_cast<Index>(scratch.size()) < count) scratch.resize(count);
  return scratch.data();
}

float* aligned_scratch_floats(Index count) {
  constexpr Index line = 16;  // floats in a cache line
  float* start = scratch_floats(count + line);
  return start + -(reinterpret_cast<std::uintptr_t>(start) / sizeof(float)) % line;
}

class Kernels {
 public:
  Kernels(const std::string& isa, int threads) : table_(table_for(isa)), threads_(threads) {
    require(table_.has_value(), "this processor lacks that instruction set");
    require(threads > 0 && threads <= kMaxThreads, "the thread count is out of range");
  }

  Index lanes() const { return table_->lanes; }

  void norm(Rows input, Floats weight, float epsilon, Rows output) const {
    const Index rows = extent(input, 0), width = extent(input, 1);
    require(width > 0 && has_shape(weight, width) && has_shape(output, rows, width), "the norm's shapes differ");
    check_memory({output}, {input, weight});
    nb::gil_scoped_release released;
    table_->norm({input.data(), weight.data(), output.data(), rows, width, epsilon}, threads_);
  }

  void gate(Rows values, Rows gates) const {
    const Index rows = extent(values, 0), width = extent(values, 1), gate_width = extent(gates, 1);
    require(width > 0 && (has_shape(gates, rows, width) || has_shape(gates, rows, 1)), "the gate's shapes differ");
    check_memory({values}, {gates});
    nb::gil_scoped_release released;
    table_->gate({values.data(), gates.data(), rows, width, gate_width}, threads_);
  }

  void best(Rows logits, Array<Index, 2> columns, Rows chances) const {
    const Index rows = extent(logits, 0), width = extent(logits, 1), count = extent(columns, 1);
    require(has_shape(columns, rows, count) && has_shape(chances, rows, count) && 0 < count && count <= width,
            "each row needs room for between one and all of its columns");
    check_memory({columns, chances}, {logits});
    nb::gil_scoped_release released;
    table_->best({logits.data(), columns.data(), chances.data(), rows, width, count}, threads_);
  }

  void add_weighted(Rows sources, const Indices& places, Rows weights, Rows output) const {
    const Index rows = extent(output, 0), terms = extent(weights, 1), width = extent(output, 1);
    require(width > 0 && extent(sources, 1) == width && extent(weights, 0) == rows, "the sum's shapes differ");
    require(places.size() == weights.size() && all_below(places, extent(sources, 0)),
            "each weight needs a row of the sources");
    check_memory({output}, {sources, weights});
    nb::gil_scoped_release released;
    table_->add_weighted({sources.data(), places.data(), weights.data(), output.data(), rows, terms, width}, threads_);
  }

  void linear(Rows input, const Matrix& matrix, Rows output, bool add) const {
    nb::gil_scoped_release released;
    multiply(input, matrix, nullptr, output, add);
  }

  void grouped_linear(Rows input, const Matrix& matrix, const Indices& matrices, const Indices& row_starts,
                      Rows output) const {
    require(divides(row_starts, length(matrices), extent(input, 0)) && all_below(matrices, matrix.count),
            "row_starts must divide the rows among the matrices");
    nb::gil_scoped_release released;
    const RowGroups groups = {matrices.data(), row_starts.data(), length(matrices)};
    multiply(input, matrix, &groups, output, false);
  }

  bool has_rounded_product() const { return table_->rounded_product; }

  void rounded_product(Rows left, bool left_transposed, Rows right, bool right_transposed, Rows output) const {
    const Index rows = extent(left, left_transposed), width = extent(right, right_transposed);
    const Index depth = extent(left, !left_transposed);
    require(has_rounded_product(), "this instruction set has no rounded product");
    require(depth > 0 && width > 0 && extent(right, !right_transposed) == depth && has_shape(output, rows, width),
            "the product's shapes differ");
    check_memory({output}, {left, right});
    nb::gil_scoped_release released;
    const Index block = kBlockVectors * table_->lanes;
    const auto in_blocks = [block](Index lines) { return (lines + block - 1) / block * block; };
    const Index lines = in_blocks(rows) + in_blocks(width), steps = paired_steps(depth, table_->lanes);
    float* scales = aligned_scratch_floats(lines * (1 + steps));
    auto* pairs = reinterpret_cast<std::uint32_t*>(scales + lines);
    table_->rounded_product(
        {{left.data(), pairs, scales, rows, left_transposed},
         {right.data(), pairs + in_blocks(rows) * steps, scales + in_blocks(rows), width, right_transposed},
         output.data(), depth},
        threads_);
  }

  void rotate_and_store(Rows qkv, Rows rotation, std::optional<Floats> query_norm, std::optional<Floats> key_norm,
                        float epsilon, const Cache& cache, const Slots& slots) const {
    const Index rows = extent(qkv, 0), size = cache.layer.head_size;
    require(extent(rotation, 0) == rows && extent(rotation, 1) <= size && extent(rotation, 1) % 2 == 0,
            "each row needs a rotation of whole pairs within a head");
    require(length(slots.slots) == rows && slots.last_page < cache.num_pages, "each row needs a slot in the cache");
    check_memory({qkv, cache.keys, cache.values}, {rotation, query_norm, key_norm});
    const RotaryArgs args = {qkv.data(), rotation.data(), optional_vector(query_norm, size),
                             optional_vector(key_norm, size), slots.slots.data(), cache.layer, rows,
                             cache.query_heads(qkv), extent(rotation, 1), epsilon};
    nb::gil_scoped_release released;
    table_->rotate_and_store(args, threads_);
  }

  void attend(Rows qkv, const Cache& cache, const Views& views, Rows output) const {
    const Index rows = extent(qkv, 0), heads = cache.query_heads(qkv), group = heads / cache.layer.kv_heads;
    require(views.row_starts.back() == rows && views.last_page < cache.num_pages, "each row needs a view of the cache");
    require(has_shape(output, rows, heads * cache.layer.head_size), "the attention output has the wrong shape");
    check_memory({output}, {qkv, cache.keys, cache.values});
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

  void delta_rule(Rows projected, const DeltaWeights& weights, Array<float, 5> states, Array<float, 3> history,
                  const Scan& scan, Rows output) const {
    const DeltaSizes& sizes = weights.sizes;
    const Index rows = length(scan.parents), panel_size = sizes.key_size * kStateColumns, seats = extent(states, 0);
    require(has_shape(projected, rows, sizes.projected_width()) &&
                has_shape(output, rows, sizes.value_heads * sizes.value_size) &&
                has_shape(states, seats, sizes.value_heads, sizes.state_panels(), sizes.key_size, kStateColumns) &&
                has_shape(history, seats, sizes.kernel_size - 1, sizes.channels()),
            "the delta rule's shapes differ");
    require(scan.last_seat < seats, "each request needs a seat in the states");
    check_memory({states, history, output},
                 {projected, weights.convolution, weights.decay_rates, weights.decay_bias, weights.norm});
    nb::gil_scoped_release released;
    float* trials = scratch_floats(threads_ * panel_size + rows * sizes.mixed_width());
    table_->delta_rule({projected.data(), output.data(), states.data(), history.data(), weights.convolution.data(),
                        weights.decay_rates.data(), weights.decay_bias.data(), weights.norm.data(),
                        scan.requests.data(), scan.request_of.data(), scan.parents.data(),
                        trials + threads_ * panel_size, trials, sizes, rows, Index(scan.requests.size()),
                        weights.epsilon},
                       threads_);
  }

 private:
  void multiply(const Rows& input, const Matrix& matrix, const RowGroups* groups, const Rows& output, bool add) const {
    const Index rows = extent(input, 0), depth = extent(input, 1);
    const Multiply kernels[] = {table_->fp32, table_->bf16, table_->bf16_pairs, table_->integers.int8,
                                table_->integers.int4};
    const Multiply kernel = kernels[static_cast<int>(matrix.format)];
    require(kernel && matrix.lanes == lanes(), "the matrix was packed for another instruction set");
    require(matrix.depth == depth && has_shape(output, rows, matrix.width), "the product's shapes differ");
    require(!(add && matrix.gated), "a gated product cannot add to its output");
    check_memory({output}, {input, matrix.panels, matrix.bias, matrix.norm});
    const Index num_normed = matrix.norm ? std::max<Index>(rows, threads_) * depth : 0;
    float* normed = scratch_floats(num_normed + rows * (depth + kGroupSize) / 2);
    const Epilogue epilogue = matrix.gated ? Epilogue::kGate : add ? Epilogue::kAdd : Epilogue::kStore;
    kernel({input.data(), matrix.panels.data(), matrix.bias ? matrix.bias->data() : nullptr,
            matrix.norm ? matrix.norm->data() : nullptr, output.data(), normed, normed + num_normed, rows, depth,
            matrix.width, matrix.num_panels, extent(matrix.panels, 1), matrix.epsilon, epilogue},
           groups, threads_);
  }

  std::optional<KernelTable> table_;
  int threads_;
};

Indices race_rows(Rows scores, Array<const Index, 2> token_ids, Array<const std::uint64_t, 1> keys) {
  const Index rows = extent(scores, 0), count = extent(scores, 1);
  const bool shared = extent(token_ids, 0) == 1;
  require(count > 0, "a race needs a column");
  require(has_shape(keys, rows) && has_shape(token_ids, shared ? 1 : rows, count),
          "each row needs a key, and each column a token id");
  check_memory({}, {scores, token_ids, keys});
  nb::gil_scoped_release released;
  Indices winners(rows);
  for (Index row = 0; row < rows; ++row)
    winners[row] = race(scores.data() + row * count, token_ids.data() + (shared ? 0 : row * count), count, keys(row));
  return winners;
}

}  // namespace
}  // namespace foredraft

// Only `race`, which writes to no array, may convert one. Any other kernel would write to the temporary copy.
NB_MODULE(_native, module) {
  using namespace foredraft;
  nb::set_leak_warnings(false);  // a model that is still referenced at exit is no leak
  module.def("supports", [](const std::string& isa) { return table_for(isa).has_value(); });
  module.def("made_by_intel", made_by_intel);
  module.def("race", race_rows);
  nb::enum_<Format>(module, "Format")
      .value("FP32", Format::kFp32)
      .value("BF16", Format::kBf16)
      .value("BF16_PAIRS", Format::kBf16Pairs)
      .value("INT8", Format::kInt8)
      .value("INT4", Format::kInt4);
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<Panels, Format, Index, Index, Index, bool, std::optional<Floats>, std::optional<Floats>, float,
                    Index>(),
           "panels"_a.noconvert(), "format"_a, "lanes"_a, "depth"_a, "width"_a, "gated"_a = false,
           "bias"_a.noconvert().none() = nb::none(), "norm"_a.noconvert().none() = nb::none(), "epsilon"_a = 0.0f,
           "count"_a = 1);
  nb::class_<Cache>(module, "Cache").def(nb::init<Stored, Stored>(), "keys"_a.noconvert(), "values"_a.noconvert());
  nb::class_<Slots>(module, "Slots").def(nb::init<Indices>());
  nb::class_<Views>(module, "Views")
      .def(nb::init<Indices, std::vector<Indices>, const Indices&, const Indices&, std::vector<Indices>>());
  nb::class_<DeltaWeights>(module, "DeltaWeights")
      .def(nb::init<Index, Index, Rows, Floats, Floats, Floats, float>(), "key_heads"_a, "key_size"_a,
           "convolution"_a.noconvert(), "decay_rates"_a.noconvert(), "decay_bias"_a.noconvert(), "norm"_a.noconvert(),
           "epsilon"_a);
  nb::class_<Scan>(module, "Scan")
      .def(nb::init<const Indices&, const Indices&, const Indices&, Indices, std::vector<Indices>>());
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("lanes", &Kernels::lanes)
      .def("norm", &Kernels::norm, "input"_a.noconvert(), "weight"_a.noconvert(), "epsilon"_a, "output"_a.noconvert())
      .def("linear", &Kernels::linear, "input"_a.noconvert(), "matrix"_a, "output"_a.noconvert(), "add"_a)
      .def_prop_ro("has_rounded_product", &Kernels::has_rounded_product)
      .def("rounded_product", &Kernels::rounded_product, "left"_a.noconvert(), "left_transposed"_a,
           "right"_a.noconvert(), "right_transposed"_a, "output"_a.noconvert())
      .def("best", &Kernels::best, "logits"_a.noconvert(), "columns"_a.noconvert(), "chances"_a.noconvert())
      .def("gate", &Kernels::gate, "values"_a.noconvert(), "gates"_a.noconvert())
      .def("add_weighted", &Kernels::add_weighted, "sources"_a.noconvert(), "places"_a, "weights"_a.noconvert(),
           "output"_a.noconvert())
      .def("grouped_linear", &Kernels::grouped_linear, "input"_a.noconvert(), "matrix"_a, "matrices"_a, "row_starts"_a,
           "output"_a.noconvert())
      .def("delta_rule", &Kernels::delta_rule, "projected"_a.noconvert(), "weights"_a, "states"_a.noconvert(),
           "history"_a.noconvert(), "scan"_a, "output"_a.noconvert())
      .def("rotate_and_store", &Kernels::rotate_and_store, "qkv"_a.noconvert(), "rotation"_a.noconvert(),
           "query_norm"_a.noconvert().none(), "key_norm"_a.noconvert().none(), "epsilon"_a, "cache"_a, "slots"_a)
      .def("attend", &Kernels::attend, "qkv"_a.noconvert(), "cache"_a, "views"_a, "output"_a.noconvert());
}
