// Step of steps.py, and the inputs that positions.py derives from it.
#pragma once

#include <optional>

#include "description.h"

namespace agent {

struct Pick {
  double temperature, top_p, min_p;
  float repetition_penalty;
  uint32_t top_k;
  uint64_t seed;
  uint32_t vocabulary;
  std::vector<uint32_t> recent;
  std::optional<Bytes> allowed;
  bool branch_only;
};

struct Move {
  uint32_t from, to;
};

struct Step {
  uint32_t width, slots, length, start, first_slot;
  bool long_rope;
  std::vector<uint32_t> tokens;
  std::vector<int32_t> parents;  // of every token; in a chain, each row follows the one before
  std::vector<uint32_t> rows;
  std::vector<Move> moves;
  std::optional<Pick> pick;

  // Refuses a step that contradicts itself or the vocabulary.
  static Step read(Reader& reader, uint32_t vocabulary);

  uint32_t origin() const { return start + first_slot; }
  // The rows that `row` attends to, newest first. A row of padding has only itself.
  std::vector<uint32_t> lineage(uint32_t row) const;

  // [width, columns]
  void write_table(const Tensor& table, uint8_t* codes) const;
  // [width, slots + width]
  void write_mask(const Tensor& mask, uint8_t* codes) const;
};

}  // namespace agent
