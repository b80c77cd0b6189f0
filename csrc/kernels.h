// What the bindings hand to a kernel. Every pointer and index here has already been checked.
#pragma once

#include <cstdint>

#include "layouts.h"

namespace foredraft {

constexpr Index kPageSize = 32;     // cache slots per page; a multiple of every panel width
constexpr Index kMaxTileRows = 12;  // the tallest tile of any instruction set
constexpr Index kStateColumns = 32;  // in a panel of a recurrent state; a multiple of every vector width

struct Bf16 {
  std::uint16_t bits;
};

struct Fp16 {
  std::uint16_t bits;
};

// Some columns of each row of a wider array.
struct Strided {
  float* first;
  Index stride;

  [[gnu::always_inline]] float* row(Index index) const { return first + index * stride; }
};

struct NormArgs {
  Strided input;        // [rows, width]
  const float* weight;  // [run]
  float* output;        // [rows, width]
  Index rows, width;
  Index run;  // columns that are normed together; it divides the width
  float epsilon;
};

enum class Activation { kSilu, kSigmoid, kGelu, kClamped };

struct Gate {
  Activation activation = Activation::kSilu;
  float slope = 0, limit = 0;  // of the clamped one
};

// With v for a value, o for the other and n for the number: n, v * n, n * tanh(v / n), v + n * o, v * o, v gated by o.
enum class Operation { kFill, kScale, kSoftcap, kAdd, kMultiply, kGate };

struct CombineArgs {
  Operation operation;
  Strided values, others, output;  // [rows, width]
  Index rows, width;
  bool one_other;  // whether a row has one other for all of its values
  float number;
  Gate gate;
};

struct RouteArgs {
  const float* scores;       // [rows, experts]
  const float* choice_bias;  // [experts], or null
  const float* scales;       // [experts], or null
  float* weights;            // [rows, per_token]
  Index* places;             // [rows, per_token]: where each choice lies when all are sorted by expert
  Index* sources;            // [rows * per_token]: the row of each sorted choice
  Index* row_starts;         // [experts + 1]: where each expert's sorted choices begin
  Index rows, experts, per_token;
  bool sigmoid, renormalised;
  float epsilon;
};

struct WeightedSumArgs {
  const float* sources;  // [any number, width]
  const Index* places;   // [rows, terms]: rows of the sources
  const float* weights;  // [rows, terms]
  float* output;         // [rows, width]
  Index rows, terms, width;
};

struct BestArgs {
  const float* logits;  // [rows, width]
  Index* columns;       // [rows, count]
  float* chances;       // [rows, count]
  Index rows, width, count;
};

enum class Epilogue { kStore, kAdd, kGate };

struct InputGroup {
  std::int8_t values[kGroupSize];
  float scale;
  float negated_totals[2];        // of the numbers that it stands for: all, and the second half
  std::uint32_t negated_sums[3];  // of its values: all, and each half
};

// The same with the signs apart, for AVX2's tiles. `values` are magnitudes, and `negated_sums` count only the negative.
struct SplitGroup : InputGroup {
  std::int8_t signs[kGroupSize];  // -1 or 0
};

// What a group of inputs takes in the largest converted form.
constexpr Index kConvertedFloats = sizeof(SplitGroup) / sizeof(float);

struct LinearArgs {
  const float* input;         // [rows, depth]
  const void* panels;         // [matrices, num_panels, panel_bytes], as in layouts.h
  const float* bias;          // [matrices, num_panels, 2 * lanes], or null
  const float* norm;          // [depth], or null
  const std::int32_t* order;  // [matrices, stored_depth]: the input of each quantised weight, or -1 for zero; or null
  Strided output;             // [rows, width]
  float* normed;              // scratch: [threads, depth], and a row for each of the input's unless it is converted
  void* converted;            // scratch: for each row, kConvertedFloats for each group of the stored depth
  Format format;
  Index rows, depth, stored_depth, width, num_panels, panel_bytes;
  float epsilon;
  Epilogue epilogue;
  Gate gate = {};
  bool prepared = false;   // whether the scratch holds the input already, as a product of the same kind left it
  bool in_streams = true;  // whether a lone row reads several narrow panels side by side
};

struct RowGroups {
  const Index* matrices;    // [count]
  const Index* row_starts;  // [count + 1]
  Index count;
};

constexpr Index kBlockVectors = 6;  // hold one step of a block of a rounded operand, whose lines lie side by side

// Each vector of a line's numbers is paired with the next, lane by lane.
[[gnu::always_inline]] inline Index paired_steps(Index depth, Index lanes) {
  return (depth + 2 * lanes - 1) / (2 * lanes) * lanes;
}

struct RoundedOperand {
  const float* values;   // [lines, depth], or [depth, lines] if transposed
  std::uint32_t* pairs;  // scratch: [blocks, paired_steps, kBlockVectors * lanes]
  float* scales;         // scratch: [blocks, kBlockVectors * lanes]
  Index lines;
  bool transposed;
};

struct RoundedArgs {
  RoundedOperand left, right;
  float* output;  // [left.lines, right.lines]
  Index depth;
};

using RoundedProduct = void (*)(const RoundedArgs&, int threads);

// An 8-bit cache has a bf16 scale for each key and each value of a head. They follow a page's keys as four more rows:
// the low and the high bytes of the keys' scales, and then those of the values'.
constexpr Index kScaleRows = 4;
constexpr Index kMostScaledChannels = 1024;
constexpr float kLeastScaled = 1e-30f;  // a key or value with no number this large is stored as zero

struct CacheLayer {
  void* keys;    // [pages, kv_heads, head_size and any rows of scales, kPageSize]
  void* values;  // [pages, kv_heads, kPageSize, value_stride]
  Index kv_heads, head_size, value_stride;
  Format format;  // kFp32, kBf16, kFp16 or kInt8
};

struct RotaryArgs {
  float* qkv;               // [rows, query_heads + 2 * kv_heads, head_size]
  const float* rotation;    // [rows, rotated]: the cosines, then the sines
  const float* query_norm;  // [head_size], or null
  const float* key_norm;    // [head_size], or null
  const Index* slots;       // [rows]; unread if the cache has no heads, for rows of queries alone
  CacheLayer cache;
  Index rows, query_heads;
  Index rotated;  // how many of a head's first channels turn
  float epsilon;
  bool norms_values = false;
};

// A row reads its request's cache entries [begin, end), then the entries in its branch.
struct RowView {
  const Index* pages;
  const Index* branch;  // ascending, none below end
  Index begin, end, branch_size;

