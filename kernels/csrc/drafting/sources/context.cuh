// Drafts from the request's own context. It has no index, so a long prompt costs only its upload.
//
// Every node searches the last kNear tokens (drafting/sources/near_window.cuh). What lies before
// them is scanned for the root alone; the best matches become anchors, which the other nodes
// follow.
#pragma once

#include "drafting/sources/near_window.cuh"

namespace dg {

constexpr int kAnchors = 16;
constexpr int kRecent = 255;  // Frequencies are counted over so many of prompt and of response.
constexpr int kRecentBits = 11;
constexpr int kFrequent = 8;
// An occurrence counts in its own class and the shorter ones. An anchor may count in three, as may
// the window's first three places, which a scan underrates. Each candidate has two rows more.
constexpr int kContextVotes = 7 * kPerClass + 3 * (kAnchors + 3) + 2 * kCandidates + 1;

// An earlier place that resembles the present. The greater word is the better match.
struct Occurrence {
  static constexpr int kFarthest = (1 << 20) - 1;
  uint32_t word;

  static DG_FN Occurrence pack(int length, int agreeing, int distance) {
    return {static_cast<uint32_t>(length) << 26 | agreeing << 20 |
            (kFarthest - lesser(distance, int{kFarthest}))};
  }
  DG_FN int length() const { return word >> 26; }
  DG_FN int agreeing() const { return word >> 20 & 63; }  // Of the last 16, in a row or not.
  DG_FN int distance() const { return kFarthest - (word & kFarthest); }
};

struct ContextSource {
  NearWindow near;
  uint32_t recent[(1 << kRecentBits) / 2];  // By token hash: a byte for prompt and response each.
  uint32_t anchors[kAnchors];               // Packed leads.
  uint32_t frequent[kFrequent];             // count << kTokenBits | token
  uint32_t root_lead;
  Text text;
  int32_t prompt_length;

  DG_FN int near_begin() const { return greater(text.length - kNear, 0); }

  static DG_FN uint32_t counter(int32_t token) {
    return static_cast<uint32_t>(token) * 0x85ebca6bu >> (32 - kRecentBits);
  }

  DG_FN uint32_t recent_count(int32_t token) const {
    return recent[counter(token) / 2] >> counter(token) % 2 * 16 & 0xffff;
  }

  DG_FN int recent_bucket(int32_t token) const {
    // log_bucket(count, kCounts), from a table.
    const auto bucket = [](uint32_t count) { return 0x5444433210 >> 4 * lesser(count, 9u) & 15; };
    const uint32_t count = recent_count(token);
    return (rarity_bucket(token) * feature::kCounts + bucket(count % 256)) * feature::kCounts +
           bucket(count / 256);
  }

  // `load`, `search` and `settle` run once a step, with a barrier after each.
  template <class Block>
  DG_FN void load(const Block& block, Text context, int prompt) {
    block.once([&] { text = context, prompt_length = prompt, root_lead = 0; });
    block.for_each((1 << kRecentBits) / 2, [&](int i) { recent[i] = 0; });
    block.for_each(kFrequent, [&](int i) { frequent[i] = 0; });
    block.for_each(kAnchors, [&](int i) { anchors[i] = 0; });
    near.load(block, context);
  }

  template <class Block>
  DG_FN void search(const Block& block, const int32_t* tail) {
    near.slice(block);
    for_each_recent(block, [&](int32_t token, uint32_t unit) {
      block_add(&recent[counter(token) / 2], unit << counter(token) % 2 * 16);
    });
    find_anchors(block, tail);
  }

  // The commonest token of each hash stripe stands in for a top list.
  template <class Block>
  DG_FN void settle(const Block& block, const DrafterState& state) {
    for_each_recent(block, [&](int32_t token, uint32_t) {
      const uint32_t count = recent_count(token) % 256 + recent_count(token) / 256;
      if (is_token(state, token)) {
        block_max(&frequent[counter(token) % kFrequent], count << kTokenBits | token);
      }
    });
  }

  // Offers what followed the occurrences. `depth` tokens of the tail lie beyond the context.
  DG_FN void offer(const Warp& warp, const int32_t* tail, int depth, const ContextMatches& matches,
                   const Candidates& candidates) const {
    const int begin = near_begin();
    const auto tally = [&](int candidate, Offer offer) {
      const int next = offer.first, length = match_length(offer.second);
      const auto found =
          Occurrence::pack(length, popcount(offer.second >> 16), text.length + depth - next);
      block_max(&candidates.tallies.best_occurrence[candidate], found.word);
      block_add(&candidates.tallies.occurrences[candidate], classes_of(offer.second));
    };
    const auto offer_at = [&](int next, uint32_t agreement) {
      return Offer{classes_of(agreement) ? text.tokens[next] : -1, static_cast<uint32_t>(next),
                   agreement};
    };
    static_assert(2 * kPerClass == 32, "a warp takes two classes at a time");
#pragma unroll 1
    for (int kind = 0; kind < kClasses; kind += 2) {
      const auto near_offer = [&](int i) {
        const int end = matches.lasts[kind * kPerClass + i] + 1;
        return offer_at(begin + end, near.agreement(end, matches));
      };
      const uint32_t listed = low_bits(matches.counts[kind]) | low_bits(matches.counts[kind + 1])
                                                                   << kPerClass;
      candidates.offer(warp, listed, near_offer, tally);
    }
    const auto far_offer = [&](int i) {
      const int next = Lead::unpack(anchors[i]).position + depth;
      return anchors[i] && next <= begin ? offer_at(next, text.agreement(next, tail)) : Offer{-1};
    };
    candidates.offer(warp, begin ? low_bits(kAnchors) : 0, far_offer, tally);
  }

