// Counts new tokens in the history table (drafting/sources/history.cuh), and logs them for saving.
//
// Every block lists all the updates. Each set belongs to one warp of one block, which applies its
// updates in the list's order, a lane a way. So the table is the same for any number of blocks.
#pragma once

#include "drafting/sources/history.cuh"

namespace dg {

// The latest entries of a set have had no time to be counted again, so they are not evicted.
constexpr int kProtectedWays = 2;
constexpr uint32_t kHalvingCount = 1023;
constexpr int kListedRows = 256, kListedTokens = 256;
// All tokens of a namespace meet in its order-0 set. A sample of each list will do, and a
// smaller one of a whole fleet's tokens.
constexpr int kOrderZeroTokens = 32, kFleetOrderZeroTokens = 8;
constexpr int kRememberWarps = 8;
constexpr int kUpdateWords = kHistoryLevels * kListedTokens / 32;

struct HistoryLog {
  int64_t* entries;  // [capacity, 2]: serial << 32 | token, and salt. A ring.
  int64_t* logged;   // [1]: tokens ever logged.
  int64_t capacity;
};

struct RememberShared {
  int64_t firsts[kListedRows];  // How many tokens the rows before have.
  int32_t tokens[kListedTokens];
  HistoryKey keys[kHistoryLevels * kListedTokens];  // An update's number is its place here.
  uint32_t owned[kRememberWarps][kUpdateWords];     // A bit for each update that a warp has to do.
};

// Spans, and the tokens that they point into.
struct Responses {
  const int32_t* texts;
  const Span* spans;
  int rows;

  // Calls list(i, number, span, position) for a stretch of the tokens, then done(count), and so on.
  // `number` counts through all stretches. Returns the number of tokens.
  template <class Block, class List, class Done>
  DG_FN int64_t for_each_token(const Block& block, RememberShared& shared, List list,
                               Done done) const {
    int64_t before = 0;
    for (int first_row = 0; first_row < rows; first_row += kListedRows) {
      const Span* listed = spans + first_row;
      const int row_count = lesser(rows - first_row, kListedRows);
      const int64_t total = block.scan(
          row_count, [&](int row) -> uint64_t { return listed[row].salt ? listed[row].count : 0; },
          [&](int row, uint64_t first) { shared.firsts[row] = first; });
      for (int64_t first = 0; first < total; first += kListedTokens) {
        const int count = static_cast<int>(lesser<int64_t>(total - first, kListedTokens));
        block.for_each(count, [&](int i) {
          int row = 0;
          for (int step = kListedRows / 2; step > 0; step /= 2) {
            if (row + step < row_count && shared.firsts[row + step] <= first + i) row += step;
          }
          const Span span = listed[row];
          list(i, before + first + i, span,
               span.begin + static_cast<int>(first + i - shared.firsts[row]));
        });
        block.sync();
        done(count);
      }
      before += total;
    }
    return before;
  }
};

// A set in a warp's registers.
struct HeldSet {
  PerLane<kWays> tags;
  PerLane<kWays> words;

  DG_FN void load(const Warp& warp, const HistorySet& set) {
    tags = warp.map<kWays>([&](int way) { return set.tags[way]; });
    words = warp.map<kWays>([&](int way) { return set.words[way]; });
  }

  DG_FN void store(const Warp& warp, HistorySet& set) const {
    warp.for_each<kWays>(kWays,
                         [&](int way) { set.tags[way] = tags[way], set.words[way] = words[way]; });
  }

