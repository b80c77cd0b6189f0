// Between a matrix's rows, as ops/formats.py and ops/blocks.py define them, and panels.
#pragma once

#include "layouts.h"

namespace foredraft {

struct PackingArgs {
  const std::uint8_t* values;  // [rows, source_bytes(format, depth)]
  const std::uint8_t* scales;  // [rows, groups] bf16, for a format that has them apart; or null
  std::uint8_t* panels;
  Format format;
  Index lanes, rows, depth;
  Index first_column;  // counted through all panels
  bool gated;          // whether the rows take only half of each panel
};

constexpr bool has_scales_apart(Format format) { return format == Format::kInt8 || format == Format::kMxfp4; }

// Of a row's values.
Index source_bytes(Format format, Index depth);

void pack(const PackingArgs&, int threads);

// The numbers that a column stands for, counted through all panels.
void unpack_column(const std::uint8_t* panels, Format format, Index lanes, Index depth, Index column, float* output);

}  // namespace foredraft