  [[gnu::always_inline]] Index count() const { return end - begin + branch_size; }
  [[gnu::always_inline]] Index reach() const { return branch_size ? branch[branch_size - 1] + 1 : end; }
};

constexpr Index kBlockEntries = 512;     // of a row, which are scored, weighed and summed at once
constexpr Index kStretchEntries = 1024;  // of a row, which one thread sums
constexpr Index kBandQueries = 132;      // the most in a task, over all of its heads

// For each of some key heads, some of a request's queries, numbered row * group + head in group, and their stretches.
struct AttentionTask {
  Index first_head, num_heads;
  Index first_query, num_queries;
  Index first_stretch, end_stretch;
  Index shared_offset;  // of [stretches, num_heads, num_queries, gathered_stride], or -1 if it has every stretch

  [[gnu::always_inline]] bool is_part() const { return shared_offset >= 0; }
};

struct AttentionArgs {
  const float* qkv;  // as in RotaryArgs, after rotation
  float* output;     // [rows, query_heads, head_size]
  const RowView* views;
  const AttentionTask* tasks;
  const AttentionTask* joins;  // the last task of all queries that have several
  float* scratch;              // [threads, scratch_size]
  float* shared;               // scratch: what those have gathered
  CacheLayer cache;
  Index num_tasks, num_joins, query_heads;
  Index score_stride;     // for a query's scores in a block, and its branch's weights
  Index branch_offset;    // at which those begin
  Index gathered_stride;  // a page more than value_stride
  Index scratch_size;
  Index heads_per_row;
  float scale;
  const float* sinks;  // [query_heads], or null
};

struct DeltaSizes {
  Index key_heads, value_heads, key_size, value_size, kernel_size;

