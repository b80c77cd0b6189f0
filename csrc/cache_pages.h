// Where a request's keys and values lie, how they are fetched ahead of their use, and how an 8-bit cache holds them.
#pragma once

#include "tile.h"

namespace foredraft {
namespace {

// A number of an 8-bit cache, in steps of its key's or value's scale.
struct Int8 {
  std::int8_t code;
};

inline Pair load_pair(const Int8* source) {
  return {__builtin_convertvector(load_bytes(source), Vec), __builtin_convertvector(load_bytes(source + kLanes), Vec)};
}

template <class T>
constexpr bool kScaled = sizeof(T) == 1;

template <class T>
inline Index key_page_size(const CacheLayer& cache) {
  return (cache.head_size + (kScaled<T> ? kScaleRows : 0)) * kPageSize;
}

// Spreads each channel over the others, so that a few large ones do not set a key's scale. For a size that is a power
// of two this is the Hadamard transform. Returns the factor by which the product of two mixed heads has grown.
inline float mix_channels(float* head, Index size) {
  float mixed[kMostScaledChannels];
  Index growth = 1;
  for (; 2 * growth <= size; growth *= 2) {
    for (Index i = 0; i < size / 2; ++i) {
      mixed[i] = head[2 * i] + head[2 * i + 1];
      mixed[size / 2 + i] = head[2 * i] - head[2 * i + 1];
    }
    for (Index i = 0; i < size; ++i) head[i] = mixed[i];
  }
  return float(growth);
}

// The codes lie `stride` apart, and the two bytes of their scale a row of keys apart. A scale is not finite if a
// number is not.
inline void store_scaled(const float* numbers, Index size, Int8* codes, Index stride, Int8* scale_bytes) {
  Ints sizes = {};
  for (Index i = 0; i < size; i += kLanes) {
    const Ints next = (Ints)load(numbers + i, size - i) & 0x7fffffff;
    sizes = next > sizes ? next : sizes;
  }
  const float largest = ((Vec)(largest_lane(sizes) + Ints{}))[0];
  Bf16 rounded;
  narrow(largest < kLeastScaled ? 0.0f : largest / 127, rounded);  // too little lower to make a code of 128
  scale_bytes[0].code = static_cast<std::int8_t>(rounded.bits);
  scale_bytes[kPageSize].code = static_cast<std::int8_t>(rounded.bits >> 8);
  const float scale = ((Vec)((std::uint32_t(rounded.bits) << 16) + Bits{}))[0], inverse = scale > 0 ? 1 / scale : 0;
  for (Index i = 0; i < size; i += kLanes) {
    std::int8_t bytes[kLanes];
    store_bytes(bytes, (Ints)(load(numbers + i, size - i) * inverse + 12582912.0f));  // rounds into the low bits
    for (Index lane = 0; lane < smaller(kLanes, size - i); ++lane) codes[(i + lane) * stride].code = bytes[lane];
  }
}

// Of a page's slots, from the two rows that hold them.
inline void load_scales(const void* rows, float* scales) {
  const auto* bytes = static_cast<const std::int8_t*>(rows);
  for (Index slot = 0; slot < kPageSize; slot += kLanes) {
    const Bits low = (Bits)load_bytes(bytes + slot) & 0xff, high = (Bits)load_bytes(bytes + kPageSize + slot);
    store(scales + slot, (Vec)(high << 24 | low << 16));
  }
}

// Of one request.
template <class T>
struct Pages {
  const CacheLayer& cache;
  const Index* numbers;

  Index head_page(Index entry, Index kv_head) const { return numbers[entry / kPageSize] * cache.kv_heads + kv_head; }

  const T* keys(Index entry, Index kv_head) const {
    return static_cast<const T*>(cache.keys) + head_page(entry, kv_head) * key_page_size<T>(cache);
  }

  const T* value(Index entry, Index kv_head) const {
    const Index slot = head_page(entry, kv_head) * kPageSize + entry % kPageSize;
    return static_cast<const T*>(cache.values) + slot * cache.value_stride;
  }
};

// Fetches some heads' pages in the order of their use: a block's keys, its values, and then the next block's.
//
// Where several tiles read a page, each fetches its share, so that memory is busy for as long as the arithmetic is.
template <class T>
class Lookahead {
 public:
  // It starts just ahead, and then gains until it is `lead` pages of every head ahead.
  Lookahead(const Pages<T>& pages, const AttentionTask& task, Index begin, Index end, Index tiles, Index lead)
      : pages_(pages),
        task_(task),
        end_(end),
        step_(divide_up(kCacheLine, tiles)),
        page_bytes_(pages.cache.head_size * kPageSize * sizeof(T)),
        block_(begin / kPageSize * kPageSize),
        entry_(block_),
        to_gain_(lead * task.num_heads - kFirstLead) {
    for (Index page = 0; page < kFirstLead; ++page) turn_page();
  }

  // For a segment of so many bytes.
  Prefetch beside(Index bytes) {
    if (block_ >= end_) return {this, 0};
    const Prefetch fetch = {page_ + offset_, step_};
    offset_ += bytes * step_ / kCacheLine;
    if (offset_ < page_bytes_) return fetch;
    turn_page();
    if (to_gain_-- > 0 && block_ < end_) {
      for (Index byte = 0; byte < page_bytes_; byte += kCacheLine) prefetch(page_, byte);
      turn_page();
    }
    return fetch;
  }

 private:
  static constexpr Index kFirstLead = 2;

  void turn_page() {
    offset_ = 0;
    if (++head_ == task_.num_heads) head_ = 0, entry_ += kPageSize;
    if (entry_ >= smaller(block_ + kBlockEntries, end_)) {
      if (in_values_) block_ += kBlockEntries;
      entry_ = block_;
      in_values_ = !in_values_;
    }
    if (block_ >= end_) return;
    const Index kv_head = task_.first_head + head_;
    page_ = reinterpret_cast<const char*>(in_values_ ? pages_.value(entry_, kv_head) : pages_.keys(entry_, kv_head));
    if (kScaled<T> && !in_values_)
      for (Index byte = 0; byte < kScaleRows * kPageSize; byte += kCacheLine) prefetch(page_, page_bytes_ + byte);
  }

  const Pages<T>& pages_;
  const AttentionTask& task_;
  const Index end_, step_, page_bytes_;
  Index block_, entry_, to_gain_, head_ = 0, offset_ = 0;
  bool in_values_ = false;
  const char* page_ = nullptr;
};

}  // namespace
}  // namespace foredraft
