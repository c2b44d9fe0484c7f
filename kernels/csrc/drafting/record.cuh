// Writes what a scorer found into a training sample.
#pragma once

#include "drafting/scorer.cuh"
#include "drafting/training_sample.cuh"

namespace dg {

DG_FN void record_example(const Warp& warp, const Scorer& scorer, Example& example) {
  warp.once([&] { example.count = scorer.count, example.vote_count = scorer.vote_count; });
  warp.for_each(scorer.count, [&](int i) {
    example.tokens[i] = scorer.scored.tokens[i], example.odds[i] = scorer.scored.odds[i];
    example.active[i] = active_units(scorer.hidden(i));
  });
  warp.for_each_gathered(
      scorer.vote_count, scorer.votes, [](int i) { return i; },
      [&](int i, Vote vote) { example.votes[i] = vote.word; });
}

DG_FN void record_root(const Warp& warp, const Scorer& scorer, const RequestSources& sources,
                       TrainingSample& sample) {
  const int merged = sources.merged.best_child(warp, sources.merged.size ? 0 : -1);
  warp.once([&] {
    sample.merged_token = merged < 0 ? -1 : sources.merged.tokens[merged];
    sample.corpus_count = sources.corpora.pooled_count();
  });
  warp.for_each(sources.corpora.pooled_count() * kTopSuccessors, [&](int item) {
    const int i = item / kTopSuccessors, rank = item % kTopSuccessors;
    if (!rank) sample.corpus_rows[i] = sources.corpora.rows[i];
    const Trie& trie = sources.corpora.tries[i];
    sample.successors[i][rank] =
        TrieNode::at(trie, scorer.corpora.hits[i].targets[0]).successors.at(trie, rank);
  });
}

}  // namespace dg
