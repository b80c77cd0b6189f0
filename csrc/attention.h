// Paged attention over a tree of rows.
//
// A row's visible entries are counted in logical order, wherever their slots lie, and cut into blocks and stretches by
// that count alone. Sums run in order through a stretch, and stretches are joined in order, whichever threads had them.
// Queries that share a tile give weight zero to the entries that only their neighbours see, which leaves a sum's bits
// as they are.
#pragma once

#include "cache_pages.h"
#include "softmax.h"
#include "team.h"

namespace foredraft {
namespace {

// How a tile meets a cache of T, whose numbers it widens. Queries and weights stay fp32.
template <class T>
struct Widened {
  using Number = T;
  static constexpr Index kPerStep = 1;  // channels of a key, or entries

  static Vec weight_of(Vec exponent) { return power_of_two(exponent); }

  // Turns `count` numbers into a tile's input, in place. It may touch a panel's worth past their end.
  static void make_input(float* /*numbers*/, Index /*count*/) {}

  // One entry, as a tile would have added it.
  static Pair add_entry(float weight, const T* value, Pair sums) {
    const Pair values = load_pair(value);
    const Vec weights = splat(weight);
    return {multiply_add(weights, values.first, sums.first), multiply_add(weights, values.second, sums.second)};
  }
};

// The entries of a row that fall into one of its blocks.
inline RowView block_of(const RowView& row, Index block) {
  const Index begin = row.begin + block * kBlockEntries, end = begin + kBlockEntries;
  const Index skipped = smaller(larger(begin - row.end, 0), row.branch_size);
  return {row.pages, row.branch + skipped, smaller(begin, row.end), smaller(end, row.end),
          smaller(larger(end - row.end, 0), row.branch_size) - skipped};
}

// What some views cover together.
struct Cover {
  Index begin = __INT64_MAX__, end = 0;  // of their ranges
  Index reach = 0;                       // one past the last entry of any range or branch

  void include(const RowView& view) {
    if (!view.count()) return;
    begin = smaller(begin, view.begin);
    end = larger(end, view.end);
    reach = larger(reach, view.reach());
  }
};

// Up to a tile of a task's queries, which are the same for each of its heads.
struct QueryTile {
  Index first, count;
  Cover cover;
};

// A task's queries meet one block of each. They take turns at each page, so that memory is read once and in order.
template <class Arithmetic>
class AttentionBlock {
  using T = typename Arithmetic::Number;
  static constexpr Index kPerStep = Arithmetic::kPerStep;

 public:
  static constexpr Index kMostPagesAtOnce = 8;

  // `views` has one for each query of a head.
  AttentionBlock(const AttentionArgs& args, const AttentionTask& task, const Pages<T>& pages, Lookahead<T>& lookahead,
                 const RowView* views, float* gathered, float* scratch)
      : args_(args),
        task_(task),
        pages_(pages),
        lookahead_(lookahead),
        views_(views),
        gathered_(gathered),
        key_scales_(scratch),
        value_scales_(key_scales_ + args.score_stride),
        scores_(value_scales_ + args.score_stride),
        num_tiles_(divide_up(task.num_queries, kTileRows)) {
    for (Index tile = 0, first = 0; tile < num_tiles_; first += tiles_[tile++].count) {
      tiles_[tile] = {first, (task.num_queries - first) / (num_tiles_ - tile), {}};
      for (Index query = first; query < first + tiles_[tile].count; ++query) {
        tiles_[tile].cover.include(views[query]);
        cover_.include(views[query]);
      }
    }
    origin_ = cover_.begin / kPageSize * kPageSize;
  }

