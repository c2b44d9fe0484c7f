// The shared memory in which drafting/rounds.cuh grows a tree.
#pragma once

#include "drafting/plan.cuh"
#include "drafting/scorer.cuh"
#include "drafting/training_sample.cuh"

namespace dg {

constexpr int kNoTask = -1;

// A node of the growing tree. Nodes change places every round and tasks never do, so the draft's
// `parent` is the task that found it. drafting/propose.cu turns that into a node at the end.
struct Node {
  Draft draft;
  // A Lead in fewer bytes: where to read a guess at the tokens after this one.
  int32_t lead_position;
  int8_t lead_text;
  int8_t lead_length;
  int8_t reach;  // The length of the longest match that ends with it.
  int8_t task;   // The one that scored its children, or kNoTask.

  static DG_FN Node root(int32_t token, Lead lead) {
    return {
        Draft::pack(/*prob=*/1.0f, /*parent=*/0, token, /*origin=*/0),
        lead.position,
        static_cast<int8_t>(lead.text),
        static_cast<int8_t>(lead.length),
        /*reach=*/kTail,
        /*task=*/kNoTask,
    };
  }

  DG_FN Lead lead() const { return {lead_text, lead_position, lead_length}; }
};

// A node whose children are to be scored. Tasks are numbered through all rounds, and a parent's
// number is lower. A path's tasks have consecutive numbers: the planned one, then those guessed.
struct Task {
  int32_t token;  // -1 where a warp has nothing to do.
  // A planned node's probability, or a guessed one's once its parent is reached. The latter is 0
  // until the parent's scorer finds the token.
  float chance;
  int16_t hint_node;   // Its place in the grammar's hints, or -1.
  int8_t merged_node;  // Its place in another drafter's tree, or -1.
  int8_t parent;       // A task.
  int8_t depth;
  int8_t reach;      // As in Node. It limits the orders that are looked up in the history.
  int8_t path_step;  // 0 for a planned task, 1 for the first guess after it, and so on.

  static DG_FN Task none() { return {/*token=*/-1}; }

  static DG_FN Task root(int32_t token, int hint_node, int merged_node) {
    return {
        token,
        /*chance=*/1.0f,
        static_cast<int16_t>(hint_node),
        static_cast<int8_t>(merged_node),
        /*parent=*/kNoTask,
        /*depth=*/0,
        /*reach=*/kTail,
        /*path_step=*/0,
    };
  }

  DG_FN bool is_guessed() const { return path_step != 0; }
};

struct Rounds {
  static constexpr int kBins = 32;
  static constexpr int kContenders = kMaxNodes + kTasksARound * kCandidates;

  RequestSources sources;
  // These wait here, since the kernel has no registers to spare.
  int64_t slot;
  int32_t root;
  TrainingSample* sample;  // Or null.
  Example* examples;
  Scorer scorers[kTasksARound];  // Scorer i does task i of the round.
  Node trees[2][kMaxNodes];      // Best first. Rounds write them in turn.
  Task tasks[kMaxTasks];
  // The Draft words that compete for the next tree: the last tree's nodes, then new children.
  uint64_t contenders[kContenders];
  // Where the rest of each contender is: a node of the last tree, or a `child_home`.
  uint16_t homes[kContenders];
  // The children of all rounds so far, counted by half octaves of probability from 1 downwards.
  // That tells roughly where the tree ends, without a sort.
  uint32_t bins[kBins];
  float task_probs[kTasksARound];  // Of the nodes that this round scores.
  Plan plan;
  int32_t contender_count;

  static DG_FN int child_home(int scorer, int candidate) {
    return kMaxNodes + scorer * kCandidates + candidate;
  }
};

}  // namespace dg
