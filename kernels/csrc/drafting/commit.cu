// A whole commit in one launch, whose blocks do different jobs side by side:
//
//   a block a row     append    extends the context, and notes the new tokens in this backlog
//   a block a sample  learn     sums a training sample's gradients in this backlog
//   one block         log       logs the last backlog's tokens, and applies its counts
//   `shares` blocks   adapt     apply the last backlog's gradients
//   `shares` blocks   remember  count the last backlog's tokens in the history
//
// No job reads what another writes, so learning and remembering take effect one commit late, and
// the step waits only for the longest job. A launch without rows catches up.
#include "drafting/commit/adapt.cuh"
#include "drafting/commit/append.cuh"
#include "drafting/commit/remember.cuh"

namespace dg {

struct CommitArgs {
  DrafterState state;
  NewTokens batch;
  TrainingBuffers training;
  Learner learner;
  HistoryLog log;
  Backlog* backlogs;  // [2]
  Span* pending;      // [2, max_requests]
  int32_t* carries;   // [2, max_requests, kCarryWords]
  Span* latest;       // [max_requests]
  Totals* totals;
  int64_t* finished;   // [1]: equals the clock unless a launch is under way.
  int32_t is_carried;  // If not, a launch without rows must follow at once.
};

struct CommitShared {
  static constexpr bool kSpreadOverThreads = false;
  union {
    AppendShared append;
    LearnShared learn;
    RememberShared remember;
  };
  int64_t tick;
};

template <class Block>
DG_FN int64_t part_of_tick(const Block& block) {
  return block.index() ? 1 : (1 << kTickBits) - (block.count() - 1);
}

// How many launches came before this one. A graph's arguments never change, so the device counts:
// the blocks together add one tick, and each sees the clock before its own part is in. A barrier.
template <class Block>
DG_FN int64_t take_tick(const Block& block, const DrafterState& state, CommitShared& shared) {
  block.once([&] { shared.tick = grid_add(state.clock, part_of_tick(block)) >> kTickBits; });
  block.sync();
  return shared.tick;
}

DG_FN Responses responses_of(const CommitArgs& args, int turn) {
  const Backlog& backlog = args.backlogs[turn];
  return {backlog.is_carried ? args.carries : args.state.contexts,
          args.pending + turn * args.state.max_requests, backlog.rows};
}

template <class Block>
DG_FN void do_job(const Block& block, const CommitArgs& args, CommitShared& shared) {
  const DrafterState& state = args.state;
  const int64_t tick = take_tick(block, state, shared);
  const int turn = tick % 2, shares = (block.count() - args.batch.rows - kTrainingSamples - 1) / 2;
  Backlog &current = args.backlogs[turn], &last = args.backlogs[1 - turn];

  int job = block.index();
  if (job < shares) {
    return remember_tokens(block, state.history, responses_of(args, 1 - turn), job, shares,
                           kOrderZeroTokens, shared.remember);
  }
  if ((job -= shares) < kTrainingSamples) {
    return learn(block, state, args.batch, args.training, job, tick, current, shared.learn);
  }
  if ((job -= kTrainingSamples) < shares)
    return adapt_weights(block, state, args.learner, last, job, shares);
  if ((job -= shares) == 0) {
    if (!last.is_logged) log_tokens(block, args.log, responses_of(args, 1 - turn), shared.remember);
    adapt_tuning(block, state, last);
    return block.once([&] {
      current.rows = args.batch.rows, current.is_carried = args.is_carried, current.is_logged = 0;
      current.log_start = *args.log.logged;
    });
  }
  const int row = job - 1;
  const int64_t cell = turn * state.max_requests + row, offset = cell * kCarryWords;
  const Handover handover = {current,
                             *args.totals,
                             args.pending[cell],
                             args.latest[row],
                             args.is_carried ? args.carries + offset : nullptr,
                             offset};
  append(block, state, args.batch, row, handover, shared.append);
}

// When no commit follows, a history store's thread reads the last one's tokens from the backlog.
// `finished` tells it that they are whole.
template <class Block>
DG_FN void commit(const Block& block, const CommitArgs& args, CommitShared& shared) {
  do_job(block, args, shared);
  block.sync();
  block.once([&] { grid_add(args.finished, part_of_tick(block)); });
}

// Logs the last commit's tokens early, for a save. It changes nothing that drafts depend on, so
// one rank may do it alone.
template <class Block>
DG_FN void log_backlog(const Block& block, const CommitArgs& args, CommitShared& shared) {
  const int turn = 1 - (*args.state.clock >> kTickBits) % 2;
  if (args.backlogs[turn].is_logged) return;
  log_tokens(block, args.log, responses_of(args, turn), shared.remember);
  block.sync();
  block.once([&] { args.backlogs[turn].is_logged = 1; });
}

}  // namespace dg

DG_KERNEL(commit, CommitArgs, CommitShared, 256)
DG_KERNEL(log_backlog, CommitArgs, CommitShared, 256)
