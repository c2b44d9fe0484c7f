// Grows one request's tree in a few rounds. Each round:
//
//   1. plan     shares the warps among the unexpanded nodes, by what each is likely to yield;
//   2. guess    extends each such node by a path of guesses, one for each further warp that it got;
//   3. predict  scores the children of all these nodes side by side, a warp each;
//   4. select   keeps the best tree so far.
#pragma once

#include "drafting/guess.cuh"
#include "drafting/record.cuh"
#include "drafting/round_memory.cuh"

namespace dg {

constexpr int kLeastRounds = 3;
// A path of guesses ends where its chance of being right falls below this.
constexpr float kLeastWorth = 0.05f;
// A node is expanded only if a child this many times likelier than expected would get in.
constexpr float kHope = 2.0f;

// Enough to predict every node, and a round for wrong guesses. The batch waits for its slowest row.
DG_FN int rounds_for(int nodes) {
  return greater((nodes + kTasksARound - 1) / kTasksARound + 1, kLeastRounds);
}

// One row's growth. Its own fields are the same in every thread.
template <class Block>
struct Growth {
  const Block& block;
  const DrafterState& state;
  const Hints& hints;
  Rounds& shared;
  int limit;
  bool chain;
  int size = 1;
  int round = 0;

  DG_FN Node* tree() const { return shared.trees[round % 2]; }
  DG_FN int first_task() const { return round * kTasksARound; }

  // After the survey. Ends with a barrier.
  DG_FN void run(int32_t root, int64_t slot) {
    block.for_each(Rounds::kBins, [&](int bin) { shared.bins[bin] = 0; });
    block.for_each_warp(1, [&](const Warp& warp, int) { plant(warp, root, slot); });
    for (; round < rounds_for(limit); ++round) {
      block.for_each_warp(1, [&](const Warp& warp, int) { plan(warp); });
      block.sync();
      if (!shared.path_count) return;
      block.for_each_warp(shared.path_count, [&](const Warp& warp, int i) { guess(warp, i); });
      block.sync();
      predict();
      select();
    }
  }

 private:
  static DG_FN int bin_of(float prob) {
    return lesser<int>((float_bits(1.0f) - float_bits(prob)) >> 22, Rounds::kBins - 1);
  }

  static DG_FN float child_prob(float parent, float chance) {
    return Draft::rounded(lesser(parent * chance, parent));
  }

  DG_FN float prob_of(int task) const {
    int head = task - shared.tasks[task].guesses;
    float prob = shared.tasks[head].chance;
    while (head < task) prob = child_prob(prob, shared.tasks[++head].chance);
    return prob;
  }

  DG_FN float chance_of(const Predictor& predictor, int candidate) const {
    return static_cast<float>(static_cast<int32_t>(predictor.scored.odds[candidate])) *
           (predictor.to_prob * shared.survey.discount);
  }

  // No node in a later bin can be in the tree.
  DG_FN int last_bin(const Warp& warp) const {
    if constexpr (Warp::kIsSerial) {
      int bin = 0;
      for (int room = limit - 1; bin < Rounds::kBins && (room -= shared.bins[bin]) > 0;) ++bin;
      return bin;
    }
    const auto through =
        warp.running_sum(warp.map<Rounds::kBins>([&](int bin) { return shared.bins[bin]; }));
    return warp.sum(Rounds::kBins,
                    [&](int bin) { return static_cast<int>(through[bin]) < limit - 1; });
  }

  // What a new node must beat.
  DG_FN float floor() const { return size == limit ? tree()[size - 1].draft.prob() : 0.0f; }

  DG_FN int depth_of(int node) const {
    return node ? shared.tasks[tree()[node].draft.parent()].depth + 1 : 0;
  }

  DG_FN Place place_of(const Task& task) const {
    return {task.depth, shared.survey.hints.at(state, hints, task.hint_node), task.merged_node,
            task.reach};
  }

  DG_FN Task task_below(const Warp& warp, const Task& above, int parent, int32_t token) const {
    const int hint_node = shared.survey.hints.child(warp, state, hints, above.hint_node, token);
    return {token,
            0.0f,
            static_cast<int16_t>(hint_node),
            static_cast<int8_t>(shared.survey.merged.child(warp, above.merged_node, token)),
            static_cast<int8_t>(parent),
            static_cast<int8_t>(above.depth + 1),
            static_cast<int8_t>(above.reach + 1),
            static_cast<int8_t>(above.guesses + 1)};
  }

