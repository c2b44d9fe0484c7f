// The shared memory in which drafting/rounds.cuh grows a tree.
#pragma once

#include "drafting/lesson.cuh"
#include "drafting/predictor.cuh"

namespace dg {

// A draft whose `parent` is the task that predicted it.
struct Node {
  Draft draft;
  int32_t lead_position;
  int8_t lead_text;
  int8_t lead_length;
  int8_t reach;  // The longest match that ends with it.
  int8_t task;   // The one that predicted its children, or -1.
};

// A node to be predicted. Tasks are numbered through all rounds, and a parent's number is lower.
struct Task {
  int32_t token;  // -1 where a warp has nothing to do.
  float chance;   // A planned node's probability, or a guessed one's once its parent is reached.
  int16_t hint_node;
  int8_t merged_node;
  int8_t parent;
  int8_t depth;
  int8_t reach;
  int8_t
      guesses;  // How many tasks in a row, ending with this one, were guessed from the one before.

  static DG_FN Task root(int32_t token, int hint_node, int merged_node) {
    return {token, 1.0f, static_cast<int16_t>(hint_node), static_cast<int8_t>(merged_node), -1, 0,
            kTail, 0};
  }
  static DG_FN Task none() { return {-1}; }
};

// What a node of the tree asks of a round, and has got so far.
struct alignas(8) Bid {
  float promise;  // The probability that it expects of its path's next node, or 0.
  int8_t tasks;
  int8_t room;  // How many tasks its path can take before it is too deep for the tree.
  int8_t reach;
  int8_t first_turn;
};

struct Rounds {
  // Children are counted by half octaves of probability, which tells roughly where a tree ends.
  static constexpr int kBins = 32;
  static constexpr int kContenders = kMaxNodes + kTasksARound * kCandidates;

  Survey survey;
  Lesson* lesson;  // Or null.
  Example* examples;
  Predictor predictors[kTasksARound];
  Node trees[2][kMaxNodes];  // Best first. Rounds write them in turn.
  Task tasks[kMaxTasks];
  uint64_t contenders[kContenders];
  uint16_t sources[kContenders];  // A node of the last tree, or 64 * (1 + predictor) + candidate.
  uint32_t bins[kBins];
  float task_probs[kTasksARound];
  Bid bids[kMaxNodes];
  int8_t path_nodes[kTasksARound];
  int32_t path_count;
  int32_t contender_count;
};

}  // namespace dg
