// Paged attention over a tree of rows.
//
// Every sum runs over a row's visible entries in logical order, wherever their slots lie. Queries that share
// a tile give weight zero to the entries that only their neighbours see, which leaves a sum's bits as they are.
#pragma once

#include "team.h"
#include "tile.h"

namespace foredraft {
namespace {

// Replaces scores by unnormalised weights and returns their sum, with the sink's, which is minus infinity for none.
// Overwrites up to kLanes floats past the end.
inline float exponentiate(float* scores, Index count, float sink) {
  store(scores + count, splat(-__builtin_inff()));
  Vec most = splat(sink);
  for (Index i = 0; i < count; i += kLanes) most = load(scores + i) > most ? load(scores + i) : most;
  const Vec peak = splat(max_lane(most));
  Vec total = {};
  for (Index i = 0; i < count; i += kLanes) {
    const Vec weights = exponential(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return sum_lanes(total) + exponential(sink - peak)[0];
}

template <class T>
class AttentionTile {
 public:
  AttentionTile(const AttentionArgs& args, const AttentionTask& task, float* scratch)
      : args_(args),
        task_(task),
        cache_(args.cache),
        group_(args.query_heads / args.cache.kv_heads),
        scores_(scratch),
        branch_weights_(scores_ + kTileRows * args.score_stride),
        queries_(branch_weights_ + kTileRows * args.score_stride),
        sums_(queries_ + kTileRows * args.cache.value_stride),
        pages_(view(0).pages),
        begin_(view(0).begin) {
    for (Index query = 0; query < task.num_queries; ++query) {
      const RowView& row = view(query);
      begin_ = smaller(begin_, row.begin);
      end_ = larger(end_, row.end);
      reach_ = larger(reach_, row.branch_size ? row.branch[row.branch_size - 1] + 1 : row.end);
    }
  }

  void run() {
    score();
    float totals[kTileRows];
    for (Index query = 0; query < task_.num_queries; ++query) totals[query] = weigh(query);
    sum_ranges();
    for (Index query = 0; query < task_.num_queries; ++query) finish(query, totals[query]);
  }

 private:
  Index row_of(Index query) const { return (task_.first_query + query) / group_; }
  Index head_of(Index query) const { return task_.kv_head * group_ + (task_.first_query + query) % group_; }
  const RowView& view(Index query) const { return args_.views[row_of(query)]; }
  Index block(Index entry) const { return pages_[entry / kPageSize] * cache_.kv_heads + task_.kv_head; }

  const T* key_page(Index entry) const {
    return static_cast<const T*>(cache_.keys) + block(entry) * cache_.head_size * kPageSize;
  }

  const T* value(Index entry) const {
    return static_cast<const T*>(cache_.values) + (block(entry) * kPageSize + entry % kPageSize) * cache_.value_stride;
  }

  // Sums wait in scratch memory in lane order, a panel of columns at a time.
  Pair load_sums(Index query, Index column) const { return load_pair(sums_ + query * cache_.value_stride + column); }
  void save_sums(Index query, Index column, Pair sums) {
    store_pair<float>(sums_ + query * cache_.value_stride + column, sums);
  }

  void score() {
    const Index size = cache_.head_size;
    const float scale = args_.scale;
    for (Index query = 0; query < task_.num_queries; ++query) {
      const float* source = args_.qkv + (row_of(query) * args_.heads_per_row + head_of(query)) * size;
      for (Index i = 0; i < size; ++i) queries_[query * size + i] = source[i] * scale;
    }
    for (Index entry = begin_ / kPanel * kPanel; entry < reach_; entry += kPanel) {
      const Index offset = entry % kPageSize, next_page = entry - offset + kPageSize;
      const T* upcoming = next_page < reach_ ? key_page(next_page) : value(begin_);
      Pair sums[kTileRows] = {};
      accumulate(task_.num_queries, queries_, size, key_page(entry) + offset, kPageSize, size,
                 {upcoming + offset * size, kCacheLine}, sums);
      for (Index query = 0; query < task_.num_queries; ++query)
        store_pair<T>(scores_ + query * args_.score_stride + entry, sums[query]);
    }
  }

  // The branch's scores move up behind the range, to where plain decoding would have had them.
  float weigh(Index query) {
    const RowView& row = view(query);
    float* scores = scores_ + query * args_.score_stride;
    for (Index i = 0; i < row.branch_size; ++i) scores[row.end + i] = scores[row.branch[i]];
    const float sink = args_.sinks ? args_.sinks[head_of(query)] : -__builtin_inff();
    const float total = exponentiate(scores + row.begin, row.end - row.begin + row.branch_size, sink);
    for (Index i = 0; i < row.branch_size; ++i) branch_weights_[query * args_.score_stride + i] = scores[row.end + i];
    for (Index entry = begin_; entry < row.begin; ++entry) scores[entry] = 0;
    for (Index entry = row.end; entry < end_; ++entry) scores[entry] = 0;
    return total;
  }

  void sum_ranges() {
    for (Index i = 0; i < task_.num_queries * cache_.value_stride; ++i) sums_[i] = 0;
    for (Index entry = begin_, stop; entry < end_; entry = stop) {
      stop = smaller(end_, (entry / kPageSize + 1) * kPageSize);
      const T* upcoming = value(stop < end_ ? stop : entry - entry % kPageSize);
      for (Index column = 0; column < cache_.head_size; column += kPanel) {
        Pair sums[kTileRows];
        for (Index query = 0; query < task_.num_queries; ++query) sums[query] = load_sums(query, column);
        accumulate(task_.num_queries, scores_ + entry, args_.score_stride, value(entry) + column, cache_.value_stride,
                   stop - entry, {upcoming + column * kPageSize, kCacheLine}, sums);
        for (Index query = 0; query < task_.num_queries; ++query) save_sums(query, column, sums[query]);
      }
    }
  }

  void finish(Index query, float total) {
    const RowView& row = view(query);
    const float* weights = branch_weights_ + query * args_.score_stride;
    float* output = args_.output + (row_of(query) * args_.query_heads + head_of(query)) * cache_.head_size;
    for (Index column = 0; column < cache_.head_size; column += kPanel) {
      Pair sums = load_sums(query, column);
      for (Index i = 0; i < row.branch_size; ++i) {
        const Pair values = load_pair(value(row.branch[i]) + column);
        sums = {multiply_add(splat(weights[i]), values.first, sums.first),
                multiply_add(splat(weights[i]), values.second, sums.second)};
      }
      float ordered[kPanel];
      store_pair<T>(ordered, {sums.first / total, sums.second / total});
      for (Index i = 0; i < smaller(kPanel, cache_.head_size - column); ++i) output[column + i] = ordered[i];
    }
  }

  const AttentionArgs& args_;
  const AttentionTask& task_;
  const CacheLayer& cache_;
  const Index group_;
  float *const scores_, *const branch_weights_, *const queries_, *const sums_;
  const Index* const pages_;
  Index begin_, end_ = 0;  // the union of the queries' ranges
  Index reach_ = 0;        // one past the last entry of any range or branch
};

void attend(const AttentionArgs& args, int threads) {
  for_each_task(args.num_tasks, threads, [&](Index task, Index member) {
    float* scratch = args.scratch + member * args.scratch_size;
    with_type_of(args.cache.format,
                 [&](auto number) { AttentionTile<decltype(number)>(args, args.tasks[task], scratch).run(); });
  });
}

}  // namespace
}  // namespace foredraft