  // Makes a predictor's tail end with the path to a task.
  DG_FN void follow_path(const Warp& warp, int number, int32_t* tail) const {
    const int depth = lesser<int>(shared.tasks[number].depth, kTail);
    warp.for_each<kTail>(kTail - depth, [&](int i) { tail[i] = shared.survey.tail()[i + depth]; });
    // A planned task and those guessed from it have consecutive numbers, so they are copied at
    // once.
#pragma unroll 1
    for (int done = 0; done < depth;) {
      const int run = 1 + shared.tasks[number].guesses;
      warp.for_each<kTasksARound>(lesser(run, depth - done), [&](int i) {
        tail[kTail - 1 - done - i] = shared.tasks[number - i].token;
      });
      done += run, number = shared.tasks[number + 1 - run].parent;
    }
  }

  DG_FN void plant(const Warp& warp, int32_t root, int64_t slot) const {
    const Survey& survey = shared.survey;
    const Text context = survey.context.text;
    const int hint_node = survey.hints.size
                              ? survey.hints.reach(warp, state, hints, hints.lengths[slot], context)
                              : -1;
    warp.once([&] {
      uint32_t best = survey.context.root_lead;
      for (int kind = 0; kind < kFollowedTexts; ++kind) {
        best = greater(best, survey.followers[kind].root_lead(kind, context.length));
      }
      const Lead lead = Lead::unpack(best);
      tree()[0] = {Draft::pack(1.0f, 0, root, 0),    lead.position, static_cast<int8_t>(lead.text),
                   static_cast<int8_t>(lead.length), kTail,         -1};
      shared.tasks[0] = Task::root(root, hint_node, survey.merged.size ? 0 : -1);
    });
    warp.sync();
  }

  // Each warp in turn goes to the path that promises most. A path's promise is the probability
  // that it expects of its next node.
  DG_FN void plan(const Warp& warp) const {
    const Node* nodes = tree();
    const float least = floor();
    // A bid is read and written by its node's lane alone, so the turns need no barrier.
    warp.for_each<kMaxNodes>(size, [&](int node) {
      const float prob = nodes[node].draft.prob(), promise = prob * worth_of(nodes[node].reach);
      const int room = limit - 1 - depth_of(node);
      const bool is_open =
          nodes[node].task < 0 && room > 0 && lesser(prob, kHope * promise) > least;
      shared.bids[node] = {is_open ? promise : 0.0f, 0, static_cast<int8_t>(room),
                           nodes[node].reach};
    });
    warp.for_each<kTasksARound>(kTasksARound, [&](int i) {
      if (first_task() + i) shared.tasks[first_task() + i] = Task::none();
    });
#pragma unroll 1
    for (int turn = 0; turn < kTasksARound; ++turn) {
      const int node = best_bidder(warp);
      if (node < 0) break;
      warp.in_lane_of(node, [&] {
        Bid bid = shared.bids[node];
        if (!bid.tasks++) bid.first_turn = turn;
        const bool goes_on = bid.promise > least && bid.tasks < bid.room;
        bid.promise = goes_on ? bid.promise * worth_of(bid.reach + bid.tasks) : 0.0f;
        shared.bids[node] = bid;
      });
    }
    // Paths are numbered in the order of their first turns.
    const auto turn_bit = [&](int node) {
      return (shared.bids[node].tasks > 0) << shared.bids[node].first_turn;
    };
    const uint32_t turns = warp.sum<kMaxNodes>(size, turn_bit);
    warp.for_each<kMaxNodes>(size, [&](int node) {
      if (turn_bit(node)) shared.path_nodes[popcount(turns & (turn_bit(node) - 1))] = node;
    });
    warp.once([&] { shared.path_count = popcount(turns); });
  }

  // The node that promises most, and of equals the first; or -1. The node's number takes the place
  // of a promise's lowest bits, so that one maximum finds both.
  DG_FN int best_bidder(const Warp& warp) const {
    constexpr uint32_t kLast = kMaxNodes - 1;
    const uint32_t best = warp.max<kMaxNodes>(
        size, [&](int node) { return (float_bits(shared.bids[node].promise) | kLast) - node; });
    return best > kLast ? static_cast<int>(kLast - best % kMaxNodes) : -1;
  }

