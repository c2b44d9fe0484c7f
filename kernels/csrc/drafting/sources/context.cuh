// Drafts from the request's own context. It has no index, so a long prompt costs only its upload.
//
// The last kNear tokens are hashed into shared memory once a step, and sliced into bit planes, so
// that a warp finds a token's occurrences in a few instructions. What lies before them is scanned
// for the root alone; the best matches become anchors, which the other nodes follow.
#pragma once

#include "drafting/candidates.cuh"

namespace dg {

constexpr int kNear = 4096;
constexpr int kNearWords = kNear / 32;
constexpr int kNearQuads = kNearWords / 4;
constexpr int kPlanes = 12;  // A hash's bits that a scan compares. All 16 check what it finds.
constexpr int kAnchors = 16;
constexpr int kPerClass = 16;  // Of each class, only the latest so many near occurrences vote.
constexpr int kRecent = 255;   // Frequencies are counted over so many of prompt and of response.
constexpr int kRecentBits = 11;
constexpr int kFrequent = 8;
// An occurrence counts in its own class and the shorter ones. An anchor may count in three, as may
// the window's first three places, which a scan underrates. Each candidate has two rows more.
constexpr int kContextVotes = 7 * kPerClass + 3 * (kAnchors + 3) + 2 * kCandidates + 1;

DG_FN uint16_t short_hash(int32_t token) {
  return static_cast<uint32_t>(token) * 0x9e3779b1u >> 16;
}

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

// One warp's masks over the near window, a bit for each token.
struct ContextScan {
  alignas(16) uint32_t classes[kClasses][kNearWords];
  union {
    uint32_t equal[4][1 + kNearWords];   // To the k-th token from the tail's end. Word 0 is zero.
    uint16_t through[kClasses][kLanes];  // See QuadMask.
  };
};

// The near occurrences that one warp has chosen: the last matching token of each.
struct ContextMatches {
  uint16_t tail[kTail];
  uint16_t lasts[kClasses * kPerClass];
  uint32_t counts[kClasses];
};

struct ContextSource {
  Halves32 hashes[1 + kNearWords];  // The first holds what stands before the window.
  alignas(16) uint32_t planes[kPlanes][kNearWords];
  uint32_t recent[(1 << kRecentBits) / 2];  // By token hash: a byte for prompt and response each.
  uint32_t anchors[kAnchors];               // Packed leads.
  uint32_t frequent[kFrequent];             // count << kTokenBits | token
  uint32_t root_lead;
  Text text;
  int32_t prompt_length;

  DG_FN int near_begin() const { return greater(text.length - kNear, 0); }
  DG_FN int near_words() const { return (text.length - near_begin() + 31) / 32; }
  DG_FN const uint16_t* near_hashes() const {
    return reinterpret_cast<const uint16_t*>(hashes + 1);
  }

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
    const int begin = greater(context.length - kNear, 0), count = context.length - begin;
    uint16_t* near = reinterpret_cast<uint16_t*>(hashes + 1);
    block.for_each_value(context.tokens + begin, count,
                         [&](int i, int32_t token) { near[i] = short_hash(token); });
    block.for_each(-count & 31, [&](int i) { near[count + i] = 0; });
    // Not even another start matches what lies before the start.
    block.for_each(kTail, [&](int i) {
      near[-1 - i] = short_hash(i < begin ? context.tokens[begin - 1 - i] : kBeforeStart - 1);
    });
  }

