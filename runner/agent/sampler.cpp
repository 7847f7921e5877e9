#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numeric>

namespace agent {
namespace {

constexpr size_t kPenaltyWindow = 64;

double draw(uint64_t seed, uint64_t position) {
  uint64_t z = seed + (position + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return static_cast<double>((z ^ (z >> 31)) >> 11) * 0x1p-53;
}

void penalize(float* scores, const Step& step, const std::vector<uint32_t>& lineage) {
  const Pick& pick = *step.pick;
  std::vector<uint32_t> seen;  // newest first
  for (const uint32_t row : lineage) seen.push_back(step.tokens[row]);
  seen.insert(seen.end(), pick.recent.rbegin(), pick.recent.rend());
  seen.resize(std::min(seen.size(), kPenaltyWindow));
  for (auto id = seen.begin(); id != seen.end(); ++id) {
    if (*id >= pick.vocabulary || std::find(seen.begin(), id, *id) != id) continue;
    float& score = scores[*id];
    score = score > 0 ? score / pick.repetition_penalty : score * pick.repetition_penalty;
  }
}

void forbid(float* scores, uint32_t count, const Bytes& allowed) {
  for (uint32_t id = 0; id < count; ++id) {
    if (id / 8 >= allowed.size() || !(allowed[id / 8] >> id % 8 & 1)) {
      scores[id] = -std::numeric_limits<float>::infinity();
    }
  }
}

// The kept ids, in order.
std::vector<uint32_t> top_k(const float* scores, uint32_t count, uint32_t k) {
  std::vector<uint32_t> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  if (k == 0 || k >= count) return ids;
  std::partial_sort(ids.begin(), ids.begin() + k, ids.end(), [scores](uint32_t a, uint32_t b) {
    return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
  });
  ids.resize(k);
  std::sort(ids.begin(), ids.end());
  return ids;
}

// The smallest weight that top-p keeps. Weights are sorted a band at a time, as the first is usually enough.
double nucleus_edge(std::vector<double> weights, double top_p) {
  const double needed = top_p * std::accumulate(weights.begin(), weights.end(), 0.0);
  double sum = 0;
  auto next = weights.begin();
  for (const double floor : {1e-2, 1e-3, 1e-4, 1e-5, 0.0}) {
    const auto end = std::partition(next, weights.end(), [floor](double weight) { return weight > floor; });
    std::sort(next, end, std::greater<>());
    for (; next != end; ++next) {
      if ((sum += *next) >= needed) return *next;
    }
  }
  return 0;
}

size_t invert_cdf(const std::vector<double>& weights, double uniform) {
  const double target = uniform * std::accumulate(weights.begin(), weights.end(), 0.0);
  double sum = 0;
  size_t last = 0;
  for (size_t index = 0; index < weights.size() && sum <= target; ++index) {
    sum += weights[index];
    if (weights[index] > 0) last = index;
  }
  return last;
}

uint32_t pick_token(float* scores, const Step& step, uint32_t row, bool refuted) {
  const Pick& pick = *step.pick;
  const auto lineage = step.lineage(row);
  if (pick.repetition_penalty != 1) penalize(scores, step, lineage);
  if (pick.allowed) forbid(scores, pick.vocabulary, *pick.allowed);

  float* end = scores + pick.vocabulary;
  const float* best = std::max_element(scores, end);
  require(std::isfinite(*best) && std::none_of(scores, end, [](float score) { return std::isnan(score); }),
          "the model's logits aren't finite numbers. Check it with `qnn-llama verify`");
  if (pick.temperature == 0 || refuted) return best - scores;

  const auto ids = top_k(scores, pick.vocabulary, pick.top_k);
  std::vector<double> weights(ids.size());
  for (size_t i = 0; i < ids.size(); ++i)
    weights[i] = std::exp((double{scores[ids[i]]} - *best) / pick.temperature);
  const double lightest = std::max(pick.min_p, pick.top_p < 1 ? nucleus_edge(weights, pick.top_p) : 0);
  for (double& weight : weights) weight = weight >= lightest ? weight : 0;
  return ids[invert_cdf(weights, draw(pick.seed, step.length + lineage.size()))];
}

}  // namespace

std::vector<uint32_t> pick_tokens(float* logits, size_t columns, const Step& step) {
  std::vector<uint32_t> tokens;
  std::map<int64_t, std::optional<uint32_t>> leads_to;  // by row; a refuted one leads nowhere
  for (const uint32_t row : step.rows) {
    const auto parent = leads_to.find(step.parents[row]);
    const bool refuted =
        step.pick->branch_only && parent != leads_to.end() && parent->second != step.tokens[row];
    tokens.push_back(pick_token(logits + tokens.size() * columns, step, row, refuted));
    leads_to[row] = refuted ? std::nullopt : std::optional(tokens.back());
  }
  return tokens;
}

}  // namespace agent
