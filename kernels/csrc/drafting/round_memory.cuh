// The shared memory in which drafting/rounds.cuh grows a tree.
#pragma once

#include "drafting/lesson.cuh"
#include "drafting/plan.cuh"
#include "drafting/scorer.cuh"

namespace dg {

// A draft whose `parent` is the task that scored it.
struct Node {
  Draft draft;
  int32_t lead_position;
  int8_t lead_text;
  int8_t lead_length;
  int8_t reach;  // The longest match that ends with it.
  int8_t task;   // The one that scored its children, or -1.
};

// A node whose children are to be scored. Tasks are numbered through all rounds, and a parent's
// number is lower.
struct Task {
  int32_t token;  // -1 where a warp has nothing to do.
  float chance;   // A planned node's probability, or a guessed one's once its parent is reached.
  int16_t hint_node;
  int8_t merged_node;
  int8_t parent;
  int8_t depth;
  int8_t reach;
  int8_t guesses;  // How many guessed tasks in a row end with it. Each follows its parent.

  static DG_FN Task root(int32_t token, int hint_node, int merged_node) {
    return {token, 1.0f, static_cast<int16_t>(hint_node), static_cast<int8_t>(merged_node), -1, 0,
            kTail, 0};
  }
  static DG_FN Task none() { return {-1}; }
};

struct Rounds {
  // Children are counted by half octaves of probability, which tells roughly where a tree ends.
  static constexpr int kBins = 32;
  static constexpr int kContenders = kMaxNodes + kTasksARound * kCandidates;

  RequestSources sources;
  // These wait here, since the kernel has no registers to spare.
  int64_t slot;
  int32_t root;
  Lesson* lesson;  // Or null.
  Example* examples;
  Scorer scorers[kTasksARound];
  Node trees[2][kMaxNodes];  // Best first. Rounds write them in turn.
  Task tasks[kMaxTasks];
  uint64_t contenders[kContenders];
  uint16_t homes[kContenders];  // A node of the last tree, or 64 * (1 + scorer) + candidate.
  uint32_t bins[kBins];
  float task_probs[kTasksARound];
  Plan plan;
  int32_t contender_count;
};

}  // namespace dg
