// What `propose` keeps of a few rows' scoring, so that `commit` can learn without repeating it.
#pragma once

#include "drafting/sources/corpus.cuh"

namespace dg {

// A task is the scoring of one node's children. See drafting/rounds.cuh.
constexpr int kTasksARound = 8;
constexpr int kMaxTasks = kTasksARound * (kMaxNodes / kTasksARound + 1);

// Slot s uses training sample s % kTrainingSamples. Where several rows would, they take turns.
constexpr int kTrainingSamples = 8;
// A sample waits this many commits for its own, which a pipelined engine makes late.
constexpr int kSamplePatience = 8;

// One task.
struct Example {
  int32_t count;
  int32_t vote_count;
  int32_t tokens[kCandidates];
  uint32_t odds[kCandidates];
  uint32_t active[kCandidates];  // See active_units.
  uint32_t votes[kMaxVotes];
};

struct TrainingSample {
  int32_t size;  // Of the tree. 0 once it has been learned from.
  int32_t slot;
  int32_t serial;
  int32_t length;  // Of the context.
  int64_t tick;
  uint64_t drafts[kMaxNodes];
  int32_t examples[kMaxNodes];  // For each node, or -1 if it was not scored.
  // What each source offered at the root, by which it is trusted.
  int32_t merged_token;
  int32_t corpus_count;
  int32_t corpus_rows[kPooledCorpora];
  uint32_t successors[kPooledCorpora][kTopSuccessors];
};

struct TrainingBuffers {
  TrainingSample* samples;  // [kTrainingSamples]
  Example* examples;        // [kTrainingSamples, kMaxTasks]
};

}  // namespace dg