  template <class Block>
  DG_FN void search(const Block& block, const int32_t* tail) {
    block.for_each(near_words(), [&](int word) {
      bit_planes<kPlanes>(hashes[1 + word], [&](int b, uint32_t bits) { planes[b][word] = bits; });
    });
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

  // Lists the latest occurrences of each class. The list is ready after a warp barrier.
  DG_FN void find(const Warp& warp, const int32_t* tail, ContextScan& scan,
                  ContextMatches& matches) const {
    // A CPU goes on to the end of a vector. The words beyond the context are masked below.
    const int words = Warp::kIsSerial ? (near_words() + 7) & ~7 : near_words();
    const int quads = (words + 3) / 4;
    warp.for_each<kTail>(kTail, [&](int i) { matches.tail[i] = short_hash(tail[i]); });
    warp.for_each<4>(4, [&](int k) { scan.equal[k][0] = 0; });
    // A GPU's lane compares four words with all four hashes; a CPU's loop vectorises by itself.
    constexpr int kAtOnce = Warp::kIsSerial ? 1 : 4;
    for (int first = 0; first < 4; first += kAtOnce) {
      uint32_t wanted[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) wanted[k] = short_hash(tail[kTail - 1 - first - k]);
      warp.for_each<kNearQuads>(Warp::kIsSerial ? words : quads, [&](int i) {
        uint32_t differing[kAtOnce * kAtOnce] = {};
#pragma unroll
        for (int b = 0; b < kPlanes; ++b) {
#pragma unroll
          for (int j = 0; j < kAtOnce * kAtOnce; ++j) {
            const uint32_t bit = wanted[j / kAtOnce] >> (15 - b) & 1;
            differing[j] |= planes[b][kAtOnce * i + j % kAtOnce] ^ -bit;
          }
        }
#pragma unroll
        for (int j = 0; j < kAtOnce * kAtOnce; ++j) {
          scan.equal[first + j / kAtOnce][1 + kAtOnce * i + j % kAtOnce] = ~differing[j];
        }
      });
    }
    warp.sync();

    // The context's last token has no successor yet.
    const int scanned = text.length - 1 - near_begin();
    warp.for_each<kNearWords>(4 * quads, [&](int word) {
      const auto shifted = [&](int k) {
        return scan.equal[k][1 + word] << k | scan.equal[k][word] >> (32 - k);
      };
      const uint32_t live = low_bits(scanned - 32 * word), one = scan.equal[0][1 + word] & live;
      const uint32_t two = one & shifted(1), four = two & shifted(2) & shifted(3);
      scan.classes[kFourOrMore][word] = four;
      scan.classes[kTwoOrMore][word] = two & ~four;
      scan.classes[kSkip][word] = ~one & shifted(1) & shifted(2) & live;
      scan.classes[kOneOrMore][word] = one & ~two;
    });
    warp.sync();

    if constexpr (Warp::kIsSerial) {
      for (int kind = 0; kind < kClasses; ++kind) list_in_turn(scan, kind, quads, matches);
    } else {
      list_side_by_side(warp, scan, quads, matches);
    }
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
        uint32_t bits = equal_pairs16(near_hashes() + end - 16, matches.tail + 16) << 16;
        if (bits == 0xffff0000u) bits |= equal_pairs16(near_hashes() + end - kTail, matches.tail);
        return offer_at(begin + end, bits);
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
      if (!Warp::kIsSerial && stripe_of(rival.position - 1) != stripe) known = 0;
      const int needed = rival.length + (last < rival.position);
      if (known && !context.may_match(last + 1, tail, needed)) return;

      const bool is_pair = context.may_match(last + 1, tail, 2);
      const int length = is_pair ? match_length(context.agreement(last + 1, tail)) : 1;
      known = greater(known, Lead::pack(kOwnContext, last + 1, length));
      block_max(best, known), block_max(&root_lead, known);
      odd_best = stripe % 2 ? known : odd_best, even_best = stripe % 2 ? even_best : known;
    });
  }

  // A one in the byte of each class that a match counts in.
  static DG_FN uint32_t classes_of(uint32_t agreement) {
    const int length = match_length(agreement);
    return (length >= 1) << 8 * kOneOrMore | (length >= 2) << 8 * kTwoOrMore |
           (length >= 4) << 8 * kFourOrMore | (agreement >> 29 == 3) << 8 * kSkip;
  }

  // Lists the highest bits of a class's mask, with one thread.
  static DG_FN void list_in_turn(const ContextScan& scan, int kind, int quads,
                                 ContextMatches& matches) {
    const uint32_t* mask = scan.classes[kind];
    int found = 0;
    for (int first = (4 * quads - 1) & ~31; first >= 0 && found < kPerClass; first -= 32) {
      const int32_t* words = reinterpret_cast<const int32_t*>(mask + first);
      const uint32_t empty = equal_bits16(words, 0) | equal_bits16(words + 16, 0) << 16;
      // One loop without inner branches: a mispredicted one costs more than a turn.
      uint32_t left = ~empty & low_bits(4 * quads - first), taken = 0;
      for (; left && found < kPerClass; ++found) {
        const int word = 31 - leading_zeros(left);
        const uint32_t bits = mask[first + word] ^ taken;
        const int bit = 31 - leading_zeros(bits);
        matches.lasts[kind * kPerClass + found] = 32 * (first + word) + bit;
        const uint32_t is_last = bits == 1u << bit;
        left ^= is_last << word, taken = (taken | 1u << bit) & (is_last - 1);
      }
    }
    matches.counts[kind] = found;
  }

  // The same for all classes, with a lane for each place in the lists.
  static DG_FN void list_side_by_side(const Warp& warp, ContextScan& scan, int quads,
                                      ContextMatches& matches) {
    const auto mask_of = [&](int kind) { return QuadMask{scan.classes[kind], quads}; };
#pragma unroll
    for (int kind = 0; kind < kClasses; kind += 2) {  // One running sum serves two classes.
      const auto through = warp.running_sum(warp.map<kLanes>([&](int i) {
        return mask_of(kind).count_from_end(i) | mask_of(kind + 1).count_from_end(i) << 16;
      }));
      warp.for_each<kLanes>(kLanes, [&](int i) {
        scan.through[kind][i] = through[i], scan.through[kind + 1][i] = through[i] >> 16;
      });
    }
    warp.sync();
    warp.for_each<kClasses * kPerClass>(kClasses * kPerClass, [&](uint32_t place) {
      const int kind = place / kPerClass, rank = place % kPerClass;
      matches.lasts[place] = mask_of(kind).ranked_bit(scan.through[kind], rank);
      if (!rank) matches.counts[kind] = lesser<int>(scan.through[kind][kLanes - 1], kPerClass);
    });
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