  void run(const float* queries, Index pages_at_once) {
    if (!cover_.reach) return;
    for (Index entry = origin_; entry < cover_.reach; entry += kPageSize)
      for_each_tile([&](Index head, const QueryTile& tile) { score(head, tile, queries, entry); });
    for_each_tile([&](Index head, const QueryTile& tile) {
      if (kScaled<T> && !tile.first) read_scales(head);
      for (Index query = tile.first; query < tile.first + tile.count; ++query) weigh(head, query, tile.cover);
    });
    for (Index entry = origin_, stop; entry < cover_.end; entry = stop) {
      stop = entry + pages_at_once * kPageSize;
      for_each_tile([&](Index head, const QueryTile& tile) {
        sum_range(head, tile, larger(entry, tile.cover.begin), smaller(stop, tile.cover.end));
      });
    }
    for (Index head = 0; head < task_.num_heads; ++head)
      for (Index query = 0; query < task_.num_queries; ++query) sum_branch(head, query);
  }

 private:
  template <class Body>
  void for_each_tile(const Body& body) const {
    for (Index head = 0; head < task_.num_heads; ++head)
      for (Index tile = 0; tile < num_tiles_; ++tile) body(head, tiles_[tile]);
  }

  Index offset_of(Index head, Index query) const { return (head * task_.num_queries + query) * args_.gathered_stride; }

  float* scores_of(Index head, Index query) const {
    return scores_ + (head * task_.num_queries + query) * args_.score_stride;
  }

  float* branch_weights_of(Index head, Index query) const { return scores_of(head, query) + args_.branch_offset; }

  void score(Index head, const QueryTile& tile, const float* queries, Index page) {
    const Index size = args_.cache.head_size;
    const T* keys = pages_.keys(page, task_.first_head + head);
    for (Index entry = page; entry < page + kPageSize; entry += kPanel) {
      if (entry + kPanel <= tile.cover.begin || entry >= tile.cover.reach) continue;
      const Segment<T> panel = {keys + (entry - page), kPerStep * kPageSize, size / kPerStep,
                                lookahead_.beside(size * kPanel * sizeof(T))};
      accumulate<T>(tile.count, {queries + offset_of(head, tile.first), args_.gathered_stride, &panel, 1,
                                 scores_of(head, tile.first) + (entry - origin_), args_.score_stride, false, true});
    }
  }

  void read_scales(Index head) {
    for (Index entry = origin_; entry < cover_.reach; entry += kPageSize) {
      const T* rows = pages_.keys(entry, task_.first_head + head) + args_.cache.head_size * kPageSize;
      load_scales(rows, key_scales_ + (entry - origin_));
      load_scales(rows + kScaleRows / 2 * kPageSize, value_scales_ + (entry - origin_));
    }
  }

  static void multiply(float* numbers, const float* scales, Index begin, Index end) {
    for (Index i = begin; i < end; i += kLanes) store(numbers + i, load(numbers + i) * load(scales + i));
  }

  // The branch's scores move up behind the range, to where plain decoding would have had them.
  void weigh(Index head, Index query, const Cover& of_tile) {
    const RowView& view = views_[query];
    float *scores = scores_of(head, query), *branch_weights = branch_weights_of(head, query);
    const Index begin = view.count() ? view.begin - origin_ : 0, end = begin + view.end - view.begin;
    if (view.count()) {
      if (kScaled<T>) multiply(scores, key_scales_, begin, view.reach() - origin_);
      for (Index i = 0; i < view.branch_size; ++i) scores[end + i] = scores[view.branch[i] - origin_];
      const Gathered gathered(gathered_ + offset_of(head, query), args_.cache.value_stride);
      gathered.weigh<Arithmetic>(scores + begin, view.count());
      for (Index i = 0; i < view.branch_size; ++i)
        branch_weights[i] = scores[end + i] * (kScaled<T> ? value_scales_[view.branch[i] - origin_] : 1);
      if (kScaled<T>) multiply(scores, value_scales_, begin, end);
    }
    const Index summed = divide_up(of_tile.end - origin_, kPerStep) * kPerStep;
    for (Index i = 0; i < begin; ++i) scores[i] = 0;
    for (Index i = end; i < summed; ++i) scores[i] = 0;
    Arithmetic::make_input(scores, summed);
  }

