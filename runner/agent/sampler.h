// Turns a row of logits into a token, by the numbered rules at the top of runner/sampler.py.
#pragma once

#include "step.h"

namespace agent {

// A token for each of step.rows. `logits` are [step.rows, columns], and are overwritten.
std::vector<uint32_t> pick_tokens(float* logits, size_t columns, const Step& step);

}  // namespace agent
