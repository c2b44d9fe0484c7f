// What one launch of `commit` leaves for the next. Launches use two of these in turn.
#pragma once

#include "drafting/network.cuh"
#include "drafting/sources/history.cuh"
#include "drafting/training_sample.cuh"

namespace dg {

constexpr int kForecastUnit = 1 << 16;

// A row's new tokens are copied out with those before them, because its slot may be given to
// another request before they are remembered.
constexpr int kCarryWords = 128;
constexpr int kCarriedTokens = kCarryWords - kLongestOrder;

struct Backlog {
  int32_t gradients[kFeatures][kHidden];
  uint32_t touched[kFeatures / 32];  // A bit for each row that has a gradient.
  int32_t corpus_trials[kMaxCorpora];
  int32_t corpus_hits[kMaxCorpora];
  int64_t expected;  // Tokens that the trees promised, in kForecastUnit.
  int64_t gained;
  int64_t log_start;  // Where the rows' tokens will stand in the history's log.
  int32_t merged_trials;
  int32_t merged_hits;
  int32_t rows;
  int32_t is_carried;  // If not, the spans point into the contexts.
  int32_t is_logged;
  int32_t padding;
};
static_assert(sizeof(Backlog) % 16 == 0, "gradients are read sixteen bytes at a time");

// The arguments of a commit.
struct NewTokens {
  Indices slots;
  Indices tokens;  // Null if an engine has already written them into the contexts.
  Indices counts;
  int32_t rows;
  int32_t width;
};

// One row's tokens, for a context of `begin` tokens.
struct RowTokens {
  const NewTokens& batch;
  const int32_t* context;
  int row;
  int begin;

  DG_FN int64_t operator[](int i) const {
    return batch.tokens.data ? at(batch.tokens, row, i) : context[begin + i];
  }

  // How many there are, or -1 if the count or a token is out of range. A barrier.
  template <class Block>
  DG_FN int checked_count(const Block& block, const DrafterState& state) const {
    const int64_t wanted = at(batch.counts, row);
    // An engine's buffer is followed past max_context, for the sake of the last token.
    const int64_t room = batch.tokens.data
                             ? batch.width
                             : lesser<int64_t>(batch.width, state.context_stride - begin);
    if (wanted < 0 || wanted > room) return -1;
    const int count = static_cast<int>(wanted);
    return block.any(count, [&](int i) { return !is_token(state, (*this)[i]); }) ? -1 : count;
  }
};

}  // namespace dg
