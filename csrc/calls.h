// The kernels as Python calls them. Shapes, indices and addresses are checked here, so that the kernels need not.
//
// None of it touches the interpreter, whose lock is released around each call.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "attention_plan.h"
#include "dispatch.h"
#include "operands.h"
#include "packing.h"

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
  // `in_streams` overrules the processor's choice, so that tests reach both ways on any.
  Kernels(const std::string& isa, int threads, std::optional<bool> in_streams)
      : table_(table_for(isa)), threads_(threads), in_streams_(in_streams.value_or(streams_pay())) {
    require(table_.has_value(), "this processor lacks that instruction set");
    require(threads > 0 && threads <= kMaxThreads, "the thread count is out of range");
  }

  Kernels with_at_most(int threads) const {
    Kernels fewer = *this;
    fewer.threads_ = std::clamp(threads, 1, threads_);
    return fewer;
  }

  int threads() const { return threads_; }
  Index lanes() const { return table_->lanes; }

  void norm(const Columns& input, const Floats& weight, float epsilon, const Rows& output) const {
    const Index rows = extent(input, 0), width = extent(input, 1), run = extent(weight, 0);
    require(width > 0 && run > 0 && width % run == 0 && has_shape(output, rows, width), "the norm's shapes differ");
    check_memory({output}, {input, weight});
    table_->norm({strided(input), weight.data(), output.data(), rows, width, run, epsilon}, threads_);
  }

  // An operation that reads no others is handed its values for them.
  void combine(Operation operation, const Columns& values, const Columns& others, float number, const Gate& gate,
               const Columns& output) const {
    const Index rows = extent(values, 0), width = extent(values, 1);
    require(width > 0 && has_shape(output, rows, width) && (has_shape(others, rows, width) || has_shape(others, rows, 1)),
            "the operands' shapes differ");
    check_memory({output}, {values, others});
    table_->combine({operation, strided(values), strided(others), strided(output), rows, width, extent(others, 1) == 1,
                     number, gate},
                    threads_);
  }

  void take_rows(const Columns& values, const Table& table, const Rows& output) const {
    check_memory({output}, {values, table});
    const Indices rows = copy_of(table);
    const Index width = extent(values, 1);
    require(width > 0 && has_shape(output, length(rows), width), "the rows' shapes differ");
    require(all_below(rows, extent(values, 0)), "a row is out of range");
    const Strided source = strided(values);
    for (Index row = 0; row < length(rows); ++row) std::copy_n(source.row(rows[row]), width, output.data() + row * width);
  }

  void add_rows(const Columns& addends, const Table& table, const Rows& output) const {
    check_memory({output}, {addends, table});
    const Indices rows = copy_of(table);
    const Index width = extent(output, 1);
    require(width > 0 && has_shape(addends, length(rows), width), "the rows' shapes differ");
    require(all_below(rows, extent(output, 0)), "a row is out of range");
    const Strided source = strided(addends);
    for (Index row = 0; row < length(rows); ++row)
      for (Index i = 0; i < width; ++i) output.data()[rows[row] * width + i] += source.row(row)[i];
  }

  void route(const Rows& scores, const Router& router, const Rows& weights, const Table& places, const Table& sources,
             const Table& row_starts) const {
    const Index rows = extent(scores, 0), experts = extent(scores, 1), per_token = extent(weights, 1);
    require(0 < per_token && per_token <= experts && extent(weights, 0) == rows && places.size() == weights.size() &&
                sources.size() == weights.size() && extent(row_starts, 0) - 1 == experts,
            "the routing's shapes differ");
    check_memory({weights, places, sources, row_starts}, {scores, router.choice_bias, router.scales});
    foredraft::route({scores.data(), optional_vector(router.choice_bias, experts),
                      optional_vector(router.scales, experts), weights.data(), places.data(), sources.data(),
                      row_starts.data(), rows, experts, per_token, router.sigmoid, router.renormalised, router.epsilon});
  }

  void best(const Rows& logits, const Array<Index, 2>& columns, const Rows& chances) const {
    const Index rows = extent(logits, 0), width = extent(logits, 1), count = extent(columns, 1);
    require(has_shape(columns, rows, count) && has_shape(chances, rows, count) && 0 < count && count <= width,
            "each row needs room for between one and all of its columns");
    check_memory({columns, chances}, {logits});
    table_->best({logits.data(), columns.data(), chances.data(), rows, width, count}, threads_);
  }

  void add_weighted(const Rows& sources, const Table& table, const Rows& weights, const Rows& output) const {
    check_memory({output}, {sources, table, weights});
    const Indices places = copy_of(table);
    const Index rows = extent(output, 0), terms = extent(weights, 1), width = extent(output, 1);
    require(width > 0 && extent(sources, 1) == width && extent(weights, 0) == rows, "the sum's shapes differ");
    require(places.size() == weights.size() && all_below(places, extent(sources, 0)),
            "each weight needs a row of the sources");
    table_->add_weighted({sources.data(), places.data(), weights.data(), output.data(), rows, terms, width}, threads_);
  }

  void linear(const Rows& input, const Matrix& matrix, const Rows& output, bool add) const {
    multiply(input, matrix, nullptr, output, add);
  }

  void matrix_rows(const Matrix& matrix, const Indices& ids, const Rows& output) const {
    require(!matrix.gate && !matrix.rest, "only a single matrix gives its rows");
    require(all_below(ids, matrix.width), "the matrix has no such row");
    require(has_shape(output, length(ids), matrix.depth), "the rows' shapes differ");
    check_memory({output}, {matrix.panels, matrix.bias, matrix.norm});
    float* stored = scratch_floats(matrix.stored_depth);
    for (Index row = 0; row < length(ids); ++row) {
      float* target = output.data() + row * matrix.depth;
      unpack_column(matrix.panels.data(), matrix.format, matrix.lanes, matrix.stored_depth, ids[row],
                    matrix.order ? stored : target);
      if (!matrix.order) continue;
      std::fill_n(target, matrix.depth, 0.0f);
      for (Index i = 0; i < matrix.stored_depth; ++i)
        if (const Index input = (*matrix.order)[i]; input >= 0) target[input] = stored[i];
    }
  }

  // The rows become the panels' columns from `first_column` on. Gated ones skip every second half of a panel.
  void pack(Format format, Index depth, const ReadBytes& values, const std::optional<ReadBytes>& scales,
            const Array<std::uint8_t, 2>& panels, Index first_column, bool gated) const {
    const Index rows = extent(values, 0), columns = check_panels(panels, format, lanes(), depth) * 2 * lanes();
    require(extent(values, 1) == source_bytes(format, depth) && scales.has_value() == has_scales_apart(format) &&
                (!scales || has_shape(*scales, rows, (depth + kGroupSize - 1) / kGroupSize * 2)),
            "the rows do not fit their format and depth");
    const Index skipped = gated && rows ? (rows - 1) / lanes() * lanes() : 0;
    require(0 <= first_column && first_column <= columns - rows - skipped, "the rows do not fit in the panels");
    check_memory({panels}, {values, scales});
    foredraft::pack({values.data(), scales ? scales->data() : nullptr, panels.data(), format, lanes(), rows, depth,
                     first_column, gated},
                    threads_);
  }

  // Matrix m takes the rows from entry m of the table up to the next. One that has no rows is not read.
  void grouped_linear(const Rows& input, const Matrix& matrix, const Table& table, const Rows& output) const {
    check_memory({output}, {table});
    const Indices all_starts = copy_of(table);
    require(divides(all_starts, matrix.count, extent(input, 0)), "row_starts must divide the rows among the matrices");
    Indices matrices, row_starts = {0};
    for (Index index = 0; index < matrix.count; ++index) {
      if (all_starts[index] == all_starts[index + 1]) continue;
      matrices.push_back(index);
      row_starts.push_back(all_starts[index + 1]);
    }
    const RowGroups groups = {matrices.data(), row_starts.data(), length(matrices)};
    multiply(input, matrix, &groups, output, false);
  }

  bool has_rounded_product() const { return table_->rounded_product; }

  void rounded_product(const Rows& left, bool left_transposed, const Rows& right, bool right_transposed,
                       const Rows& output) const {
    const Index rows = extent(left, left_transposed), width = extent(right, right_transposed);
    const Index depth = extent(left, !left_transposed);
    require(has_rounded_product(), "this instruction set has no rounded product");
    require(depth > 0 && width > 0 && extent(right, !right_transposed) == depth && has_shape(output, rows, width),
            "the product's shapes differ");
    check_memory({output}, {left, right});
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

  void rotate_and_store(const Rows& qkv, const std::optional<Rows>& rotation, const std::optional<Floats>& query_norm,
                        const std::optional<Floats>& key_norm, bool norms_values, float epsilon, const Cache& cache,
                        const Slots& slots) const {
    const Index rows = extent(qkv, 0), size = cache.layer.head_size, rotated = rotated_channels(rotation, rows, size);
    require(length(slots.slots) == rows && slots.last_page < cache.num_pages, "each row needs a slot in the cache");
    check_memory({qkv, cache.keys, cache.values}, {rotation, query_norm, key_norm});
    table_->rotate_and_store({qkv.data(), rotation ? rotation->data() : nullptr, optional_vector(query_norm, size),
                              optional_vector(key_norm, size), slots.slots.data(), cache.layer, rows,
                              cache.query_heads(qkv), rotated, epsilon, norms_values},
                             threads_);
  }

  void rotate(const Rows& queries, const std::optional<Rows>& rotation, const std::optional<Floats>& norm,
              float epsilon, Index size) const {
    const Index rows = extent(queries, 0), width = extent(queries, 1);
    require(0 < size && size <= width && width % size == 0, "the rows do not hold whole heads");
    const Index rotated = rotated_channels(rotation, rows, size);
    check_memory({queries}, {rotation, norm});
    const CacheLayer none = {nullptr, nullptr, 0, size, 0, Format::kFp32};
    table_->rotate_and_store({queries.data(), rotation ? rotation->data() : nullptr, optional_vector(norm, size), nullptr,
                              nullptr, none, rows, width / size, rotated, epsilon},
                             threads_);
  }

  void attend(const Rows& qkv, bool queries_only, const Cache& cache, const Views& views, std::optional<float> scale,
              const std::optional<Floats>& sinks, const Rows& output) const {
    const Index rows = extent(qkv, 0), size = cache.layer.head_size;
    const Index heads = cache.query_heads(qkv, queries_only);
    require(views.row_starts.back() == rows && views.last_page < cache.num_pages, "each row needs a view of the cache");
    require(has_shape(output, rows, heads * cache.layer.head_size), "the attention output has the wrong shape");
    check_memory({output}, {qkv, cache.keys, cache.values, sinks});
    const AttentionPlan plan(views.rows, views.row_starts, cache.layer, heads, table_->tile_rows, threads_);
    const bool fits_bf16 = cache.layer.format == Format::kBf16 || cache.layer.format == Format::kInt8;
    (fits_bf16 && table_->attend_in_pairs ? table_->attend_in_pairs : table_->attend)(
        plan.arguments(qkv.data(), extent(qkv, 1) / size, scale.value_or(1.0f / std::sqrt(float(size))),
                       optional_vector(sinks, heads), output.data(), aligned_scratch_floats(plan.num_floats())),
        threads_);
  }

  void delta_rule(const Rows& projected, const DeltaWeights& weights, const Array<float, 5>& states,
                  const Array<float, 3>& history, const Scan& scan, const Rows& output) const {
    const DeltaSizes& sizes = weights.sizes;
    const Index rows = length(scan.parents), panel_size = sizes.key_size * kStateColumns, seats = extent(states, 0);
    require(has_shape(projected, rows, sizes.projected_width()) &&
                has_shape(output, rows, sizes.value_heads * sizes.value_size) &&
                has_shape(states, seats, sizes.value_heads, sizes.state_panels(), sizes.key_size, kStateColumns) &&
                has_shape(history, seats, sizes.kernel_size - 1, sizes.channels()),
            "the delta rule's shapes differ");
    const Convolution convolution =
        scan.convolution(projected.data(), sizes.projected_width(), weights.convolution, history);
    check_memory({states, history, output},
                 {projected, weights.convolution, weights.decay_rates, weights.decay_bias, weights.norm});
    float* trials = scratch_floats(threads_ * panel_size + rows * sizes.mixed_width());
    table_->delta_rule({projected.data(), output.data(), states.data(), weights.decay_rates.data(),
                        weights.decay_bias.data(), weights.norm.data(), trials + threads_ * panel_size, trials,
                        convolution, sizes, rows, weights.epsilon},
                       threads_);
  }

  void short_convolution(const Rows& projected, const Rows& taps, const std::optional<Floats>& bias,
                         const Array<float, 3>& history, const Scan& scan, const Rows& output) const {
    const Index rows = length(scan.parents), channels = extent(taps, 1);
    require(taps.size() > 0 && has_shape(projected, rows, 3 * channels) && has_shape(output, rows, channels),
            "the convolution's shapes differ");
    check_memory({history, output}, {projected, taps, bias});
    float* gated = scratch_floats(rows * channels);
    table_->short_convolution({projected.data(), optional_vector(bias, channels), gated, output.data(),
                               scan.convolution(gated, channels, taps, history), rows},
                              threads_);
  }

 private:
  static Index rotated_channels(const std::optional<Rows>& rotation, Index rows, Index head_size) {
    if (!rotation) return 0;
    const Index channels = extent(*rotation, 1);
    require(extent(*rotation, 0) == rows && channels <= head_size && channels % 2 == 0,
            "each row needs a rotation of whole pairs within a head");
    return channels;
  }

  Multiply product_of(const Matrix& matrix) const {
    const Multiply plain[] = {table_->fp32, table_->bf16, table_->bf16_pairs, table_->fp16, table_->shorts};
    return is_quantised(matrix.format) ? table_->integers : plain[static_cast<int>(matrix.format)];
  }

  void multiply(const Rows& input, const Matrix& matrix, const RowGroups* groups, const Rows& output, bool add) const {
    const Index rows = extent(input, 0), depth = extent(input, 1);
    require(matrix.depth == depth && has_shape(output, rows, matrix.whole_width()), "the product's shapes differ");
    require(!(add && matrix.gate), "a gated product cannot add to its output");
    Index num_normed = 0, num_groups = 0;
    for (const Matrix* part = &matrix; part; part = part->rest.get()) {
      require(product_of(*part) && part->lanes == lanes(), "the matrix was packed for another instruction set");
      check_memory({output}, {input, part->panels, part->bias, part->norm});
      const Index normed_rows = is_quantised(part->format) ? threads_ : std::max<Index>(rows, threads_);
      if (part->norm) num_normed = std::max(num_normed, normed_rows * depth);
      num_groups = std::max(num_groups, rows * ((part->stored_depth + kGroupSize - 1) / kGroupSize));
    }
    float* converted = aligned_scratch_floats(num_groups * kConvertedFloats + num_normed);
    float* normed = converted + num_groups * kConvertedFloats;
    const Epilogue epilogue = matrix.gate ? Epilogue::kGate : add ? Epilogue::kAdd : Epilogue::kStore;
    Strided columns = {output.data(), extent(output, 1)};
    bool prepared = false;
    for (const Matrix* part = &matrix; part && rows; prepared = part->prepares_rest, part = part->rest.get()) {
      product_of(*part)({input.data(), part->panels.data(), part->bias ? part->bias->data() : nullptr,
                         part->norm ? part->norm->data() : nullptr, part->order ? part->order->data() : nullptr,
                         columns, normed, converted, part->format, rows, depth, part->stored_depth,
                         part->width, part->num_panels, extent(part->panels, 1), part->epsilon, epilogue,
                         part->gate.value_or(Gate{}), prepared, in_streams_},
                        groups, threads_);
      columns.first += part->width;
    }
  }

  std::optional<KernelTable> table_;
  int threads_;
  bool in_streams_;
};

}  // namespace
}  // namespace foredraft