  DG_FN void offer_frequent(const Warp& warp, const Candidates& candidates) const {
    const auto find = [&](int i) {
      return Offer{frequent[i] ? static_cast<int32_t>(frequent[i] & kTokenMask) : -1};
    };
    candidates.offer(warp, low_bits(kFrequent), find, [](int, Offer) {});
  }

  // Turns the tallies into votes, right after `offer`.
  DG_FN void vote(const Warp& warp, int depth, const Candidates& candidates) const {
    using namespace feature;
    const Tallies& tallies = candidates.tallies;
    const int count = candidates.count(), end = text.length + depth;
    const uint32_t totals =
        warp.sum<kCandidates>(count, [&](int i) { return tallies.occurrences[i]; });
    const Occurrence best = {
        warp.max<kCandidates>(count, [&](int i) { return tallies.best_occurrence[i]; })};
    float scales[kClasses];
#pragma unroll
    for (int kind = 0; kind < kClasses; ++kind) scales[kind] = inverse(totals >> 8 * kind & 255);
    warp.for_each(count, [&](int i) {
      if (!tallies.occurrences[i]) return;
      const Occurrence own = {tallies.best_occurrence[i]};
      const int standing = (own.length() < best.length()) + (own.word < best.word);
      const int beyond = log_bucket(greater(own.agreeing() - own.length(), 0), kCounts);
      const int reach = (own.length() >= 2) + (own.length() >= 4), next = end - own.distance();
      candidates.vote(
          i, kMatch + (length_bucket(own.length()) * kStandings + standing) * kCounts + beyond,
          kDistance + (reach * 2 + (next < prompt_length)) * kDistances +
              log_bucket(own.distance(), kDistances));
#pragma unroll
      for (int kind = 0; kind < kClasses; ++kind) {
        const uint32_t times = tallies.occurrences[i] >> 8 * kind & 255;
        if (times)
          candidates.vote(i, kOccurrences + kind * kShares + share_bucket(times, scales[kind]));
      }
      candidates.credit(i, Credit::pack(kFromContext, own.length()));
      candidates.lead(i, kOwnContext, next, own.length());
    });
    warp.once([&] {
      const int longest = totals ? 1 + length_bucket(best.length()) : 0;
      candidates.vote(kPosition, kLongestMatch + longest * kSizes +
                                     log_bucket(totals >> 8 * kOneOrMore & 255, kSizes));
    });
  }

 private:
  // Finds the longest match of all, and that of each stripe of the text before the near window.
  // Of equals, the latest wins.
  template <class Block>
  DG_FN void find_anchors(const Block& block, const int32_t* tail) {
    const Text context = text;
    const uint32_t begin = near_begin();
    const auto stripe_of = [&](uint32_t last) {
      return last < begin ? last / 8 % kAnchors : kAnchors;
    };
    // A thread of a GPU meets two neighbouring stripes at most, and remembers its best of each.
    uint32_t even_best = 0, odd_best = 0;
    block.for_each_equal(context.tokens, context.length - 1, tail[kTail - 1], [&](int last) {
      const uint32_t stripe = stripe_of(last);
      uint32_t* best = stripe < kAnchors ? &anchors[stripe] : &root_lead;
      uint32_t known = Warp::kIsSerial ? *best : stripe % 2 ? odd_best : even_best;
      const Lead rival = Lead::unpack(known);
      // The best of another stripe says nothing about this one.
      if (!Warp::kIsSerial && stripe_of(rival.position - 1) != stripe) known = 0;
      const int needed = rival.length + (last < rival.position);
      if (known && !context.may_match(last + 1, tail, needed)) return;

      const bool is_pair = context.may_match(last + 1, tail, 2);
      const int length = is_pair ? match_length(context.agreement(last + 1, tail)) : 1;
      const uint32_t lead = Lead::pack(kOwnContext, last + 1, length);
      if (lead < known) return;
      block_max(best, lead), block_max(&root_lead, lead);
      odd_best = stripe % 2 ? lead : odd_best, even_best = stripe % 2 ? even_best : lead;
    });
  }

  // A one in the byte of each class that a match counts in.
  static DG_FN uint32_t classes_of(uint32_t agreement) {
    const int length = match_length(agreement);
    return (length >= 1) << 8 * kOneOrMore | (length >= 2) << 8 * kTwoOrMore |
           (length >= 4) << 8 * kFourOrMore | (agreement >> 29 == 3) << 8 * kSkip;
  }

  template <class Block, class Body>
  DG_FN void for_each_recent(const Block& block, Body body) const {
    const Text context = text;
    const int prompt_end = clamp(prompt_length, 0, context.length);
    block.for_each(lesser(prompt_end, kRecent),
                   [&](int i) { body(context.tokens[prompt_end - 1 - i], 1u); });
    block.for_each(lesser(context.length - prompt_end, kRecent),
                   [&](int i) { body(context.tokens[context.length - 1 - i], 1u << 8); });
  }
};

}  // namespace dg
