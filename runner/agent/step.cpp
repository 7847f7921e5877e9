#include "step.h"

#include <algorithm>

namespace agent {
namespace {

constexpr float kMasked = -1e9;

Pick read_pick(Reader& reader, uint32_t vocabulary, bool branch_only) {
  Pick pick{reader.get<double>(),
            reader.get<double>(),
            reader.get<double>(),
            reader.get<float>(),
            reader.u32(),
            reader.get<uint64_t>(),
            std::min(reader.u32(), vocabulary),
            reader.array<uint32_t>(),
            {},
            branch_only};
  if (reader.flag()) pick.allowed = reader.array<uint8_t>();
  require(pick.vocabulary > 0 && pick.temperature >= 0, "the sampling settings are out of range");
  return pick;
}

}  // namespace

Step Step::read(Reader& reader, uint32_t vocabulary) {
  Step step{reader.u32(),
            reader.u32(),
            reader.u32(),
            reader.u32(),
            reader.u32(),
            reader.flag(),
            reader.array<uint32_t>(),
            reader.array<int32_t>(),
            reader.array<uint32_t>(),
            reader.array<Move>(),
            {}};
  const uint32_t picking = reader.u32();
  require(picking <= 2, "the way of picking is unknown");
  if (picking) step.pick = read_pick(reader, vocabulary, picking == 2);
  reader.finish();

  const size_t count = step.tokens.size();
  require(count > 0 && count <= step.width && step.length + count <= step.slots,
          "the tokens don't fit the step");
  require(size_t{step.first_slot} + std::max(step.start, step.length) <= step.slots,
          "the window lies outside the cache");
  require(step.parents.size() == count && step.rows.size() <= step.width,
          "the step has stray parents or rows");
  for (size_t row = 0; row < count; ++row) {
    require(step.tokens[row] < vocabulary, "a token lies past the vocabulary");
    require(step.parents[row] >= -1 && step.parents[row] < static_cast<int64_t>(row),
            "a row follows no earlier row");
  }
  for (const uint32_t row : step.rows) require(row < count, "a wanted row has no token");
  return step;
}

std::vector<uint32_t> Step::lineage(uint32_t row) const {
  if (row >= tokens.size()) return {row};
  std::vector<uint32_t> chain;
  for (int32_t at = row; at >= 0; at = parents[at]) chain.push_back(at);
  return chain;
}

void Step::write_table(const Tensor& table, uint8_t* codes) const {
  const Bytes& source = long_rope && !table.long_rows.empty() ? table.long_rows : table.rows;
  const size_t size = table.columns * table.encoding.code_size();
  for (uint32_t row = 0; row < width; ++row) {
    const size_t position = length + lineage(row).size() - 1;
    std::memcpy(codes + row * size, source.data() + position * size, size);
  }
}

void Step::write_mask(const Tensor& mask, uint8_t* codes) const {
  const Encoding& encoding = mask.encoding;
  const size_t columns = size_t{slots} + width, size = encoding.code_size();
  const size_t reach = mask.index ? mask.index : columns;
  uint8_t visible[2];
  encoding.fill(0, 1, visible);
  encoding.fill(kMasked, width * columns, codes);
  for (uint32_t row = 0; row < width; ++row, codes += columns * size) {
    const auto chain = lineage(row);
    const size_t own = std::min(reach, chain.size());
    for (size_t back = 0; back < own; ++back)
      std::memcpy(codes + (slots + chain[back]) * size, visible, size);
    const size_t cached = row < tokens.size() ? std::min<size_t>(reach - own, length) : 0;
    encoding.fill(0, cached, codes + (first_slot + length - cached) * size);
  }
}

}  // namespace agent
