// The module that Python imports.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "grids.h"
#include "program.h"

using namespace nb::literals;

namespace foredraft {
namespace {

Indices race_rows(Rows scores, Array<const Index, 2> token_ids, Array<const std::uint64_t, 1> keys) {
  const Index rows = extent(scores, 0), count = extent(scores, 1);
  const bool shared = extent(token_ids, 0) == 1;
  require(count > 0, "a race needs a column");
  require(has_shape(keys, rows) && has_shape(token_ids, shared ? 1 : rows, count),
          "each row needs a key, and each column a token id");
  check_memory({}, {scores, token_ids, keys});
  InKernels running;
  Indices winners(rows);
  for (Index row = 0; row < rows; ++row)
    winners[row] = race(scores.data() + row * count, token_ids.data() + (shared ? 0 : row * count), count, keys(row));
  return winners;
}

void search_grids(Array<const float, 2> groups, int bits, bool has_minimum, Rows grids) {
  const Index count = extent(groups, 0), size = extent(groups, 1);
  require(size == kMostGridSize || size == kMostGridSize / 2, "a group has 16 or 32 weights");
  require(2 <= bits && bits <= 8, "a code has from 2 to 8 bits");
  require(has_shape(grids, 3, count), "each group needs room for its scale, minimum and mean code");
  check_memory({grids}, {groups});
  nb::gil_scoped_release released;
  best_grids(groups.data(), count, size, bits, has_minimum, grids.data());
}

// An array is never converted: a kernel would write to the temporary copy, and a recording would keep reading it.
auto array(const char* name) { return nb::arg(name).noconvert(); }
auto optional_array(const char* name) { return nb::arg(name).noconvert().none(); }

}  // namespace
}  // namespace foredraft

