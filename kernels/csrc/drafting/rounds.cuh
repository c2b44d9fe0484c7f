// Grows one request's tree: the likeliest `limit` nodes that it can find. A node's probability is
// its parent's times its own chance, and the chances come from a task: one run of a Scorer
// (drafting/scorer.cuh) on the parent.
//
// Expanding the best node, one at a time, would leave most of a block idle. So a round runs
// kTasksARound tasks side by side, and a deep path need not take a round for each token: its tokens
// are guessed cheaply first, and then scored together. A wrong guess only wastes tasks. Each round:
//
//   1. plan     shares out the tasks among the unexpanded nodes, by what each is likely to yield;
//   2. guess    extends each such node by a path of guesses, one for each further task that it got;
//   3. score    gives the probabilities of all these nodes' children, side by side;
//   4. select   keeps the best of the last tree and the new children.
//
// No child is likelier than its parent, and a tie goes to the child of the earlier task. So the
// best nodes always form a tree.
//
// A task's `number` counts through all rounds, and `i` within one. drafting/round_memory.cuh has
// the data, drafting/candidates.cuh says what a tail, a Credit and a Lead are, and common/group.cuh
// has the rules for Block and Warp. On a CPU, where `Warp::kIsSerial`, one thread does it all.
// A Draft (drafting/state.cuh) is one word that sorts as the nodes do. "Merged" tokens are those
// of another drafter's tree.
#pragma once

#include "drafting/guess.cuh"
#include "drafting/only_child.cuh"
#include "drafting/record.cuh"
#include "drafting/round_memory.cuh"

namespace dg {

constexpr int kLeastRounds = 3;
// A path of guesses ends where its chance of being right falls below this.
constexpr float kLeastPathProb = 0.05f;
// A token from a grammar or another drafter may have no match behind it. The plan counts it as a
// match of at least this length.
constexpr int kGrammarReach = 8, kMergedReach = 3;
// A lead of this length is not given up for text that a corpus repeats.
constexpr int kFirmLead = 4;

// Enough tasks for every node if the guesses hold, and one round more for those that do not. The
// batch waits for its slowest row.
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
  int limit;     // The most nodes, the root included.
  bool chain;    // Whether a node may have only one child.
  int size = 1;  // Of `tree()`.
  int round = 0;

  DG_FN Node* tree() const { return shared.trees[round % 2]; }
  DG_FN int first_task() const { return round * kTasksARound; }

  // After `sources.prepare`. Ends with a barrier.
  DG_FN void run() {
    block.for_each(Rounds::kBins, [&](int bin) { shared.bins[bin] = 0; });
    block.for_each_warp(1, [&](const Warp& warp, int) { plant_root(warp); });
    for (; round < rounds_for(limit); ++round) {
      block.for_each_warp(1, [&](const Warp& warp, int) { plan(warp); });
      block.sync();
      if (!shared.plan.path_count) return;
      block.for_each_warp(shared.plan.path_count, [&](const Warp& warp, int i) { guess(warp, i); });
      block.sync();
      score();
      select();
    }
  }

 private:
  // A float's bits are nearly its logarithm, with 1 << 23 to the octave.
  static DG_FN int bin_of(float prob) {
    return lesser<int>((float_bits(1.0f) - float_bits(prob)) >> 22, Rounds::kBins - 1);
  }

  // Tuning::discount can take a chance above 1. Rounded as a Draft is, so that the two compare.
  static DG_FN float child_prob(float parent, float chance) {
    return Draft::rounded(lesser(parent * chance, parent));
  }

  // The product along a task's path, once the tasks before it are scored. The `chance` of a path's
  // first task is its whole probability.
  DG_FN float prob_of(int number) const {
    int ancestor = number - shared.tasks[number].path_step;
    float prob = shared.tasks[ancestor].chance;
    while (ancestor < number) prob = child_prob(prob, shared.tasks[++ancestor].chance);
    return prob;
  }

  // A candidate's probability once its parent is reached. Odds fit a signed word, which a CPU
  // converts faster.
  DG_FN float chance_of(const Scorer& scorer, int candidate) const {
    return static_cast<float>(static_cast<int32_t>(scorer.scored.odds[candidate])) *
           (scorer.to_prob * shared.sources.discount);
  }

  // The bin in which the tree's `limit - 1` drafts run out. Later bins cannot enter the tree.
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

  // A new node gets into a full tree only in place of the last.
  DG_FN float prob_to_beat() const { return size == limit ? tree()[size - 1].draft.prob() : 0.0f; }

  DG_FN int depth_of(int node) const {
    return node ? shared.tasks[tree()[node].draft.parent()].depth + 1 : 0;
  }

  DG_FN Place place_of(const Task& task) const {
    return {task.depth, shared.sources.hints.at(state, hints, task.hint_node), task.merged_node,
            task.reach};
  }

