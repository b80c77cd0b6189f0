// How a pass's attention is cut into tasks, and the memory that they need. No result depends on it.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"

namespace foredraft {
namespace {

class AttentionPlan {
 public:
  // `row_starts` divides the views among requests.
  AttentionPlan(const std::vector<RowView>& views, const std::vector<Index>& row_starts, const CacheLayer& cache,
                Index query_heads, Index tile_rows, int threads)
      : views_(views), cache_(cache), query_heads_(query_heads), tile_rows_(tile_rows), threads_(threads) {
    std::vector<Request> requests;
    Index work = 0;
    for (size_t index = 0; index + 1 < row_starts.size(); ++index) {
      const Request request = measure(row_starts[index], row_starts[index + 1]);
      if (request.num_queries) requests.push_back(request);
      work += parts(request.num_queries, tile_rows) * request.stretches * cache.kv_heads;
    }
    const Index share = threads == 1 ? work : std::max<Index>(1, work / (kTasksPerThread * threads));
    for (const Request& request : requests) add_tasks(request, share);
  }

  Index num_floats() const { return threads_ * scratch_size() + shared_size_; }

  AttentionArgs arguments(const float* qkv, Index heads_per_row, float scale, const float* sinks, float* output,
                          float* scratch) const {
    return {qkv, output, views_.data(), tasks_.data(), joins_.data(), scratch, scratch + threads_ * scratch_size(),
            cache_, Index(tasks_.size()), Index(joins_.size()), query_heads_, score_stride(), branch_offset(),
            gathered_stride(), scratch_size(), heads_per_row, scale, sinks};
  }

 private:
  static constexpr Index kTasksPerThread = 4;
  static constexpr Index kMostHeads = 8;  // in a task: enough to read memory in long runs
  static constexpr Index kMostQueriesInParts = 2 * kBandQueries;

  struct Request {
    Index first_query, num_queries, stretches;  // of each key head
  };

  static Index parts(Index count, Index size) { return (count + size - 1) / size; }

  // Rows' blocks lie as far apart as their beginnings. A branch may move either end of one by its own extent.
  Request measure(Index first_row, Index end_row) {
    Index longest = 0, first_begin = __INT64_MAX__, last_begin = 0, tail = 0;
    for (Index row = first_row; row < end_row; ++row) {
      const RowView& view = views_[row];
      longest = std::max(longest, view.count());
      first_begin = std::min(first_begin, view.begin);
      last_begin = std::max(last_begin, view.begin);
      tail = std::max(tail, view.reach() - view.end);
      largest_branch_ = std::max(largest_branch_, view.branch_size);
    }
    const Index spread = std::max<Index>(0, last_begin - first_begin);
    widest_block_ = std::max(widest_block_, std::min(longest, kBlockEntries) + spread + 2 * tail);
    const Index group = query_heads_ / cache_.kv_heads;
    return {first_row * group, (end_row - first_row) * group, parts(longest, kStretchEntries)};
  }

  // Scores begin with a page, and a panel's worth is written past their end.
  Index branch_offset() const { return (parts(widest_block_, kPageSize) + 2) * kPageSize; }

  // An odd number of cache lines, so that the rows of a tile fall into different sets of the processor's cache.
  Index score_stride() const { return branch_offset() + parts(largest_branch_, kPageSize) * kPageSize + kPageSize / 2; }

  Index gathered_stride() const { return cache_.value_stride + kPageSize; }
  Index scratch_size() const { return largest_band_ * (3 * gathered_stride() + score_stride()) + 2 * score_stride(); }

  // A task should have about `share` times a tile's work on a stretch. Few queries wait for memory, so threads divide
  // their context, and each reads its part once and in order. Many are divided themselves, and need no room for parts.
  void add_tasks(const Request& request, Index share) {
    const bool in_parts = request.stretches > 1 && request.num_queries <= kMostQueriesInParts;
    const Index tiles = parts(request.num_queries, tile_rows_);
    const Index wanted_tiles = std::max<Index>(1, in_parts ? share : share / request.stretches);
    const Index bands = parts(tiles, std::min(wanted_tiles, kBandQueries / tile_rows_));
    const Index most_heads = std::min({kMostHeads, kBandQueries / request.num_queries, wanted_tiles / tiles});
    const Index groups = parts(cache_.kv_heads, std::max<Index>(1, most_heads));
    const Index tiles_each = parts(tiles, bands) * parts(cache_.kv_heads, groups);
    const Index pieces = in_parts ? parts(request.stretches, std::max<Index>(1, share / tiles_each)) : 1;
    const auto edge = [&](Index band) { return request.num_queries * (tiles * band / bands) / tiles; };
    for (Index group = 0; group < groups; ++group) {
      const Index head = cache_.kv_heads * group / groups, num_heads = cache_.kv_heads * (group + 1) / groups - head;
      for (Index band = bands - 1; band >= 0; --band) {  // a prompt's later rows see more, and so go first
        const Index first = request.first_query + edge(band), count = edge(band + 1) - edge(band);
        add_pieces({head, num_heads, first, count, 0, request.stretches, -1}, pieces);
      }
    }
  }

  void add_pieces(AttentionTask task, Index pieces) {
    const Index band = task.num_heads * task.num_queries, stretches = task.end_stretch;
    largest_band_ = std::max(largest_band_, band);
    if (pieces == 1) return tasks_.push_back(task);
    task.shared_offset = shared_size_;
    shared_size_ += stretches * band * gathered_stride();
    for (Index piece = 0; piece < pieces; ++piece) {
      task.first_stretch = stretches * piece / pieces;
      task.end_stretch = stretches * (piece + 1) / pieces;
      tasks_.push_back(task);
    }
    joins_.push_back(task);
  }

  const std::vector<RowView>& views_;
  const CacheLayer cache_;
  const Index query_heads_, tile_rows_, threads_;
  std::vector<AttentionTask> tasks_, joins_;
  Index widest_block_ = 0, largest_branch_ = 0, largest_band_ = 0, shared_size_ = 0;
};

}  // namespace
}  // namespace foredraft
