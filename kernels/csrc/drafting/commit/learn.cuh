// Sums one training sample's gradients, at the nodes that the committed tokens reached.
#pragma once

#include "drafting/commit/backlog.cuh"

namespace dg {

// Errors are rounded to whole multiples of 1 / kErrorUnits, up or down by a hash. That spares the
// rows of most unlikely candidates, and unlike dropping small errors, it leans to neither side.
constexpr int kErrorUnits = 32;
constexpr int kLearningWarps = 8;

struct LearnShared {
  struct Errors {
    int32_t errors[kCandidates];
    uint32_t active[kCandidates];
    int32_t position[kHidden];
  };

  Errors warps[kLearningWarps];
  Draft tree[kMaxNodes];
  int32_t tokens[kMaxNodes];
  int32_t nodes[kMaxNodes];  // The one that each token came after.
  int32_t reached;
};

DG_FN int32_t slope_of(int unit, uint32_t active, int32_t error) {
  return (active >> unit & 1) * (unit % 2 ? -error : error);
}

DG_FN void learn_example(const Warp& warp, const Example& example, int32_t truth, uint32_t seed,
                         Backlog& backlog, LearnShared::Errors& shared) {
  const int count = example.count;
  warp.sync();
  warp.for_each(kHidden, [&](int unit) { shared.position[unit] = 0; });
  const uint32_t total = warp.sum(count, [&](int i) { return example.odds[i]; });
  const float to_prob = 1.0f / static_cast<float>(total + (1u << kOddsBits));
  warp.sync();
  warp.for_each(count, [&](int i) {
    const uint32_t odds = example.odds[i], active = example.active[i];
    const bool is_true = example.tokens[i] == truth;
    // Odds at a limit cannot move beyond it. Pushing on would drive the weights away for ever.
    const bool is_stuck = !odds || odds == (is_true ? 1u << kOddsOctaves : 1u);
    const float error = is_true - static_cast<float>(static_cast<int32_t>(odds)) * to_prob;
    const int32_t fine = static_cast<int32_t>(error * (kErrorUnits << 16));
    const int32_t rounded =
        is_stuck ? 0 : (fine + static_cast<int32_t>(scramble(seed + i) >> 16)) >> 16;
    shared.errors[i] = rounded, shared.active[i] = active;
    if (!rounded) return;
    DG_VECTOR_LOOP
    for (int unit = 0; unit < kHidden; ++unit)
      block_add(&shared.position[unit], slope_of(unit, active, rounded));
  });
  warp.sync();
  if (!warp.max(count, [&](int i) { return shared.errors[i] != 0; })) return;

  const auto add_gradient = [&](Vote vote) {
    int32_t* gradient = backlog.gradients[vote.row()];
    if (vote.candidate() == kPosition) {
      DG_VECTOR_LOOP
      for (int unit = 0; unit < kHidden; ++unit) grid_add(&gradient[unit], shared.position[unit]);
    } else {
      const int32_t error = shared.errors[vote.candidate()];
      const uint32_t active = shared.active[vote.candidate()];
      if (!error) return;
      DG_VECTOR_LOOP
      for (int unit = 0; unit < kHidden; ++unit)
        grid_add(&gradient[unit], slope_of(unit, active, error));
    }
    grid_or(&backlog.touched[vote.row() / 32], 1u << vote.row() % 32);
  };
  if constexpr (Warp::kIsSerial) {
    // Most candidates have no error. Their votes are dropped without a branch to mispredict.
    Vote kept[kMaxVotes];
    int kept_count = 0;
    for (int i = 0; i < example.vote_count; ++i) {
      const Vote vote = kept[kept_count] = {example.votes[i]};
      const int candidate = vote.candidate();
      kept_count += (candidate == kPosition) | (shared.errors[candidate % kCandidates] != 0);
    }
    for (int i = 0; i < kept_count; ++i) prefetch(backlog.gradients[kept[i].row()]);
    for (int i = 0; i < kept_count; ++i) add_gradient(kept[i]);
  } else {
    warp.for_each_gathered(
        example.vote_count, example.votes, [](int i) { return i; },
        [&](int, uint32_t vote) { add_gradient({vote}); });
  }
}

// Notes which of the corpora, and whether the other drafter, had the first token.
template <class Block>
DG_FN void judge_sources(const Block& block, const TrainingSample& sample, int32_t truth,
                         Backlog& backlog) {
  block.for_each(sample.corpus_count, [&](int i) {
    bool known = false;
    for (const uint32_t word : sample.successors[i]) {
      known |= word && static_cast<int32_t>(word & kTokenMask) == truth;
    }
    grid_add(&backlog.corpus_trials[sample.corpus_rows[i]], 1);
    grid_add(&backlog.corpus_hits[sample.corpus_rows[i]], known);
  });
  block.once([&] {
    if (sample.merged_token < 0) return;
    grid_add(&backlog.merged_trials, 1);
    grid_add(&backlog.merged_hits, sample.merged_token == truth);
  });
}

template <class Block>
DG_FN void learn(const Block& block, const DrafterState& state, const NewTokens& batch,
                 const TrainingBuffers& training, int number, int64_t tick, Backlog& backlog,
                 LearnShared& shared) {
  TrainingSample& sample = training.samples[number];
  const int size = sample.size;
  if (!size) return;
  const int64_t slot = sample.slot;
  const int from_end = static_cast<int>(block.max(batch.rows, [&](int row) -> uint64_t {
    return at(batch.slots, row) == slot ? batch.rows - row : 0;
  }));
  if (!from_end || state.requests[slot].serial != sample.serial) return;
  const RowTokens tokens = {batch, state.contexts + slot * state.context_stride,
                            batch.rows - from_end, sample.length};
  const int count = lesser(tokens.checked_count(block, state), size);
  if (count <= 0) return;

  block.for_each(size, [&](int node) { shared.tree[node].word = sample.drafts[node]; });
  block.for_each(count, [&](int i) { shared.tokens[i] = static_cast<int32_t>(tokens[i]); });
  block.sync();
  block.once([&] {
    int reached = 1;
    shared.nodes[0] = 0;
    for (int node = 1; node < size && reached < count; ++node) {
      const Draft draft = shared.tree[node];
      if (draft.parent() == shared.nodes[reached - 1] &&
          draft.token() == shared.tokens[reached - 1]) {
        shared.nodes[reached++] = node;
      }
    }
    shared.reached = reached, sample.size = 0;
  });
  block.sync();

  static_assert(Block::kWarps <= kLearningWarps, "each warp needs errors of its own");
  block.for_each_warp(shared.reached, [&](const Warp& warp, int i) {
    const int example = sample.examples[shared.nodes[i]];
    if (example < 0) return;
    const uint32_t seed =
        static_cast<uint32_t>(((tick * kTrainingSamples + number) * kMaxNodes + i) * kCandidates);
    learn_example(warp, training.examples[number * kMaxTasks + example], shared.tokens[i], seed,
                  backlog, shared.warps[i % Block::kWarps]);
  });
  judge_sources(block, sample, shared.tokens[0], backlog);
}

}  // namespace dg
