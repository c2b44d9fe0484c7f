// The CSR trie of a corpus, keyed on the reversed context. All arrays are int32.
//
//   text        The documents, each preceded by kBoundary, with one more at the end.
//   nodes       [count + 1, 3]: first edge, first successor, occurrences. A node's ranges end where
//               the next node's begin. Node 0 is the empty context, and occurs before every token.
//               A node of the deepest level that has one successor holds ~p in place of its
//               occurrences, which the successor's count repeats. p is the first of them, for
//               drafts to copy from. Files of version 1 have no such p.
//   edges       [count, 2]: key, target. A node's edges are sorted by unsigned key. One that leaves
//               level k adds the tokens that take the context from order_at(k) to order_at(k + 1).
//               The target is a node, or ~p if the context occurs only once, just before text[p].
//   successors  Per node, the kTopSuccessors most frequent next tokens (ties: the lower id first),
//               as token | count << kTokenBits. Above kMaxCount occurrences, a node's counts are
//               scaled to max(1, count * kMaxCount / occurrences).
//
// An occurrence is a position p whose text[p] is a vocabulary token and whose context lies inside
// p's document. So boundaries and media placeholders are never successors.
#pragma once

#include "common/common.cuh"

namespace dg {

constexpr int32_t kBoundary = -1;
constexpr int kLevels = 6;
constexpr int kTopSuccessors = 8;
constexpr uint32_t kTokenMask = (1u << kTokenBits) - 1;
constexpr uint32_t kMaxCount = (1u << (32 - kTokenBits)) - 1;

// 0, 1, 2, 3, 4, 8, 16
DG_FN constexpr int order_at(int level) { return level <= 4 ? level : 1 << (level - 2); }

// A bijection, so keys of one token never collide.
DG_FN uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The key of the edge that leaves `level`, for the context that ends just before `end`.
// Keys are uniform, so a search can guess where one stands among its siblings.
DG_FN uint32_t edge_key(const int32_t* end, int level) {
  uint32_t key = static_cast<uint32_t>(end[-order_at(level) - 1]);
#pragma unroll 1  // Most edges have one token.
  for (int back = order_at(level) + 2; back <= order_at(level + 1); ++back) {
    key = key * 0x9e3779b1u + static_cast<uint32_t>(end[-back]);
  }
  return scramble(key + 1);
}

}  // namespace dg