  // The next step of a path, after the task `above`, whose number is `parent`.
  DG_FN Task task_below(const Warp& warp, const Task& above, int parent, int32_t token) const {
    const int hint_node = shared.sources.hints.child(warp, state, hints, above.hint_node, token);
    return {
        token,
        /*chance=*/0.0f,
        static_cast<int16_t>(hint_node),
        static_cast<int8_t>(shared.sources.merged.child(warp, above.merged_node, token)),
        /*parent=*/static_cast<int8_t>(parent),
        /*depth=*/static_cast<int8_t>(above.depth + 1),
        /*reach=*/static_cast<int8_t>(above.reach + 1),
        /*path_step=*/static_cast<int8_t>(above.path_step + 1),
    };
  }

  // Writes the last kTail tokens up to a task: the context's, then the drafts from the root down.
  DG_FN void write_tail(const Warp& warp, int number, int32_t* tail) const {
    const int depth = lesser<int>(shared.tasks[number].depth, kTail);
    warp.for_each<kTail>(kTail - depth, [&](int i) { tail[i] = shared.sources.tail()[i + depth]; });
    // Climbs to the root a whole path at a time, since a path's tasks have consecutive numbers.
#pragma unroll 1
    for (int done = 0; done < depth;) {
      const int run = 1 + shared.tasks[number].path_step;
      warp.for_each<kTasksARound>(lesser(run, depth - done), [&](int i) {
        tail[kTail - 1 - done - i] = shared.tasks[number - i].token;
      });
      done += run, number = shared.tasks[number + 1 - run].parent;
    }
  }

  // The root is node 0 and task 0. Its lead is the longest that the request's own texts have.
  DG_FN void plant_root(const Warp& warp) const {
    const int32_t root = shared.root;
    const RequestSources& sources = shared.sources;
    const Text context = sources.context.text;
    const int hint_node =
        sources.hints.size
            ? sources.hints.node_at_end(warp, state, hints, hints.lengths[shared.slot], context)
            : -1;
    warp.once([&] {
      uint32_t best = sources.context.root_lead;
      for (int kind = 0; kind < kFollowedTexts; ++kind) {
        best = greater(best, sources.followers[kind].root_lead(kind, context.length));
      }
      tree()[0] = Node::root(root, Lead::unpack(best));
      shared.tasks[0] = Task::root(root, hint_node, sources.merged.size ? 0 : -1);
    });
    warp.sync();
  }

  // Step 1.
  DG_FN void plan(const Warp& warp) const {
    // Tasks that no path takes stay empty. Task 0 already holds the root.
    warp.for_each<kTasksARound>(kTasksARound, [&](int i) {
      if (first_task() + i) shared.tasks[first_task() + i] = Task::none();
    });
    shared.plan.make(warp, size, prob_to_beat(), [&](int index) {
      const Node& node = tree()[index];
      // A node is expanded once, and no child can lie deeper than `limit - 1`.
      const bool is_unexpanded = node.task < 0;
      const int room = is_unexpanded ? limit - 1 - depth_of(index) : 0;
      return Bidder{node.draft.prob(), node.reach, room};
    });
  }

  // Step 2. Writes a path's tasks: the planned node's, then guesses for as long as they are likely.
  DG_FN void guess(const Warp& warp, int path) const {
    const Plan& plan = shared.plan;
    int number = first_task() + plan.tasks_before(warp, path);
    const int index = plan.nodes[path], last = number + plan.tasks_of(path) - 1;
    const Draft draft = tree()[index].draft;
    Task task = shared.tasks[draft.parent()];  // For the root, that is its own.
    if (index) task = task_below(warp, task, draft.parent(), draft.token());
    // A grammar or another drafter takes the credit from any match, however long. The node's reach
    // may then be too low, so its task looks up every order of the history.
    const bool hides_matches = draft.origin() == kFromGrammar || draft.origin() == kFromMerged;
    task.chance = draft.prob(), task.path_step = 0;
    task.reach = hides_matches ? kTail : tree()[index].reach;
    warp.sync();
    warp.once([&] { shared.tasks[number] = task, tree()[index].task = number; });
    if (number == last) return;

    Scorer& workspace = shared.scorers[path];  // Scorers are idle until step 3.
    warp.sync();
    write_tail(warp, number, workspace.tail);
    warp.sync();
    Guesser guesser = {warp, state, shared.sources, workspace, chain, tree()[index].lead()};
    for (float path_prob = 1.0f; number < last; ++number) {
      const Guess guessed = guesser.next(place_of(task));
      path_prob *= guessed.prob;
      if (path_prob < kLeastPathProb) return;
      task = task_below(warp, task, number, guessed.token);
      warp.once([&] { shared.tasks[number + 1] = task; });
    }
  }

