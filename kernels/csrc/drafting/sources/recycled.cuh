// Drafts from what the model guessed after the same last one to four tokens, at any node.
//
// Each order has a direct-mapped table of its own. An entry holds a running mean of the model's top
// probabilities, the greatest first. drafting/recycle.cu writes them.
#pragma once

#include "drafting/sources/history.cuh"

namespace dg {

constexpr int kRecycledVotes = kRecycledLevels * (2 * kKeptGuesses + 1);

// A header is a tag, with the number of sightings in its low bits.
constexpr uint32_t kSightingMask = 15;

// The greater word has the greater mass, and 0 is no guess.
struct RecycledGuess {
  static constexpr int kWholeMass = 2047;
  uint32_t word;

  static DG_FN RecycledGuess pack(uint32_t mass, bool was_top, int32_t token) {
    return {mass ? (mass * 2 + was_top) << kTokenBits | token : 0};
  }
  DG_FN uint32_t mass() const { return word >> (kTokenBits + 1); }
  DG_FN bool was_top() const { return word >> kTokenBits & 1; }  // At the latest sighting.
  DG_FN int32_t token() const { return word & kTokenMask; }
  DG_FN int bucket() const {
    return fraction_bucket(static_cast<float>(static_cast<int32_t>(mass())) * (1.0f / kWholeMass));
  }
};

struct RecycledKey {
  uint32_t entry;
  uint32_t tag;

  // Level 0 is for the last token alone.
  static DG_FN RecycledKey of(const RecycledTable& table, int level, ContextHash hash) {
    const HistoryKey key = hash.key(table.entry_count);
    return {level * table.entry_count + key.set, static_cast<uint32_t>(key.tag) & ~kSightingMask};
  }

  DG_FN uint32_t sightings(uint32_t header) const {
    return (header & ~kSightingMask) == tag ? header & kSightingMask : 0;
  }
};

// One warp's lookup of one context.
struct RecycledSource {
  RecycledKey keys[kRecycledLevels];
  uint32_t sightings[kRecycledLevels];

  DG_FN void aim(const RecycledTable& table, int history_level, ContextHash hash) {
    const int level = history_level - 1;
    if (level < 0 || level >= kRecycledLevels) return;
    keys[level] = RecycledKey::of(table, level, hash);
    prefetch(&table.entries[keys[level].entry]);
  }

  // Returns a bit for each level found. A warp barrier must part this from `aim`.
  DG_FN uint32_t find(const Warp& warp, const RecycledTable& table) {
    const uint32_t found = warp.ballot(kRecycledLevels, [&](int level) {
      return sightings[level] = keys[level].sightings(table.entries[keys[level].entry].header);
    });
    warp.sync();
    return found;
  }

  DG_FN RecycledGuess guess(const RecycledTable& table, int level, int rank) const {
    return {table.entries[keys[level].entry].guesses[rank]};
  }

  DG_FN void offer(const Warp& warp, const RecycledTable& table, uint32_t found,
                   const Candidates& candidates) const {
    using namespace feature;
#pragma unroll 1
    for (int top = kRecycledLevels - 1; top > 0; top -= 2) {
      const uint32_t ranks = low_bits(kKeptGuesses);
      const uint32_t bits = (found >> top & 1) * ranks | (found >> (top - 1) & 1) * ranks << 16;
      const auto find = [&](int i) {
        const RecycledGuess kept = guess(table, top - i / 16, i % 16);
        return Offer{kept.word ? kept.token() : -1, kept.word, static_cast<uint32_t>(i)};
      };
      candidates.offer(warp, bits, find, [&](int candidate, Offer offer) {
        const RecycledGuess kept = {offer.first};
        const int level = top - offer.second / 16, rank = offer.second % 16;
        const int seen = (sightings[level] > 1) + (sightings[level] > 3);
        candidates.vote(
            candidate, kRecycledMass + (level * kSightings + seen) * kMasses + kept.bucket(),
            kRecycledRank + (level * 2 + kept.was_top()) * kCounts + log_bucket(rank, kCounts));
        candidates.credit(candidate, Credit::pack(kFromRecycled, level + 1));
        if (!rank) candidates.vote(kPosition, kRecycledBest + level * kMasses + kept.bucket());
      });
    }
  }
};

}  // namespace dg