  void sum_range(Index head, const QueryTile& tile, Index begin, Index end) {
    if (begin >= end) return;
    Segment<T> segments[kMostPagesAtOnce + 2];
    const Index num_segments = cut_values(task_.first_head + head, begin, end, segments);
    const float* weights = scores_of(head, tile.first) + (begin - origin_) / kPerStep;
    float* sums = gathered_ + offset_of(head, tile.first);
    for (Index column = 0; column < args_.cache.head_size; column += kPanel) {
      for (Index i = 0; i < num_segments; ++i) {
        if (column) segments[i].first += kPanel;
        segments[i].prefetch = lookahead_.beside(segments[i].depth * kStepBytes<T>);
      }
      accumulate<T>(tile.count,
                    {weights, args_.score_stride, segments, num_segments, sums + column, args_.gathered_stride, true});
    }
  }

  // A segment for each page. An entry whose partner in a step is out of range, and may hold anything, stands in for it.
  Index cut_values(Index kv_head, Index entry, Index stop, Segment<T>* segments) const {
    Index count = 0;
    while (entry < stop) {
      const Index left = smaller(stop - entry, kPageSize - entry % kPageSize);
      const bool alone = entry % kPerStep || left < kPerStep;
      const Index steps = alone ? 1 : left / kPerStep;
      segments[count++] = {pages_.value(entry, kv_head), alone ? 0 : kPerStep * args_.cache.value_stride, steps, {}};
      entry += alone ? 1 : steps * kPerStep;
    }
    return count;
  }

  void sum_branch(Index head, Index query) {
    const RowView& view = views_[query];
    const float* weights = branch_weights_of(head, query);
    for (Index column = 0; view.branch_size && column < args_.cache.head_size; column += kPanel) {
      float* kept = gathered_ + offset_of(head, query) + column;
      Pair sums = load_pair(kept);
      for (Index i = 0; i < view.branch_size; ++i)
        sums = Arithmetic::add_entry(weights[i], pages_.value(view.branch[i], task_.first_head + head) + column, sums);
      store_pair<float>(kept, sums);
    }
  }

  const AttentionArgs& args_;
  const AttentionTask& task_;
  const Pages<T>& pages_;
  Lookahead<T>& lookahead_;
  const RowView* const views_;
  float *const gathered_, *const key_scales_, *const value_scales_, *const scores_;
  const Index num_tiles_;
  QueryTile tiles_[kBandQueries / kTileRows + 1];
  Cover cover_;
  Index origin_;  // the entry that scores and scales begin with
};

// A task's queries, from their first stretch to their outputs.
template <class Arithmetic>
class AttentionBand {
  using T = typename Arithmetic::Number;
  using Block = AttentionBlock<Arithmetic>;
  static constexpr Index kBlocks = kStretchEntries / kBlockEntries;  // in a stretch

 public:
  AttentionBand(const AttentionArgs& args, const AttentionTask& task)
      : args_(args), task_(task), group_(args.query_heads / args.cache.kv_heads) {}

  void run(float* scratch) const {
    float *queries = scratch, *whole = queries + band_size(), *later = whole + band_size();
    const Pages<T> pages = {args_.cache, view(0).pages};
    const Index tiles = divide_up(task_.num_queries, kTileRows);
    const Index pages_at_once = smaller(2 * tiles, Block::kMostPagesAtOnce);
    const Cover cover = covered();
    Lookahead<T> lookahead(pages, task_, smaller(cover.begin, cover.reach), cover.reach, tiles, pages_at_once);
    prepare(queries);
    for (Index stretch = task_.first_stretch; stretch < task_.end_stretch; ++stretch) {
      float* own = task_.is_part() ? shared(stretch) : stretch ? later : whole;
      for (Index at = 0; at < band_size(); at += args_.gathered_stride) gathered(own + at).clear();
      for (Index block = stretch * kBlocks; block < (stretch + 1) * kBlocks; ++block) {
        RowView views[kBandQueries];
        for (Index query = 0; query < task_.num_queries; ++query) views[query] = block_of(view(query), block);
        Block(args_, task_, pages, lookahead, views, own, later + band_size()).run(queries, pages_at_once);
      }
      if (own == later) add(whole, later);
    }
    if (!task_.is_part()) finish(whole);
  }

