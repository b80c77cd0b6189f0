// Paged attention over a tree of rows.
//
// Every sum runs over a row's visible entries in logical order, wherever their slots lie. Queries that share
// a tile give weight zero to the entries that only their neighbours see, which leaves a sum's bits as they are.
#pragma once

#include "team.h"
#include "tile.h"

namespace foredraft {
namespace {

constexpr float kLog2E = 1.44269504f;  // scores are kept as powers of two
constexpr Index kPagesAhead = 2;       // that are fetched, and whose values one call sums

// 2^x for x up to zero, within 2e-7. Exactly zero where it, or its product with a value, could be subnormal and slow.
inline Vec power_of_two(Vec x) {
  const Vec rounder = splat(12582912.0f + 127);  // adding it leaves the nearest integer's exponent in the low bits
  const Vec shifted = x + rounder, rest = x - (shifted - rounder);
  constexpr float fitted[] = {9.67154102e-3f, 5.55073374e-2f, 2.40222421e-1f, 6.93146978e-1f, 1.0f};
  Vec series = splat(1.32647272e-3f);
  for (float coefficient : fitted) series = multiply_add(series, rest, splat(coefficient));
  return x < -100.0f ? Vec{} : series * (Vec)((Bits)shifted << 23);
}

// Replaces scores by unnormalised weights and returns their sum, with the sink's, which is minus infinity for none.
// Overwrites up to kPanel floats past the end.
inline float exponentiate(float* scores, Index count, float sink) {
  store_pair<float>(scores + count, {splat(-__builtin_inff()), splat(-__builtin_inff())});
  const auto higher = [](Vec a, Vec b) { return a > b ? a : b; };
  Vec most = splat(sink);
  for (Index i = 0; i < count; i += kPanel) most = higher(higher(load(scores + i), load(scores + i + kLanes)), most);
  const Vec peak = splat(max_lane(most));
  Vec total = {};
  for (Index i = 0; i < count; i += kLanes) {
    const Vec weights = power_of_two(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return sum_lanes(total) + power_of_two(sink - peak)[0];
}

// How a tile meets a cache of T, whose numbers it widens. Queries and weights stay fp32.
template <class T>
struct Widened {
  using Number = T;
  static constexpr Index kPerStep = 1;  // channels of a key, or entries

  // `count` numbers of each row as a tile's input, for which there is `room` of [rows, count].
  static Strided as_input(Strided numbers, Index /*rows*/, Index /*count*/, float* /*room*/) { return numbers; }

  // One entry, as a tile would have added it.
  static Pair add_entry(float weight, const T* value, Pair sums) {
    const Pair values = load_pair(value);
    const Vec weights = splat(weight);
    return {multiply_add(weights, values.first, sums.first), multiply_add(weights, values.second, sums.second)};
  }
};

template <class Arithmetic>
class AttentionTile {
  using T = typename Arithmetic::Number;
  static constexpr Index kPerStep = Arithmetic::kPerStep;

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

  // The page that is read so many after this one of keys or values. Beyond the last it is that one again.
  const T* page_after(Index entry, bool of_keys, Index pages) const {
    const Index first = begin_ / kPageSize, end = divide_up(reach_, kPageSize);
    Index page = entry / kPageSize + pages;
    if (of_keys && page < end) return key_page(page * kPageSize);
    if (of_keys) page += first - end;
    return value(smaller(page, end - 1) * kPageSize);
  }

  // The cache lies in small pages of memory, so one touch further ahead has their addresses translated in time.
  Prefetch fetch_after(Index entry, bool of_keys, Index offset) const {
    const T* later = page_after(entry, of_keys, 4 * kPagesAhead) + offset;
    prefetch(later, 0);
    if (of_keys) prefetch(later, kPanel * cache_.head_size * Index(sizeof(T)) / 2);
    return {page_after(entry, of_keys, kPagesAhead) + offset, kCacheLine};
  }

  void score() {
    const Index size = cache_.head_size;
    const float scale = args_.scale * kLog2E;
    for (Index query = 0; query < task_.num_queries; ++query) {
      const float* source = args_.qkv + (row_of(query) * args_.heads_per_row + head_of(query)) * size;
      for (Index i = 0; i < size; ++i) queries_[query * size + i] = source[i] * scale;
    }
    const Strided queries = Arithmetic::as_input({queries_, size}, task_.num_queries, size, sums_);
    for (Index entry = begin_ / kPanel * kPanel; entry < reach_; entry += kPanel) {
      const Index offset = entry % kPageSize;
      const Segment<T> keys = {key_page(entry) + offset, kPerStep * kPageSize, size / kPerStep,
                               fetch_after(entry, true, offset * size)};
      accumulate<T>(task_.num_queries,
                    {queries.first, queries.stride, &keys, 1, scores_ + entry, args_.score_stride, false, true});
    }
  }

  // The branch's scores move up behind the range, to where plain decoding would have had them.
  float weigh(Index query) {
    const RowView& row = view(query);
    float* scores = scores_ + query * args_.score_stride;
    for (Index i = 0; i < row.branch_size; ++i) scores[row.end + i] = scores[row.branch[i]];
    const float sink = args_.sinks ? args_.sinks[head_of(query)] * kLog2E : -__builtin_inff();
    const float total = exponentiate(scores + row.begin, row.end - row.begin + row.branch_size, sink);
    for (Index i = 0; i < row.branch_size; ++i) branch_weights_[query * args_.score_stride + i] = scores[row.end + i];
    for (Index entry = begin_ / kPerStep * kPerStep; entry < row.begin; ++entry) scores[entry] = 0;
    for (Index entry = row.end; entry < divide_up(end_, kPerStep) * kPerStep; ++entry) scores[entry] = 0;
    return total;
  }

  // Sums wait in scratch memory in lane order, a panel of columns at a time.
  void sum_ranges() {
    for (Index i = 0; i < task_.num_queries * cache_.value_stride; ++i) sums_[i] = 0;
    for (Index entry = begin_, stop; entry < end_; entry = stop) {
      stop = smaller(end_, (entry / kPageSize + kPagesAhead) * kPageSize);
      Segment<T> segments[kPagesAhead + 2];
      const Index num_segments = cut_values(entry, stop, segments), first = entry / kPerStep * kPerStep;
      float room[kTileRows * kPagesAhead * kPageSize];
      const Strided weights = Arithmetic::as_input({scores_ + first, args_.score_stride}, task_.num_queries,
                                                   divide_up(stop, kPerStep) * kPerStep - first, room);
      // The next pages are fetched from end to end, since memory is slower for several streams at once.
      Index fetched_entry = entry, fetched_column = 0;
      for (Index column = 0; column < cache_.head_size; column += kPanel) {
        for (Index i = 0; i < num_segments; ++i) {
          Segment<T>& segment = segments[i];
          if (column) segment.first += kPanel;
          segment.prefetch = fetch_after(fetched_entry, false, fetched_column * kPageSize);
          if ((fetched_column += kPanel) >= cache_.head_size) fetched_column = 0, fetched_entry += kPageSize;
        }
        accumulate<T>(task_.num_queries, {weights.first, weights.stride, segments, num_segments, sums_ + column,
                                          cache_.value_stride, true});
      }
    }
  }

  // A segment for each page. An entry whose partner in a step is out of range, and may hold anything, stands in for it.
  Index cut_values(Index entry, Index stop, Segment<T>* segments) const {
    Index count = 0;
    while (entry < stop) {
      const Index left = smaller(stop - entry, kPageSize - entry % kPageSize);
      const bool alone = entry % kPerStep || left < kPerStep;
      const Index steps = alone ? 1 : left / kPerStep;
      segments[count++] = {value(entry), alone ? 0 : kPerStep * cache_.value_stride, steps, {}};
      entry += alone ? 1 : steps * kPerStep;
    }
    return count;
  }

  void finish(Index query, float total) {
    const RowView& row = view(query);
    const float* weights = branch_weights_ + query * args_.score_stride;
    float* output = args_.output + (row_of(query) * args_.query_heads + head_of(query)) * cache_.head_size;
    for (Index column = 0; column < cache_.head_size; column += kPanel) {
      Pair sums = load_pair(sums_ + query * cache_.value_stride + column);
      for (Index i = 0; i < row.branch_size; ++i)
        sums = Arithmetic::add_entry(weights[i], value(row.branch[i]) + column, sums);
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

template <class Arithmetic>
void attend_with(const AttentionArgs& args, int threads) {
  for_each_task(args.num_tasks, threads, [&](Index task, Index member) {
    AttentionTile<Arithmetic>(args, args.tasks[task], args.scratch + member * args.scratch_size).run();
  });
}

inline void attend(const AttentionArgs& args, int threads) {
  with_type_of(args.cache.format, [&](auto number) { attend_with<Widened<decltype(number)>>(args, threads); });
}

}  // namespace
}  // namespace foredraft