  // Step 3. Counting is a stage of its own, since it reads the chances that the path's earlier
  // tasks found. Ends with a barrier.
  DG_FN void score() const {
    const auto if_needed = [&](auto stage) {
      return [this, stage](const Warp& warp, int i) {
        if (shared.scorers[i].is_needed) stage(warp, i, shared.scorers[i]);
      };
    };
    const auto place = [&](int i) { return place_of(shared.tasks[first_task() + i]); };
    block.template in_stages<kTasksARound>(
        [&](const Warp& warp, int i) { begin_task(warp, i); },
        side_by_side(if_needed([&](const Warp& warp, int i, Scorer& scorer) {
                       scorer.look_up(warp, state, shared.sources, place(i));
                     }),
                     if_needed([&](const Warp& warp, int i, Scorer& scorer) {
                       scorer.gather_own(warp, state, shared.sources, place(i));
                     })),
        if_needed([&](const Warp& warp, int i, Scorer& scorer) {
          scorer.finish(warp, state, shared.sources, place(i));
          end_task(warp, i);
        }),
        [&](const Warp& warp, int i) { count_children(warp, i); });
  }

  // Decides whether task i is scored at all, and gives its scorer the tail.
  DG_FN void begin_task(const Warp& warp, int i) const {
    const int number = first_task() + i;
    Scorer& scorer = shared.scorers[i];
    bool is_needed = shared.tasks[number].token >= 0;
    if constexpr (Warp::kIsSerial) {
      // A CPU runs all stages of a task before the next task. So it knows what the earlier ones
      // found, and skips nodes that cannot be in the tree.
      const float prob = is_needed ? prob_of(number) : 0.0f;
      const int own = bin_of(prob);
      const int ahead =
          warp.sum(Rounds::kBins, [&](int bin) { return shared.bins[bin] * (bin < own); });
      is_needed = prob > 0.0f && ahead < limit - 1;
    }
    warp.once([&] { scorer.is_needed = is_needed, scorer.count = 0; });
    if (is_needed) write_tail(warp, number, scorer.tail);
  }

  // Uses the scores of task i: for learning, to pick a chain's child, and to judge the next guess.
  DG_FN void end_task(const Warp& warp, int i) const {
    const int number = first_task() + i;
    Scorer& scorer = shared.scorers[i];
    if (shared.sample) {
      record_example(warp, scorer, shared.examples[number]);
      if (!number) record_root(warp, scorer, shared.sources, *shared.sample);
    }
    const Task& task = shared.tasks[number];
    const MergedSource& merged = shared.sources.merged;
    // Along a kept chain, the other drafter's token is the only child. See sources/merged.cuh.
    if (chain || merged.kept_size) {
      const int merged_child = merged.best_child(warp, task.merged_node);
      if (merged_child >= 0 && merged.kept_size) {
        keep_only(warp, scorer, merged.tokens[merged_child]);
      } else if (chain) {
        const int room_below_child = limit - 2 - task.depth;
        keep_best_child(warp, scorer, merged, merged_child, room_below_child);
      }
    }
    if (i + 1 == kTasksARound || !shared.tasks[number + 1].is_guessed()) return;
    Task& guessed = shared.tasks[number + 1];
    warp.for_each(scorer.count, [&](int candidate) {
      if (scorer.scored.tokens[candidate] == guessed.token)
        guessed.chance = chance_of(scorer, candidate);
    });
  }

  // Calls body(candidate, probability) for scorer i's candidates above `prob_to_beat`.
  template <class Body>
  DG_FN void for_each_child(const Warp& warp, int i, float parent_prob, Body body) const {
    const Scorer& scorer = shared.scorers[i];
    const float to_beat = prob_to_beat();
    warp.for_each(scorer.count, [&](int candidate) {
      const float prob = child_prob(parent_prob, chance_of(scorer, candidate));
      if (prob > to_beat) body(candidate, prob);
    });
  }

  // Prepares step 4, in which the last tree's nodes are the first contenders.
  DG_FN void count_children(const Warp& warp, int i) const {
    if (!i) warp.once([&] { shared.contender_count = size; });
    if (!shared.scorers[i].count) return;
    const float parent_prob = prob_of(first_task() + i);
    warp.once([&] { shared.task_probs[i] = parent_prob; });
    for_each_child(warp, i, parent_prob,
                   [&](int, float prob) { block_add(&shared.bins[bin_of(prob)], 1u); });
  }

  // Step 4. Ends with a barrier.
  DG_FN void select() {
    list_contenders();
    block.sync();
    const int count = shared.contender_count;
    write_best_contenders(count);
    block.sync();
    size = lesser(count, limit);
  }