  // Counts one more `token` after the tag's context, and moves it to the front.
  DG_FN void count(const Warp& warp, uint32_t tag, uint32_t token) {
    // The way that holds the token, else the rarest, and of those the oldest.
    constexpr uint32_t kHolds = 1u << 20;
    const auto ranks = warp.map<kWays>([&](int way) {
      const uint32_t count = words[way] >> kTokenBits;
      const bool holds = (tags[way] == tag) & ((words[way] & kTokenMask) == token);
      const uint32_t rank = holds                  ? kHolds + count
                            : way < kProtectedWays ? 0
                                                   : kMaxCount + 1 - count;
      return rank * kWays + way;
    });
    const uint32_t choice = warp.max<kWays>(kWays, [&](int way) { return ranks[way]; });
    const int freed = choice % kWays;
    const uint32_t known = choice / kWays >= kHolds ? choice / kWays - kHolds : 0;

    const auto tags_before = warp.shift_up(tags), words_before = warp.shift_up(words);
    tags = warp.map<kWays>([&](int way) {
      const uint32_t before = tags_before[way], here = tags[way];
      return way == 0 ? tag : way <= freed ? before : here;
    });
    words = warp.map<kWays>([&](int way) {
      const uint32_t before = words_before[way], here = words[way];
      const uint32_t word = way == 0       ? (known + 1) << kTokenBits | token
                            : way <= freed ? before
                                           : here;
      const uint32_t count = word >> kTokenBits;
      // A newcomer wears down the oldest entry, so that old counts cannot hold a set for ever.
      const uint32_t worn = (known == 0) & (way == kWays - 1) & (count > 1);
      const uint32_t halved = (known >= kHalvingCount) & (tags[way] == tag) ? count / 2 : 0;
      return word - ((worn + halved) << kTokenBits);
    });
  }
};

// Each of `shares` blocks, a power of two, takes some of the sets.
template <class Block>
DG_FN void remember_tokens(const Block& block, const HistoryTable& table,
                           const Responses& responses, int share, int shares, int order_zero_tokens,
                           RememberShared& shared) {
  static_assert(Block::kWarps <= kRememberWarps, "every warp needs a row of `owned`");
  const auto list = [&](int i, int64_t, const Span& span, int position) {
    const Text text = {responses.texts + span.text, 0};
    shared.tokens[i] = text.tokens[position];
    ContextHash hash = {span.salt};
#pragma unroll
    for (int level = 0, added = 0; level < kHistoryLevels; ++level) {
      for (; added < history_order(level); ++added) hash.add(text.before(position, added + 1));
      const int update = level * kListedTokens + i;
      const HistoryKey key = shared.keys[update] = hash.key(table.set_count);
      const int owner = key.set & (shares * Block::kWarps - 1);
      if (owner / Block::kWarps == share && (level || i < order_zero_tokens)) {
        prefetch_set(table.sets[key.set]);
        block_or(&shared.owned[owner % Block::kWarps][update / 32], 1u << update % 32);
      }
    }
  };
  const auto apply = [&](int) {
    block.for_each_warp(Block::kWarps, [&](const Warp& warp, int index) {
      HeldSet held = {};
      uint32_t held_set = ~0u;
      uint32_t* owned = shared.owned[index];
      for (int first = 0; first < kUpdateWords; first += 32) {
        uint32_t words = warp.ballot(32, [&](int i) { return owned[first + i] != 0; });
        for (; words; words &= words - 1) {
          const int word = first + lowest_bit(words);
          for (uint32_t bits = owned[word]; bits; bits &= bits - 1) {
            const uint32_t update = 32 * word + lowest_bit(bits);
            const HistoryKey key = shared.keys[update];
            if (key.set != held_set) {
              if (held_set != ~0u) held.store(warp, table.sets[held_set]);
              held.load(warp, table.sets[held_set = key.set]);
            }
            held.count(warp, key.tag, shared.tokens[update % kListedTokens]);
          }
        }
      }
      if (held_set != ~0u) held.store(warp, table.sets[held_set]);
      warp.sync();
      warp.for_each<kUpdateWords>(kUpdateWords, [&](int word) { owned[word] = 0; });
    });
    block.sync();
  };
  // The first barrier of `for_each_token` comes before its first call of `list`.
  block.for_each(Block::kWarps * kUpdateWords,
                 [&](int i) { shared.owned[i / kUpdateWords][i % kUpdateWords] = 0; });
  responses.for_each_token(block, shared, list, apply);
}

// One block. `logged` advances after the entries are written, for a save on another thread.
template <class Block>
DG_FN void log_tokens(const Block& block, const HistoryLog& log, const Responses& responses,
                      RememberShared& shared) {
  const int64_t logged = *log.logged;
  const auto list = [&](int, int64_t number, const Span& span, int position) {
    int64_t* entry = log.entries + 2 * ((logged + number) % log.capacity);
    entry[0] = static_cast<int64_t>(span.serial) << 32 | responses.texts[span.text + position];
    entry[1] = static_cast<int64_t>(span.salt);
  };
  const int64_t total = responses.for_each_token(block, shared, list, [](int) {});
  if (total) block.once([&] { *log.logged = logged + total; });
}

}  // namespace dg
