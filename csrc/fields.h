// One column's place in the fields of a panel.
#pragma once

#include <cstring>

#include "layouts.h"

namespace foredraft {

template <class Number>
Number read_number(const std::uint8_t* source) {
  Number number;
  std::memcpy(&number, source, sizeof number);
  return number;
}

inline float from_bits(std::uint32_t bits) { return read_number<float>(reinterpret_cast<const std::uint8_t*>(&bits)); }

inline float from_bf16(const std::uint8_t* source) {
  return from_bits(std::uint32_t(read_number<std::uint16_t>(source)) << 16);
}

// A field is named by `before`, the bytes that the column has in earlier fields.
template <class Byte>
class Column {
 public:
  Column(Byte* panels, Format format, Index lanes, Index depth, Index column)
      : width_(2 * lanes),
        start_(panels + column / width_ * width_ * column_bytes(format, depth)),
        place_(column % width_),
        bf16_place_(column % lanes * 2 + place_ / lanes) {}

  void skip(Index bytes) { start_ += bytes * width_; }

  Byte* field(Index before, Index size) const { return start_ + before * width_ + place_ * size; }
  Byte* bf16_field(Index before) const { return start_ + before * width_ + bf16_place_ * 2; }

  template <class Number>
  Number read(Index before) const {
    return read_number<Number>(field(before, sizeof(Number)));
  }

  void write(Index before, const void* source, Index size) const { std::memcpy(field(before, size), source, size); }

 private:
  Index width_;
  Byte* start_;
  Index place_, bf16_place_;
};

}  // namespace foredraft