  DG_FN void guess(const Warp& warp, int path) const {
    const auto tasks_of = [&](int i) { return shared.bids[shared.path_nodes[i]].tasks; };
    int number = first_task() + warp.sum<kTasksARound>(path, tasks_of);
    const int index = shared.path_nodes[path], last = number + tasks_of(path) - 1;
    const Draft draft = tree()[index].draft;
    Task task = shared.tasks[draft.parent()];
    if (index) task = task_below(warp, task, draft.parent(), draft.token());
    // The credit for these two hides how long the other sources' matches are.
    const bool is_told = draft.origin() == kFromGrammar || draft.origin() == kFromMerged;
    task.chance = draft.prob(), task.guesses = 0;
    task.reach = is_told ? kTail : tree()[index].reach;
    warp.sync();
    warp.once([&] { shared.tasks[number] = task, tree()[index].task = number; });
    if (number == last) return;

    Predictor& workspace = shared.predictors[path];
    warp.sync();
    follow_path(warp, number, workspace.tail);
    warp.sync();
    const Node& node = tree()[index];
    Guesser guesser = {warp,
                       state,
                       shared.survey,
                       workspace,
                       {node.lead_text, node.lead_position, node.lead_length}};
    for (float worth = 1.0f; number < last; ++number) {
      const Guess guessed = guesser.next(place_of(task));
      worth *= guessed.worth;
      if (worth < kLeastWorth) return;
      task = task_below(warp, task, number, guessed.token);
      warp.once([&] { shared.tasks[number + 1] = task; });
    }
  }

  // Ends with a barrier.
  DG_FN void predict() const {
    const auto if_needed = [&](auto stage) {
      return [this, stage](const Warp& warp, int i) {
        if (shared.predictors[i].is_needed) stage(warp, i, shared.predictors[i]);
      };
    };
    const auto place = [&](int i) { return place_of(shared.tasks[first_task() + i]); };
    block.template in_stages<kTasksARound>(
        [&](const Warp& warp, int i) { begin_task(warp, i); },
        side_by_side(if_needed([&](const Warp& warp, int i, Predictor& predictor) {
                       predictor.look_up(warp, state, shared.survey, place(i));
                     }),
                     if_needed([&](const Warp& warp, int i, Predictor& predictor) {
                       predictor.gather_own(warp, state, shared.survey, place(i));
                     })),
        if_needed([&](const Warp& warp, int i, Predictor& predictor) {
          predictor.finish(warp, state, shared.survey, place(i));
          end_task(warp, i);
        }),
        [&](const Warp& warp, int i) { count_children(warp, i); });
  }

  DG_FN void begin_task(const Warp& warp, int i) const {
    const int number = first_task() + i;
    Predictor& predictor = shared.predictors[i];
    bool is_needed = shared.tasks[number].token >= 0;
    if constexpr (Warp::kIsSerial) {
      // A CPU already knows what the tasks before found, and skips nodes that cannot be in the
      // tree.
      const float prob = is_needed ? prob_of(number) : 0.0f;
      const int own = bin_of(prob);
      const int ahead =
          warp.sum(Rounds::kBins, [&](int bin) { return shared.bins[bin] * (bin < own); });
      is_needed = prob > 0.0f && ahead < limit - 1;
    }
    warp.once([&] { predictor.is_needed = is_needed, predictor.count = 0; });
    if (is_needed) follow_path(warp, number, predictor.tail);
  }

  DG_FN void end_task(const Warp& warp, int i) const {
    const int number = first_task() + i;
    Predictor& predictor = shared.predictors[i];
    if (shared.lesson) {
      record_example(warp, predictor, shared.examples[number]);
      if (!number) record_root(warp, predictor, shared.survey, *shared.lesson);
    }
    if (chain) keep_best_child(warp, predictor);
    if (i + 1 == kTasksARound || !shared.tasks[number + 1].guesses) return;
    Task& guessed = shared.tasks[number + 1];
    warp.for_each(predictor.count, [&](int candidate) {
      if (predictor.scored.tokens[candidate] == guessed.token)
        guessed.chance = chance_of(predictor, candidate);
    });
  }

  static DG_FN void keep_best_child(const Warp& warp, Predictor& predictor) {
    const auto key = [&](int i) {
      return predictor.scored.odds[i] * kCandidates + kCandidates - 1 - i;
    };
    const uint32_t best = warp.max(predictor.count, key);
    warp.for_each(predictor.count, [&](int i) {
      if (key(i) != best) predictor.scored.odds[i] = 0;
    });
  }