  // For the task that had the last stretch, once all parts have run.
  void join() const {
    for (Index stretch = 1; stretch < task_.end_stretch; ++stretch) add(shared(0), shared(stretch));
    finish(shared(0));
  }

 private:
  Index row_of(Index query) const { return (task_.first_query + query) / group_; }
  const RowView& view(Index query) const { return args_.views[row_of(query)]; }
  Index band_size() const { return task_.num_heads * task_.num_queries * args_.gathered_stride; }
  float* shared(Index stretch) const { return args_.shared + task_.shared_offset + stretch * band_size(); }
  Gathered gathered(float* memory) const { return {memory, args_.cache.value_stride}; }

  // Calls `body(offset in a band, row, query head)`.
  template <class Body>
  void for_each_query(const Body& body) const {
    for (Index kv_head = task_.first_head, at = 0; kv_head < task_.first_head + task_.num_heads; ++kv_head)
      for (Index query = 0; query < task_.num_queries; ++query, at += args_.gathered_stride)
        body(at, row_of(query), kv_head * group_ + (task_.first_query + query) % group_);
  }

  Cover covered() const {
    Cover cover;
    for (Index row = row_of(0); row <= row_of(task_.num_queries - 1); ++row) {
      const RowView& all = args_.views[row];
      const Index last = smaller(task_.end_stretch * kBlocks, divide_up(all.count(), kBlockEntries)) - 1;
      if (last < task_.first_stretch * kBlocks) continue;
      cover.include(block_of(all, task_.first_stretch * kBlocks));
      cover.include(block_of(all, last));
    }
    return cover;
  }

  void prepare(float* queries) const {
    const Index size = args_.cache.head_size;
    const float scale = args_.scale * kLog2E;
    for_each_query([&](Index at, Index row, Index head) {
      const float* source = args_.qkv + (row * args_.heads_per_row + head) * size;
      float* target = queries + at;
      for (Index i = 0; i < size; ++i) target[i] = source[i] * scale;
      if (kScaled<T>) {
        const float shrinking = 1 / mix_channels(target, size);
        for (Index i = 0; i < size; ++i) target[i] *= shrinking;
      }
      Arithmetic::make_input(target, size);
    });
  }

  void add(float* whole, float* later) const {
    for (Index at = 0; at < band_size(); at += args_.gathered_stride) gathered(whole + at).add(gathered(later + at));
  }

  void finish(float* whole) const {
    const Index size = args_.cache.head_size;
    for_each_query([&](Index at, Index row, Index head) {
      const Gathered all = gathered(whole + at);
      const float total = all.total_with(args_.sinks ? args_.sinks[head] * kLog2E : -__builtin_inff());
      float* output = args_.output + (row * args_.query_heads + head) * size;
      for (Index column = 0; column < size; column += kPanel) {
        const Pair sums = load_pair(all.sums + column);
        float ordered[kPanel];
        store_pair<T>(ordered, {sums.first / total, sums.second / total});
        for (Index i = 0; i < smaller(kPanel, size - column); ++i) output[column + i] = ordered[i];
      }
    });
  }

  const AttentionArgs& args_;
  const AttentionTask& task_;
  const Index group_;
};

template <class Arithmetic>
void attend_with(const AttentionArgs& args, int threads) {
  for_each_task(args.num_tasks, threads, [&](Index task, Index member) {
    AttentionBand<Arithmetic>(args, args.tasks[task]).run(args.scratch + member * args.scratch_size);
  });
  for_each_task(args.num_joins, threads,
                [&](Index join, Index) { AttentionBand<Arithmetic>(args, args.joins[join]).join(); });
}

inline void attend(const AttentionArgs& args, int threads) {
  if (args.cache.format == Format::kInt8) return attend_with<Widened<Int8>>(args, threads);
  with_type_of(args.cache.format, [&](auto number) { attend_with<Widened<decltype(number)>>(args, threads); });
}

}  // namespace
}  // namespace foredraft
