// Finds where a tail's last tokens stand in the end of the context.
//
// The last kNear tokens are hashed into shared memory once a step, and sliced into bit planes, so
// that a warp finds a token's occurrences in a few instructions.
#pragma once

#include "drafting/candidates.cuh"

namespace dg {

constexpr int kNear = 4096;
constexpr int kNearWords = kNear / 32;
constexpr int kNearQuads = kNearWords / 4;
constexpr int kPlanes = 12;    // A hash's bits that a scan compares. All 16 check what it finds.
constexpr int kPerClass = 16;  // Of each class, only the latest so many near occurrences vote.

DG_FN uint16_t short_hash(int32_t token) {
  return static_cast<uint32_t>(token) * 0x9e3779b1u >> 16;
}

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

struct NearWindow {
  Halves32 hashes[1 + kNearWords];  // The first holds what stands before the window.
  alignas(16) uint32_t planes[kPlanes][kNearWords];
  int32_t size;

  // `load` and `slice` run once a step, with a barrier after each.
  template <class Block>
  DG_FN void load(const Block& block, Text context) {
    const int begin = greater(context.length - kNear, 0), count = context.length - begin;
    block.once([&] { size = count; });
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
  DG_FN void slice(const Block& block) {
    block.for_each(word_count(), [&](int word) {
      bit_planes<kPlanes>(hashes[1 + word], [&](int b, uint32_t bits) { planes[b][word] = bits; });
    });
  }

  // Lists the latest occurrences of each class. The list is ready after a warp barrier.
  DG_FN void find(const Warp& warp, const int32_t* tail, ContextScan& scan,
                  ContextMatches& matches) const {
    // A CPU goes on to the end of a vector. The words beyond the context are masked below.
    const int words = Warp::kIsSerial ? (word_count() + 7) & ~7 : word_count();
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
    const int scanned = size - 1;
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

  // As Text::agreement, by the hashes.
  DG_FN uint32_t agreement(int end, const ContextMatches& matches) const {
    const uint16_t* before = reinterpret_cast<const uint16_t*>(hashes + 1) + end - kTail;
    const uint32_t bits = equal_pairs16(before + 16, matches.tail + 16) << 16;
    return bits == 0xffff0000u ? bits | equal_pairs16(before, matches.tail) : bits;
  }

 private:
  DG_FN int word_count() const { return (size + 31) / 32; }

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
};

}  // namespace dg
