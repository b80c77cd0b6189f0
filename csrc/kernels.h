// What the bindings hand to a kernel. Every pointer and index here has already been checked.
#pragma once

#include <cstdint>

namespace foredraft {

using Index = std::int64_t;

constexpr Index kPageSize = 32;     // cache slots per page; a multiple of every panel width
constexpr Index kMaxTileRows = 12;  // the tallest tile of any instruction set

struct Bf16 {
  std::uint16_t bits;
};

struct NormArgs {
  const float* input;   // [rows, width]
  const float* weight;  // [width]
  float* output;        // [rows, width]
  Index rows, width;
  float epsilon;
};

enum class Epilogue { kStore, kAdd, kGate };

struct LinearArgs {
  const float* input;  // [rows, depth]
  const void* panels;  // [num_panels, depth, 2 * lanes]
  const float* bias;   // [num_panels, 2 * lanes], or null
  float* output;       // [rows, width]
  Index rows, depth, width, num_panels;
  bool bf16;
  Epilogue epilogue;
};

struct CacheLayer {
  void* keys;    // [pages, kv_heads, head_size, kPageSize]
  void* values;  // [pages, kv_heads, kPageSize, value_stride]
  Index kv_heads, head_size, value_stride;
  bool bf16;
};

struct RotaryArgs {
  float* qkv;               // [rows, query_heads + 2 * kv_heads, head_size]
  const float* rotation;    // [rows, head_size]: the cosines, then the sines
  const float* query_norm;  // [head_size], or null
  const float* key_norm;    // [head_size], or null
  const Index* slots;       // [rows]
  CacheLayer cache;
  Index rows, query_heads;
  float epsilon;
};

// A row reads its request's cache entries [begin, end), then the entries in its branch.
struct RowView {
  const Index* pages;
  const Index* branch;  // ascending, none below end
  Index begin, end, branch_size;
};

// Up to one tile of a request's queries that share a key head, numbered row * group + head in group.
struct AttentionTask {
  Index first_query, num_queries, kv_head;
};

struct AttentionArgs {
  const float* qkv;  // as in RotaryArgs, after rotation
  float* output;     // [rows, query_heads, head_size]
  const RowView* views;
  const AttentionTask* tasks;
  float* scratch;  // [threads, scratch_size]
  CacheLayer cache;
  Index num_tasks, query_heads;
  Index score_stride;  // at least a page more than the longest request's pages hold
  Index scratch_size;  // kMaxTileRows * (2 * score_stride + 2 * value_stride)
};

struct KernelTable {
  Index lanes, tile_rows;
  void (*norm)(const NormArgs&, int threads);
  void (*linear)(const LinearArgs&, int threads);
  void (*rotate_and_store)(const RotaryArgs&, int threads);
  void (*attend)(const AttentionArgs&, int threads);
};

extern const KernelTable kPortable, kAvx2, kAvx512;

// The column whose score is highest with its token's noise added. It is the same on every instruction set.
Index race(const float* scores, const Index* token_ids, Index count, std::uint64_t key);

}  // namespace foredraft