  // Ranking is quadratic in the number of contenders, so the bins keep hopeless children out. The
  // order of the list varies from run to run, but no two words are equal, so the ranks do not.
  DG_FN void list_contenders() const {
    block.for_each(size, [&](int node) {
      shared.contenders[node] = tree()[node].draft.word, shared.homes[node] = node;
    });
    block.for_each_warp(kTasksARound, [&](const Warp& warp, int i) {
      const Scorer& scorer = shared.scorers[i];
      if (!scorer.count) return;
      const int last = last_bin(warp);
      for_each_child(warp, i, shared.task_probs[i], [&](int candidate, float prob) {
        if (bin_of(prob) > last) return;
        const int entry = block_add(&shared.contender_count, 1);
        int origin = Credit{scorer.credits[candidate]}.origin();
        // A credit names a corpus by its place in the request's pool, and a draft by its row in
        // the table of all corpora.
        if (origin >= kFromCorpus)
          origin = kFromCorpus + shared.sources.corpora.rows[origin - kFromCorpus];
        shared.contenders[entry] =
            Draft::pack(prob, first_task() + i, scorer.scored.tokens[candidate], origin).word;
        shared.homes[entry] = Rounds::child_home(i, candidate);
      });
    });
  }

  // A team of lanes ranks each contender by counting the better ones, and the rank is its place in
  // the next tree.
  DG_FN void write_best_contenders(int count) const {
    Node* next = shared.trees[(round + 1) % 2];
    constexpr int kRankedPerWarp = 8;
    block.for_each_warp(
        (count + kRankedPerWarp - 1) / kRankedPerWarp, [&](const Warp& warp, int part) {
          warp.for_each_team(kRankedPerWarp, [&](const auto& team, int team_index) {
            const int i = part * kRankedPerWarp + team_index;
            // On a GPU, teams past the end must still join the warp's shuffles in `sum`.
            if (Warp::kIsSerial && i >= count) return;
            const uint64_t own = shared.contenders[lesser(i, count - 1)];
            int64_t better = 0;
            for (int other = 1 + team.member(); other < count; other += team.size()) {
              better += shared.contenders[other] > own;
            }
            // The root stays first, even beside a child that is certain. A product, unlike a
            // branch, keeps the root's team in the shuffles.
            const int rank = (i > 0) * (1 + team.sum(better));
            if (!team.writes() || i >= count || rank >= limit) return;
            const int home = shared.homes[i];
            next[rank] = home < kMaxNodes ? tree()[home] : child_node({own}, home);
          });
        });
  }

  // The rest of a new node. Only the children that get into the tree are worth this.
  DG_FN Node child_node(Draft draft, int home) const {
    const int i = (home - kMaxNodes) / kCandidates, candidate = (home - kMaxNodes) % kCandidates;
    const Scorer& scorer = shared.scorers[i];
    const Credit credit = {scorer.credits[candidate]};
    const Lead lead = lead_of(scorer, candidate, credit);
    const int assured = credit.origin() == kFromGrammar  ? kGrammarReach
                        : credit.origin() == kFromMerged ? kMergedReach
                                                         : 0;
    const int reach = greater(greater(credit.length(), lead.length), assured);
    // A child that was guessed has had its own children scored already, by the next task.
    const int following = first_task() + i + 1;
    const bool is_guessed = i + 1 < kTasksARound && shared.tasks[following].is_guessed() &&
                            shared.tasks[following].token == draft.token();
    // The child's own token makes each match one longer.
    return {
        draft,
        /*lead_position=*/lead.next_position(),
        /*lead_text=*/static_cast<int8_t>(lead.text),
        /*lead_length=*/static_cast<int8_t>(lead.length + 1),
        /*reach=*/static_cast<int8_t>(reach + 1),
        /*task=*/static_cast<int8_t>(is_guessed ? following : kNoTask),
    };
  }

  // Where a candidate stands in a text that guesses can go on copying. That is normally one of the
  // request's own. A corpus takes its place if its deepest match earned the credit, and has only
  // one continuation.
  DG_FN Lead lead_of(const Scorer& scorer, int candidate, Credit credit) const {
    Lead lead = Lead::unpack(scorer.leads[candidate]);
    if (credit.origin() >= kFromCorpus) {
      const int pooled = credit.origin() - kFromCorpus;
      const TrieHits& hits = scorer.corpora.hits[pooled];
      // A trie level's order is the length of its matches (trie_format.cuh).
      const bool is_deepest = order_at(hits.depth) == credit.length();
      // Text that the corpus repeats is followed only from the longest order, and only where the
      // request's own lead is shorter than kFirmLead.
      if (is_deepest &&
          (hits.occurs_once() || (lead.length < kFirmLead && hits.depth == kLevels))) {
        const Trie& trie = shared.sources.corpora.tries[pooled];
        const TrieNode node = TrieNode::at(trie, hits.targets[0]);
        if (node.is_certain())
          lead = {Lead::kCorpus + pooled, node.position(trie), credit.length()};
      }
    }
    return lead;
  }
};

}  // namespace dg