  // Calls body(candidate, probability) for the children that predictor i found.
  template <class Body>
  DG_FN void for_each_child(const Warp& warp, int i, float parent, Body body) const {
    const Predictor& predictor = shared.predictors[i];
    const float least = floor();
    warp.for_each(predictor.count, [&](int candidate) {
      const float prob = child_prob(parent, chance_of(predictor, candidate));
      if (prob > least) body(candidate, prob);
    });
  }

  DG_FN void count_children(const Warp& warp, int i) const {
    if (!i) warp.once([&] { shared.contender_count = size; });
    if (!shared.predictors[i].count) return;
    const float parent = prob_of(first_task() + i);
    warp.once([&] { shared.task_probs[i] = parent; });
    for_each_child(warp, i, parent,
                   [&](int, float prob) { block_add(&shared.bins[bin_of(prob)], 1u); });
  }

  // Ends with a barrier.
  DG_FN void select() {
    block.for_each(size, [&](int node) {
      shared.contenders[node] = tree()[node].draft.word, shared.sources[node] = node;
    });
    block.for_each_warp(kTasksARound, [&](const Warp& warp, int i) {
      const Predictor& predictor = shared.predictors[i];
      if (!predictor.count) return;
      const int last = last_bin(warp);
      for_each_child(warp, i, shared.task_probs[i], [&](int candidate, float prob) {
        if (bin_of(prob) > last) return;
        const int place = block_add(&shared.contender_count, 1);
        int origin = Credit{predictor.credits[candidate]}.origin();
        if (origin >= kFromCorpus)
          origin = kFromCorpus + shared.survey.corpora.rows[origin - kFromCorpus];
        shared.contenders[place] =
            Draft::pack(prob, first_task() + i, predictor.scored.tokens[candidate], origin).word;
        shared.sources[place] = kCandidates * (1 + i) + candidate;
      });
    });
    block.sync();

    const int count = shared.contender_count;
    Node* next = shared.trees[(round + 1) % 2];
    constexpr int kAWarp = 8;
    block.for_each_warp((count + kAWarp - 1) / kAWarp, [&](const Warp& warp, int part) {
      warp.for_each_team(kAWarp, [&](const auto& team, int place) {
        const int i = part * kAWarp + place;
        if (Warp::kIsSerial && i >= count) return;
        const uint64_t own = shared.contenders[lesser(i, count - 1)];
        int64_t better = 0;
        for (int other = 1 + team.member(); other < count; other += team.size()) {
          better += shared.contenders[other] > own;
        }
        // The root stays first, even beside a child that is certain.
        const int rank = (i > 0) * (1 + team.sum(better));
        if (!team.writes() || i >= count || rank >= limit) return;
        const int source = shared.sources[i];
        next[rank] = source < kMaxNodes ? tree()[source] : child_node({own}, source - kCandidates);
      });
    });
    block.sync();
    size = lesser(count, limit);
  }

  DG_FN Node child_node(Draft draft, int source) const {
    const int i = source / kCandidates, candidate = source % kCandidates;
    const Predictor& predictor = shared.predictors[i];
    const Credit credit = {predictor.credits[candidate]};
    Lead lead = Lead::unpack(predictor.leads[candidate]);
    if (credit.origin() >= kFromCorpus) {
      const int pooled = credit.origin() - kFromCorpus;
      const TrieHits& hits = predictor.corpora.hits[pooled];
      const bool is_deepest = order_at(hits.depth) == credit.length();
      // A walk is a dozen loads in a row, so it is only for text that no other source has.
      if (is_deepest &&
          (hits.targets[0] < 0 ||
           (lead.length < 4 && hits.depth == kLevels &&
            TrieNode::at(shared.survey.corpora.tries[pooled], hits.targets[0]).is_certain()))) {
        lead = {Lead::kCorpus + pooled, hits.targets[0] < 0 ? ~hits.targets[0] : -1,
                credit.length()};
      }
    }
    const int assured = credit.origin() == kFromGrammar  ? 8
                        : credit.origin() == kFromMerged ? 3
                                                         : 0;
    const int reach = greater(greater(credit.length(), lead.length), assured);
    const int following = first_task() + i + 1;
    const bool is_guessed = i + 1 < kTasksARound && shared.tasks[following].guesses &&
                            shared.tasks[following].token == draft.token();
    return {draft,
            lead.position + (lead.position >= 0),
            static_cast<int8_t>(lead.text),
            static_cast<int8_t>(lead.length + 1),
            static_cast<int8_t>(reach + 1),
            static_cast<int8_t>(is_guessed ? following : -1)};
  }
};

}  // namespace dg
