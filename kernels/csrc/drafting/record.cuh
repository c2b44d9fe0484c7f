// Writes a warp's prediction into a lesson (drafting/lesson.cuh).
#pragma once

#include "drafting/lesson.cuh"
#include "drafting/predictor.cuh"

namespace dg {

DG_FN void record_example(const Warp& warp, const Predictor& predictor, Example& example) {
  warp.once([&] { example.count = predictor.count, example.vote_count = predictor.vote_count; });
  warp.for_each(predictor.count, [&](int i) {
    example.tokens[i] = predictor.scored.tokens[i], example.odds[i] = predictor.scored.odds[i];
    example.active[i] = active_units(predictor.hidden(i));
  });
  warp.for_each_gathered(
      predictor.vote_count, predictor.votes, [](int i) { return i; },
      [&](int i, Vote vote) { example.votes[i] = vote.word; });
}

DG_FN void record_root(const Warp& warp, const Predictor& predictor, const Survey& survey,
                       Lesson& lesson) {
  const int merged = survey.merged.best_child(warp, survey.merged.size ? 0 : -1);
  warp.once([&] {
    lesson.merged_token = merged < 0 ? -1 : survey.merged.tokens[merged];
    lesson.corpus_count = survey.corpora.pooled_count();
  });
  warp.for_each(survey.corpora.pooled_count() * kTopSuccessors, [&](int item) {
    const int i = item / kTopSuccessors, rank = item % kTopSuccessors;
    if (!rank) lesson.corpus_rows[i] = survey.corpora.rows[i];
    const Trie& trie = survey.corpora.tries[i];
    lesson.successors[i][rank] =
        TrieNode::at(trie, predictor.corpora.hits[i].targets[0]).successors.at(trie, rank);
  });
}

}  // namespace dg
