// Drafts from other requests' responses: a set-associative table of (context, next token) counts.
//
// A context hashes, with its namespace's salt, to a set and a tag. A set is one 128-byte line: 16
// tags, then 16 words of token | count << kTokenBits, the latest used first. All orders are looked
// up side by side, and a step costs the same however much has been remembered.
#pragma once

#include "candidates.cuh"
#include "drafter_state.cuh"
#include "trie_format.cuh"

namespace dg {

constexpr int kWays = 16;
constexpr int kHistoryLevels = 8;
constexpr int kHistoryVotes = kHistoryHits * kWays;
#ifndef X_PROT
#define X_PROT 2
#endif
#ifndef X_MAXC
#define X_MAXC 1023
#endif
constexpr int kProtectedWays = X_PROT;  // The latest entries, which have had no time to be counted again.
constexpr uint32_t kHalvingCount = X_MAXC;

// 0, 1, 2, 3, 4, 6, 10, 18
DG_FN constexpr int history_order(int level) { return level <= 4 ? level : 2 + (1 << (level - 3)); }

struct HistoryKey {
  uint32_t set;
  int32_t tag;  // Never 0, which marks a free way.
};

// Calls found(level, key) for every level. back(k) is the k-th token from the context's end.
template <class Back, class Found>
DG_FN void for_each_history_key(const HistoryTable& table, uint64_t salt, Back back, Found found) {
  uint64_t state = salt;
#pragma unroll
  for (int level = 0; level < kHistoryLevels; ++level) {
#pragma unroll
    for (int k = level ? history_order(level - 1) + 1 : 1; k <= history_order(level); ++k) {
      state = (state + static_cast<uint32_t>(back(k)) + 1) * 0x9e3779b97f4a7c15ull;
    }
    uint64_t hash = (state ^ state >> 32) * 0xd6e8feb86659fd93ull;
    hash ^= hash >> 32;
    found(level, HistoryKey{static_cast<uint32_t>((hash >> 32) * table.set_count >> 32),
                            static_cast<int32_t>(hash | 1)});
  }
}

DG_FN int32_t* history_set(const HistoryTable& table, uint32_t set) {
  return table.sets + static_cast<int64_t>(set) * 2 * kWays;
}

// Counts one more `token` after the key's context. The caller has the set to itself.
DG_FN void count_in_history(const HistoryTable& table, HistoryKey key, int32_t token) {
  struct alignas(16) Set {
    int32_t tags[kWays];
    uint32_t words[kWays];
  };
  Set& stored = *reinterpret_cast<Set*>(history_set(table, key.set));
  const Set old = stored;

  // Ranks the ways: the one that holds the token, else the rarest, and of those the oldest.
  uint32_t choice = ~0u, known = 0;
  for (int way = 0; way < kWays; ++way) {
    const bool holds = (old.tags[way] == key.tag) & ((old.words[way] & kTokenMask) == static_cast<uint32_t>(token));
    const uint32_t count = old.words[way] >> kTokenBits;
    const uint32_t rank = holds ? 0 : way < kProtectedWays ? kMaxCount + 1 : count + 1;
    choice = lesser(choice, rank * kWays + (kWays - 1 - way));
    known += holds ? count : 0;
  }
  const int freed = kWays - 1 - choice % kWays;

  Set next;
  next.tags[0] = key.tag;
  next.words[0] = (known + 1) << kTokenBits | token;
  for (int way = 1; way < kWays; ++way) {
    const int32_t tag_before = old.tags[way - 1], tag_here = old.tags[way];
    const uint32_t word_before = old.words[way - 1], word_here = old.words[way];
    next.tags[way] = way <= freed ? tag_before : tag_here;
    next.words[way] = way <= freed ? word_before : word_here;
  }
  // A newcomer wears down the oldest entry, so that counts of long ago cannot hold a set for ever.
  if (!known && next.words[kWays - 1] >> kTokenBits > 1) next.words[kWays - 1] -= 1u << kTokenBits;
  if (known >= kHalvingCount) {
    for (int way = 0; way < kWays; ++way) {
      if (next.tags[way] == key.tag) next.words[way] -= (next.words[way] >> kTokenBits) / 2 << kTokenBits;
    }
  }
  stored = next;
}

struct HistorySource {
  HistoryKey keys[kHistoryLevels];
  uint32_t ways[kHistoryLevels];  // A bit for each way that holds the level's context.
  uint32_t totals[kHistoryLevels];
  int32_t hits[kHistoryHits];  // The levels that vote, deepest first.
  int32_t hit_count;

  DG_FN void aim(const HistoryTable& table, uint64_t salt, const int32_t* tail) {
    for_each_history_key(
        table, salt, [&](int k) { return tail[kTail - k]; },
        [&](int level, HistoryKey key) {
          keys[level] = key;
          prefetch(history_set(table, key.set));
          prefetch(history_set(table, key.set) + kWays);
        });
  }

  template <class Block>
  DG_FN void find(const Block& block, const HistoryTable& table, uint64_t salt) {
    block.for_each_warp(kHistoryLevels, [&](const Warp& warp, int level) {
      const int32_t* set = history_set(table, keys[level].set);
      const uint32_t found = salt ? warp.equal_bits(set, kWays, keys[level].tag) : 0;
      const uint32_t total = warp.sum(
          found, [&](int way) { return static_cast<uint32_t>(set[kWays + way]) >> kTokenBits; });
      warp.once([&] { ways[level] = found, totals[level] = total; });
    });
  }

  // A level with no more occurrences than the one above it has nothing to add.
  DG_FN void choose_hits() {
    int count = 0;
    uint32_t above = 0;
    for (int level = kHistoryLevels - 1; level >= 0 && count < kHistoryHits; --level) {
#ifdef X_NODEDUP
      if (totals[level]) hits[count++] = level;
#else
      if (totals[level] && totals[level] != above) hits[count++] = level;
#endif
      above = totals[level];
    }
    hit_count = count;
  }

  template <class Block>
  DG_FN void vote(const Block& block, const DrafterState& state, Candidates& candidates) const {
    block.for_each_warp(hit_count, [&](const Warp& warp, int hit) {
      const int level = hits[hit], latest = lowest_bit(ways[level]);
      const int32_t* words = history_set(state.history, keys[level].set) + kWays;
      const float scale = inverse(totals[level]);
      warp.for_each_bit(ways[level], [&](int way) {
        const uint32_t word = words[way];
        if (!is_token(state, word & kTokenMask)) return;
        const uint32_t code = share_code(word >> kTokenBits, scale) + (way == latest) * kShareCodes;
        block_or(&candidates.vote(word & kTokenMask).history, code << 8 * hit);
      });
    });
  }
};

}  // namespace dg
