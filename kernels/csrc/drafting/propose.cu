// Proposes each request's draft tree. One block a row; drafting/rounds.cuh grows the tree.
#include "drafting/rounds.cuh"

namespace dg {

// Two blocks fit one multiprocessor of an H100, and one fits the 99 KB of sm_86 and sm_120.
constexpr int kProposeBytes = 98 << 10;

struct ProposeArgs {
  DrafterState state;
  Hints hints;
  MergedTrees merged;
  TrainingBuffers training;
  Indices slots;
  Indices limits;  // The most nodes for each row. May be null.
  int32_t* tokens;
  int32_t* parents;
  float* probs;
  int32_t* sizes;
  int64_t* malformed_rows;  // A count, of merged rows.
  int32_t width;
  int32_t chain;
};

struct ProposeShared {
  static constexpr bool kSpreadOverThreads = true;
  Rounds rounds;
  int8_t node_of_task[kMaxTasks];
};

DG_FN int32_t last_token(const DrafterState& state, int64_t slot) {
  const DraftSlot& request = state.requests[slot];
  if (request.status == kContextFull) return request.last_token;
  return state
      .contexts[slot * state.context_stride + clamp(request.length, 1, state.max_context) - 1];
}

// Gives the rounds a training sample to write, if it is this row's turn. Begins with a barrier.
template <class Block>
DG_FN void claim_training_sample(const Block& block, const ProposeArgs& args, int64_t slot,
                                 int length, Rounds& rounds) {
  const int64_t tick = *args.state.clock >> kTickBits;
  const auto turn = [&](int64_t of) {
    return scramble(static_cast<uint32_t>(of + tick * kMaxRequests));
  };
  const bool yields = block.any(block.count(), [&](int row) {
    const int64_t other = at(args.slots, row);
    return other >= 0 && other % kTrainingSamples == slot % kTrainingSamples &&
           turn(other) > turn(slot);
  });
  block.once([&] {
    rounds.sample = nullptr;
    // A full context lacks the last tokens, so what is scored on it would teach nonsense.
    if (yields || args.state.requests[slot].status != kRunning) return;
    TrainingSample& sample = args.training.samples[slot % kTrainingSamples];
    if (sample.size && sample.slot != slot && tick - sample.tick < kSamplePatience) return;
    sample.slot = static_cast<int32_t>(slot), sample.tick = tick;
    sample.serial = args.state.requests[slot].serial, sample.length = length;
    rounds.sample = &sample;
    rounds.examples = args.training.examples + slot % kTrainingSamples * kMaxTasks;
  });
}

// Writes a row of the output, and keeps the tree for the commit.
template <class Block, class DraftAt>
DG_FN void write_tree(const Block& block, const ProposeArgs& args, int64_t slot, int size,
                      int kept_size, Status status, DraftAt draft_at) {
  const DrafterState& state = args.state;
  const int64_t row = block.index();
  block.for_each(args.width, [&](int node) {
    const int64_t cell = row * args.width + node;
    const Draft draft = draft_at(node < size ? node : 0);
    args.tokens[cell] = draft.token();
    args.parents[cell] = node > 0 && node < size ? draft.parent() : -1;
    args.probs[cell] = node < size ? draft.prob() : 0.0f;
    if (node < size) state.drafts[slot * state.max_nodes + node] = draft.word;
  });
  block.once([&] {
    args.sizes[row] = size;
    state.row_status[row] = status;
    if (status == kBadTree) grid_add(args.malformed_rows, 1);
    if (size) state.requests[slot].draft_size = size, state.requests[slot].kept_size = kept_size;
  });
}

template <class Block>
DG_FN void propose(const Block& block, const ProposeArgs& args, ProposeShared& shared) {
  const DrafterState& state = args.state;
  const int row = block.index();
  const int64_t slot = at(args.slots, row);
  const Status status = check_slot(block, state, args.slots, row);
  const bool served = status == kRunning || status == kContextFull;
  const int32_t last = served ? last_token(state, slot) : 0;
  const int32_t root = is_token(state, last) ? last : 0;
  int64_t wanted = args.limits.data ? at(args.limits, row) : args.width;
  if (status != kRunning) {
    // A request that has outgrown its context gets no drafts of ours, but a kept chain stands.
    const bool is_kept = served && args.merged.tokens.data && args.merged.is_kept(row);
    wanted = is_kept ? lesser(wanted, at(args.merged.sizes, row)) : 1;
  }
  const int limit = static_cast<int>(clamp<int64_t>(wanted, 1, args.width));
  if (limit == 1) {
    return write_tree(block, args, slot, served, 0, status,
                      [&](int) { return Draft::pack(1.0f, 0, root, 0); });
  }

  const DraftSlot& request = state.requests[slot];
  const Text context = {state.contexts + slot * state.context_stride,
                        clamp(request.length, 1, state.max_context)};
  claim_training_sample(block, args, slot, context.length, shared.rounds);
  block.once([&] { shared.rounds.slot = slot, shared.rounds.root = root; });
  shared.rounds.sources.prepare(block, state, slot, context, last, args.hints, args.merged);
  Growth<Block> growth = {block, state, args.hints, shared.rounds, limit, args.chain != 0};
  growth.run();

  const Node* tree = growth.tree();
  block.for_each(growth.size, [&](int node) {
    if (tree[node].task >= 0) shared.node_of_task[tree[node].task] = node;
  });
  block.sync();
  const MergedSource& merged = shared.rounds.sources.merged;
  // While the tree grew, its kept nodes counted as certain.
  const int kept_size = lesser(merged.kept_size, growth.size);
  const auto draft_at = [&](int node) {
    const Draft draft = tree[node].draft;
    const float scale =
        kept_size ? merged.kept_prob(lesser(node, kept_size - 1), args.merged.probs) : 1.0f;
    const int parent = node ? shared.node_of_task[draft.parent()] : 0;
    return Draft::pack(draft.prob() * scale, parent, draft.token(), draft.origin());
  };
  const auto own = static_cast<Status>(state.requests[shared.rounds.slot].status);
  const int size = merged.is_sound || own == kRunning ? growth.size : 1;
  write_tree(block, args, shared.rounds.slot, size, kept_size, merged.is_sound ? own : kBadTree,
             draft_at);
  TrainingSample* sample = shared.rounds.sample;
  if (!sample) return;
  block.for_each(growth.size, [&](int node) {
    sample->drafts[node] = draft_at(node).word, sample->examples[node] = tree[node].task;
  });
  block.once([&] { sample->size = growth.size; });
}

}  // namespace dg

DG_LARGE_KERNEL(propose, ProposeArgs, ProposeShared, 512, dg::kProposeBytes)