NB_MODULE(_native, module) {
  using namespace foredraft;
  nb::set_leak_warnings(false);  // a model that is still referenced at exit is no leak
  module.def("supports", [](const std::string& isa) { return table_for(isa).has_value(); });
  module.def("made_by_intel", made_by_intel);
  module.def("column_bytes", [](Format format, std::int32_t depth) { return column_bytes(format, depth); });
  module.def("race", race_rows);  // it writes to no array and is never recorded, so it may convert them
  module.def("best_grids", search_grids, array("groups"), "bits"_a, "has_minimum"_a, array("grids"));
  module.def("begin_recording", begin_recording);
  module.def("end_recording", end_recording);
  module.def("seconds_in_kernels", [] { return seconds_in_kernels; });
  nb::class_<Program>(module, "Program").def("__len__", [](const Program& program) { return program.steps.size(); });
  nb::enum_<Format>(module, "Format")
      .value("FP32", Format::kFp32)
      .value("BF16", Format::kBf16)
      .value("BF16_PAIRS", Format::kBf16Pairs)
      .value("FP16", Format::kFp16)
      .value("SHORTS", Format::kShorts)
      .value("INT8", Format::kInt8)
      .value("MXFP4", Format::kMxfp4)
      .value("Q8_0", Format::kQ8_0)
      .value("Q4_0", Format::kQ4_0)
      .value("Q4_1", Format::kQ4_1)
      .value("Q5_0", Format::kQ5_0)
      .value("Q5_1", Format::kQ5_1)
      .value("Q4_K", Format::kQ4_K)
      .value("Q5_K", Format::kQ5_K)
      .value("Q6_K", Format::kQ6_K)
      .value("IQ4_NL", Format::kIq4Nl)
      .value("IQ4_XS", Format::kIq4Xs)
      .value("U4_G32", Format::kU4G32)
      .value("U4_G64", Format::kU4G64)
      .value("U4_G128", Format::kU4G128)
      .value("U8_G32", Format::kU8G32)
      .value("U8_G64", Format::kU8G64)
      .value("U8_G128", Format::kU8G128)
      .value("WIDE", Format::kWide)
      .value("WIDE_MIN", Format::kWideMin);
  nb::enum_<Activation>(module, "Activation")
      .value("SILU", Activation::kSilu)
      .value("SIGMOID", Activation::kSigmoid)
      .value("GELU", Activation::kGelu)
      .value("CLAMPED", Activation::kClamped);
  nb::enum_<Operation>(module, "Operation")
      .value("FILL", Operation::kFill)
      .value("SCALE", Operation::kScale)
      .value("SOFTCAP", Operation::kSoftcap)
      .value("ADD", Operation::kAdd)
      .value("MULTIPLY", Operation::kMultiply)
      .value("GATE", Operation::kGate);
  nb::class_<Gate>(module, "Gate").def(nb::init<Activation, float, float>());
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<ReadBytes, Format, Index, Index, Index, std::optional<Gate>, std::optional<Floats>,
                    std::optional<Floats>, float, Index, const std::optional<Orders>&, const Matrix*>(),
           array("panels"), "format"_a, "lanes"_a, "depth"_a, "width"_a, "gate"_a.none() = nb::none(),
           optional_array("bias") = nb::none(), optional_array("norm") = nb::none(), "epsilon"_a = 0.0f, "count"_a = 1,
           optional_array("orders") = nb::none(), "rest"_a.none() = nb::none());
  nb::class_<Router>(module, "Router")
      .def(nb::init<std::optional<Floats>, std::optional<Floats>, bool, bool, float>(), optional_array("choice_bias"),
           optional_array("scales"), "sigmoid"_a, "renormalised"_a, "epsilon"_a);
  nb::class_<Cache>(module, "Cache").def(nb::init<Stored, Stored>(), array("keys"), array("values"));
  nb::class_<Slots>(module, "Slots").def(nb::init<Indices>());
  nb::class_<Views>(module, "Views")
      .def(nb::init<Indices, std::vector<Indices>, const Indices&, const Indices&, std::vector<Indices>>());
  nb::class_<DeltaWeights>(module, "DeltaWeights")
      .def(nb::init<Index, Index, Rows, Floats, Floats, Floats, float>(), "key_heads"_a, "key_size"_a,
           array("convolution"), array("decay_rates"), array("decay_bias"), array("norm"), "epsilon"_a);
  nb::class_<Scan>(module, "Scan")
      .def(nb::init<const Indices&, const Indices&, const Indices&, Indices, std::vector<Indices>>());
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const std::string&, int, std::optional<bool>>(), "isa"_a, "threads"_a,
           "in_streams"_a.none() = nb::none())
      .def_prop_ro("lanes", &Kernels::lanes)
      .def_prop_ro("has_rounded_product", &Kernels::has_rounded_product)
      .def("run", run_program)
      .def("in_team", call_in_team, "function"_a, "most_threads"_a = kMaxThreads)
      .def("norm", Entry<&Kernels::norm>::call, array("input"), array("weight"), "epsilon"_a, array("output"))
      .def("combine", Entry<&Kernels::combine>::call, "operation"_a, array("values"), array("others"), "number"_a,
           "gate"_a, array("output"))
      .def("take_rows", Entry<&Kernels::take_rows>::call, array("values"), array("rows"), array("output"))
      .def("add_rows", Entry<&Kernels::add_rows>::call, array("addends"), array("rows"), array("output"))
      .def("linear", Entry<&Kernels::linear>::call, array("input"), "matrix"_a, array("output"), "add"_a)
      .def("pack", Entry<&Kernels::pack>::call, "format"_a, "depth"_a, array("values"), optional_array("scales"),
           array("panels"), "first_column"_a, "gated"_a)
      .def("matrix_rows", Entry<&Kernels::matrix_rows>::call, "matrix"_a, "ids"_a, array("output"))
      .def("rounded_product", Entry<&Kernels::rounded_product>::call, array("left"), "left_transposed"_a,
           array("right"), "right_transposed"_a, array("output"))
      .def("best", Entry<&Kernels::best>::call, array("logits"), array("columns"), array("chances"))
      .def("route", Entry<&Kernels::route>::call, array("scores"), "router"_a, array("weights"), array("places"),
           array("sources"), array("row_starts"))
      .def("grouped_linear", Entry<&Kernels::grouped_linear>::call, array("input"), "matrix"_a, array("row_starts"),
           array("output"))
      .def("add_weighted", Entry<&Kernels::add_weighted>::call, array("sources"), array("places"), array("weights"),
           array("output"))
      .def("delta_rule", Entry<&Kernels::delta_rule>::call, array("projected"), "weights"_a, array("states"),
           array("history"), "scan"_a, array("output"))
      .def("short_convolution", Entry<&Kernels::short_convolution>::call, array("projected"), array("taps"),
           optional_array("bias"), array("history"), "scan"_a, array("output"))
      .def("rotate_and_store", Entry<&Kernels::rotate_and_store>::call, array("qkv"), optional_array("rotation"),
           optional_array("query_norm"), optional_array("key_norm"), "norms_values"_a, "epsilon"_a, "cache"_a, "slots"_a)
      .def("rotate", Entry<&Kernels::rotate>::call, array("queries"), optional_array("rotation"), optional_array("norm"),
           "epsilon"_a, "head_size"_a)
      .def("attend", Entry<&Kernels::attend>::call, array("qkv"), "queries_only"_a, "cache"_a, "views"_a,
           "scale"_a.none(), optional_array("sinks"), array("output"));
}