  // Always inlined: the linker would otherwise pick one instruction set's copy for all.
  [[gnu::always_inline]] Index channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  [[gnu::always_inline]] Index mixed_width() const { return channels() + 2 * value_heads; }
  [[gnu::always_inline]] Index projected_width() const { return mixed_width() + value_heads * value_size; }
  [[gnu::always_inline]] Index state_panels() const { return (value_size + kStateColumns - 1) / kStateColumns; }
};

// A request's first rows are certain, and advance its state. The others are tried on a copy, in the order of `steps`.
struct ScanRequest {
  Index seat, first_row, end_row, num_certain;
  const Index* steps;  // a row follows its parent directly, unless that is certain
  Index num_steps;
};

struct Convolution {
  const float* inputs;  // [rows, input_stride], each beginning with its channels
  const float* taps;    // [kernel_size, channels]
  float* history;       // [seats, kernel_size - 1, channels]
  const ScanRequest* requests;
  const Index* request_of;  // [rows]
  const Index* parents;     // [rows]: an earlier row of the same request, or -1
  Index input_stride, channels, kernel_size, num_requests;
};

struct ShortConvolutionArgs {
  const float* projected;  // [rows, 3 * channels]: input gates, output gates, values
  const float* bias;       // [channels], or null
  float* gated;            // scratch: [rows, channels], the convolution's inputs
  float* output;           // [rows, channels]
  Convolution convolution;
  Index rows;
};

struct DeltaArgs {
  const float* projected;    // [rows, projected_width]: queries, keys, values, gates, write strengths, decay steps
  float* output;             // [rows, value_heads, value_size]
  float* states;             // [seats, value_heads, state_panels, key_size, kStateColumns]
  const float* decay_rates;  // [value_heads]
  const float* decay_bias;   // [value_heads]
  const float* norm;         // [value_size]
  float* mixed;              // scratch: [rows, mixed_width]
  float* trials;             // scratch: [threads, key_size, kStateColumns]
  Convolution convolution;
  DeltaSizes sizes;
  Index rows;
  float epsilon;
};

using Multiply = void (*)(const LinearArgs&, const RowGroups* or_null, int threads);

using Attend = void (*)(const AttentionArgs&, int threads);

struct KernelTable {
  Index lanes, tile_rows;
  void (*norm)(const NormArgs&, int threads);
  void (*combine)(const CombineArgs&, int threads);
  void (*add_weighted)(const WeightedSumArgs&, int threads);
  Multiply fp32, bf16, fp16;
  Multiply bf16_pairs;  // or null
  Multiply integers;    // for every quantised format
  void (*rotate_and_store)(const RotaryArgs&, int threads);
  Attend attend;
  void (*delta_rule)(const DeltaArgs&, int threads);
  void (*short_convolution)(const ShortConvolutionArgs&, int threads);
  void (*best)(const BestArgs&, int threads);
  RoundedProduct rounded_product = nullptr;  // only where it is faster than fp32
  Attend attend_in_pairs = nullptr;          // for a bf16 or 8-bit cache
  Multiply shorts = nullptr;                 // for bf16 weights, where `rounded_product` is
};

extern const KernelTable kPortable, kAvx2, kAvx512, kNeon;
extern const Multiply kAvxVnni, kAvx512Vnni, kAvx512Winograd, kAvx512Bf16, kNeonDotprod, kNeonI8mm;
extern const Multiply kAvxVnniShorts, kAvx512VnniShorts;
extern const Attend kAvx512Bf16Attend;
extern const RoundedProduct kAvxVnniRounded, kAvx512VnniRounded;

// The column whose score is highest with its token's noise added. It is the same on every instruction set.
Index race(const float* scores, const Index* token_ids, Index count, std::uint64_t key);

void route(const RouteArgs&);

}  // namespace foredraft
