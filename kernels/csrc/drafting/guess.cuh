// Guesses how a node goes on, without scoring anything, so that a whole path can be predicted at
// once.
#pragma once

#include "drafting/predictor.cuh"

namespace dg {

// The chance that a match of this length goes on for one more token.
DG_FN float worth_of(int length) {
  // Selections, since a chain of conditions compiles to branches.
  float worth = length >= 2 ? 0.45f : 0.3f;
  worth = length >= 3 ? 0.55f : worth;
  worth = length >= 4 ? 0.7f : worth;
  worth = length >= 8 ? 0.85f : worth;
  return length >= 16 ? 0.93f : worth;
}

struct Guess {
  int32_t token;  // Or -1.
  float worth;
};

// One warp's path of guesses. The predictor's tail, from `steps` on, ends with the path.
struct Guesser {
  const Warp& warp;
  const DrafterState& state;
  const Survey& survey;
  Predictor& workspace;
  Lead lead;
  int steps = 0;
  bool history_is_behind = false;  // Then it stays behind, for as long as the lead holds.

  DG_FN Guess next(const Place& place) {
    const int32_t led = follow_lead(place.depth);
    Guess guess = {led, led < 0 ? 0.0f : worth_of(lead.length)};
    if (survey.salt && (led < 0 || (!history_is_behind && lead.length < kLongestOrder))) {
      history_is_behind = !ask_history(led < 0 ? 0 : lead.length, guess);
    }
    const int child = survey.merged.best_child(warp, place.merged_node);
    if (child >= 0 && survey.merged.worth(child) > guess.worth) {
      guess = {survey.merged.tokens[child], survey.merged.worth(child)};
    }
    if (place.hint.forced >= 0) guess = {place.hint.forced, 1.0f};
    if (!is_token(state, guess.token) || !place.hint.allows(guess.token)) return {-1, 0.0f};

    lead = {guess.token == led ? lead.text : Lead::kNone, lead.position + (lead.position >= 0),
            lead.length + 1};
    warp.once([&] { workspace.tail[kTail + steps] = guess.token; });
    warp.sync();
    ++steps;
    return guess;
  }

 private:
  DG_FN const int32_t* tail() const { return workspace.tail + steps; }

  DG_FN int32_t follow_lead(int depth) {
    if (lead.text == Lead::kNone) return -1;
    if (lead.text >= Lead::kCorpus)
      return follow_corpus(survey.corpora.tries[lead.text - Lead::kCorpus]);
    const Text text = survey.followers[lead.text].text;
    if (lead.position < text.length) return text.tokens[lead.position];
    // Text that repeats itself runs on into the drafts.
    const int back = text.length + depth - lead.position;
    return lead.text == kOwnContext && back >= 1 && back <= kTail ? tail()[kTail - back] : -1;
  }

  // A position of -1 stands for text that the corpus has more than once. It takes a walk a token,
  // which ends at the shortest context that leaves no doubt: a longer one could only agree.
  DG_FN int32_t follow_corpus(const Trie& trie) {
    if (lead.position >= 0) return lead.position < trie.text_size ? trie.text[lead.position] : -1;
    TrieNode deepest = {};
    const auto is_enough = [&](const TrieNode& node) { return (deepest = node).is_certain(); };
    warp.for_each_team(1, [&](const auto& team, int) { walk(team, trie, tail(), is_enough); });
    if (!deepest.is_certain()) return -1;
    if (deepest.successors.first < 0) lead.position = ~deepest.successors.first;
    const uint32_t word = deepest.successors.at(trie, 0);
    return word ? static_cast<int32_t>(word & kTokenMask) : -1;
  }

  // Takes the commonest token of the deepest level, if its order is above `length`.
  DG_FN bool ask_history(int length, Guess& guess) {
    HistorySource& history = workspace.history;
    const int lowest = lesser(length, 4) + 1 + (length >= 6) + (length >= 10);
    for_each_level(warp, survey.salt, tail(), [&](int level, ContextHash hash) {
      if (level >= lowest) history.aim(state.history, level, hash);
    });
    const int level = history.find(warp, state.history, lowest, kHistoryLevels) - 1;
    if (level < 0) return false;
    guess = {history.commonest(warp, state.history, level), worth_of(history_order(level))};
    return true;
  }
};

}  // namespace dg
