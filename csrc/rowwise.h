// Kernels that treat each row alone: RMS norm, value-by-value arithmetic, the experts' sum, and head norm with rotation
// and the cache write.
#pragma once

#include "cache_pages.h"
#include "gate.h"
#include "norm.h"
#include "team.h"

namespace foredraft {
namespace {

constexpr Index kRowsWorthThreads = 48;  // fewer would have the threads write keys to the same cache lines

template <class Body>
inline void for_each_row(Index rows, int threads, Body body) {
  for_each_in_runs(rows, rows < kRowsWorthThreads ? 1 : threads, [&](Index row, Index) { body(row); });
}

void norm(const NormArgs& args, int threads) {
  for_each_row(args.rows, threads, [&](Index row) {
    for (Index column = 0; column < args.width; column += args.run)
      norm_row(args.input.row(row) + column, args.weight, args.output + row * args.width + column, args.run, args.epsilon);
  });
}

// A last, short vector goes through the same arithmetic as the others.
template <class Function>
inline void combine_with(const CombineArgs& args, int threads, Function function) {
  for_each_row(args.rows, threads, [&](Index row) {
    const float *values = args.values.row(row), *others = args.others.row(row);
    float* output = args.output.row(row);
    for (Index i = 0; i < args.width; i += kLanes) {
      const Index count = args.width - i;
      const Vec other = args.one_other ? splat(*others) : load(others + i, count);
      store(output + i, function(load(values + i, count), other), count);
    }
  });
}

void combine(const CombineArgs& args, int threads) {
  const float number = args.number;
  switch (args.operation) {
    case Operation::kFill:
      return combine_with(args, threads, [&](Vec, Vec) { return splat(number); });
    case Operation::kScale:
      return combine_with(args, threads, [&](Vec value, Vec) { return value * number; });
    case Operation::kSoftcap:
      return combine_with(args, threads, [&](Vec value, Vec) {
        return number * (1.0f - 2.0f / (1.0f + exponential(value * (2.0f / number))));
      });
    case Operation::kAdd:
      return combine_with(args, threads, [&](Vec value, Vec other) { return value + number * other; });
    case Operation::kMultiply:
      return combine_with(args, threads, [&](Vec value, Vec other) { return value * other; });
    case Operation::kGate:
      return combine_with(args, threads, [&](Vec value, Vec other) { return gated(args.gate, other, value); });
  }
}

void add_weighted(const WeightedSumArgs& args, int threads) {
  for_each_row(args.rows, threads, [&](Index row) {
    float* output = args.output + row * args.width;
    for (Index term = row * args.terms; term < (row + 1) * args.terms; ++term) {
      const float* source = args.sources + args.places[term] * args.width;
      const float weight = args.weights[term];
      for (Index i = 0; i < args.width; ++i) output[i] += weight * source[i];
    }
  });
}

inline void rotate_head(float* head, const float* rotation, Index half) {
  for (Index i = 0; i < half; ++i) {
    const float x = head[i], y = head[half + i], cosine = rotation[i], sine = rotation[half + i];
    head[i] = x * cosine - y * sine;
    head[half + i] = y * cosine + x * sine;
  }
}

template <class T>
inline void store_entry(const float* key, const float* value, Index size, T* keys, T* values) {
  for (Index i = 0; i < size; ++i) narrow(key[i], keys[i * kPageSize]);
  for (Index i = 0; i < size; ++i) narrow(value[i], values[i]);
}

inline void store_entry(const float* key, const float* value, Index size, Int8* keys, Int8* values) {
  float mixed[kMostScaledChannels];
  for (Index i = 0; i < size; ++i) mixed[i] = key[i];
  mix_channels(mixed, size);
  store_scaled(mixed, size, keys, kPageSize, keys + size * kPageSize);
  store_scaled(value, size, values, 1, keys + (size + kScaleRows / 2) * kPageSize);
}

template <class T>
void rotate_and_store_row(const RotaryArgs& args, Index row) {
  const CacheLayer& cache = args.cache;
  const Index size = cache.head_size;
  float* heads = args.qkv + row * (args.query_heads + 2 * cache.kv_heads) * size;
  for (Index head = 0; head < args.query_heads + cache.kv_heads; ++head) {
    const float* weight = head < args.query_heads ? args.query_norm : args.key_norm;
    if (weight) norm_row(heads + head * size, weight, heads + head * size, size, args.epsilon);
    rotate_head(heads + head * size, args.rotation + row * args.rotated, args.rotated / 2);
  }
  for (Index head = 0; head < cache.kv_heads; ++head) {
    const Index page = args.slots[row] / kPageSize, offset = args.slots[row] % kPageSize;
    const float* key = heads + (args.query_heads + head) * size;
    float* value = heads + (args.query_heads + cache.kv_heads + head) * size;
    if (args.norms_values) {
      const float scale = norm_scale(value, size, args.epsilon);
      for (Index i = 0; i < size; ++i) value[i] *= scale;
    }
    const Index block = page * cache.kv_heads + head;
    T* keys = static_cast<T*>(cache.keys) + block * key_page_size<T>(cache) + offset;
    T* values = static_cast<T*>(cache.values) + (block * kPageSize + offset) * cache.value_stride;
    store_entry(key, value, size, keys, values);
  }
}

void rotate_and_store(const RotaryArgs& args, int threads) {
  for_each_row(args.rows, threads, [&](Index row) {
    if (args.cache.format == Format::kInt8) return rotate_and_store_row<Int8>(args, row);
    with_type_of(args.cache.format, [&](auto number) { rotate_and_store_row<decltype(number)>(args, row); });
  });
}

}  // namespace
}  // namespace foredraft
