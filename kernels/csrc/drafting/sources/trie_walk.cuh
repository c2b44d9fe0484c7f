// Walks a corpus's trie (common/trie_format.cuh) with a team of lanes (common/team.cuh). No stored
// index is trusted.
#pragma once

#include "drafting/candidates.cuh"

namespace dg {

constexpr int kCorpusHits = 3;

// The deepest levels that a context reaches in one trie.
struct TrieHits {
  int32_t depth;
  int32_t targets[kCorpusHits];  // targets[k] is for level depth - k: a node, or ~position.
};

DG_FN uint32_t occurrences_of(const Trie& trie, int32_t target) {
  return target < 0 ? 1 : trie.nodes[3 * static_cast<int64_t>(target) + 2];
}

// The tokens that most often follow a target.
struct alignas(8) Successors {
  int32_t first;  // In the trie's successors, or ~position in its text.
  int32_t count;

  DG_FN const int32_t* address(const Trie& trie, int rank) const {
    return first < 0 ? trie.text + ~first : trie.successors + first + rank;
  }

  // As token | count << kTokenBits, or 0.
  DG_FN uint32_t at(const Trie& trie, int rank) const {
    if (rank >= count) return 0;
    const uint32_t word = *address(trie, rank);
    return first >= 0 ? word : word <= kTokenMask ? word | 1u << kTokenBits : 0;
  }
};

DG_FN Successors successors_of(const Trie& trie, int32_t target) {
  if (target < 0) return {target, 1};
  const int32_t* node = trie.nodes + 3 * static_cast<int64_t>(target);
  const int32_t first = greater(node[1], 0);
  const int64_t end = lesser<int64_t>(node[4], trie.successor_count);
  return {first, static_cast<int32_t>(clamp<int64_t>(end - first, 0, kTopSuccessors))};
}

// An interpolation search, in which the team reads a window of neighbouring edges at each probe.
// Returns 0, the root, if there is no such edge, or if the team `is_idle`.
template <class Team>
DG_FN int32_t child_of(const Team& team, const Trie& trie, int32_t parent, uint32_t key,
                       bool is_idle) {
  const int32_t* node = trie.nodes + 3 * static_cast<int64_t>(is_idle ? 0 : parent);
  int32_t low = greater(node[0], 0);
  int32_t high = is_idle ? 0 : static_cast<int32_t>(lesser<int64_t>(node[3], trie.edge_count));
  // Keys are uniform, so a difference in keys says how many edges lie between them.
  const uint32_t count = greater(high, low) - low;
  const auto edges_in = [&](uint32_t keys) {
    return static_cast<uint32_t>(uint64_t{keys} * count >> 32);
  };
  const int32_t* edges = trie.edges;
  int32_t child = 0;
  uint32_t beyond_low = edges_in(key);
  while (team.any_team(low < high)) {
    const int left = greater(high, low) - low, width = lesser(left, team.size());
    const int32_t centred = static_cast<int32_t>(beyond_low) - team.size() / 2;
    const int32_t first = low + clamp(centred, 0, left - width);
    const bool reads = team.member() < width;
    const int32_t* edge = edges + 2 * (static_cast<int64_t>(first) + team.member());
    const uint32_t own_key = reads ? edge[0] : 0, own_target = reads ? edge[1] : 0;
    const int below = team.leading(reads && own_key < key), nearest = lesser(below, width - 1);
    const uint32_t found = team.take(own_key, nearest), target = team.take(own_target, nearest);
    if (!width) continue;
    if (found == key) {
      child = target, high = low;
    } else if (below == width) {
      low = first + width, beyond_low = edges_in(key - found);
    } else {
      high = below ? low : first, beyond_low = first - low - edges_in(found - key);
    }
  }
  return (child < 0 ? ~child < trie.text_size : child < trie.node_rows - 1) ? child : 0;
}

// The deepest level whose whole context stands before text[position].
template <class Team>
DG_FN int level_in_text(const Team& team, const Trie& trie, int32_t position, const int32_t* tail) {
  const int longest = lesser(position, order_at(kLevels));
  int length = 0;
  for (int first = 0; team.any_team(length == first && first < longest); first += team.size()) {
    const int back = 1 + length + team.member();
    length += team.leading(back <= longest && trie.text[position - back] == tail[kTail - back]);
  }
  return length < 8 ? lesser(length, 4) : length < 16 ? 5 : 6;
}

// Goes down for as long as the context matches, or until is_enough(node).
template <class Team, class Test>
DG_FN TrieHits walk(const Team& team, const Trie& trie, const int32_t* tail, Test is_enough) {
  TrieHits hits = {};
  const auto descend = [&](int32_t target) {
    for (int k = kCorpusHits - 1; k > 0; --k) hits.targets[k] = hits.targets[k - 1];
    hits.targets[0] = target;
    ++hits.depth;
  };
  int32_t target = 0;
  bool is_done = false;
#pragma unroll 1
  for (int level = 0; level < kLevels && team.any_team(!is_done); ++level) {
    const int32_t child = child_of(team, trie, target, edge_key(tail + kTail, level), is_done);
    if (!is_done) target = child;
    if (child > 0) descend(child);
    is_done = child <= 0 || is_enough(child);
  }
  // A context that occurs once has no nodes below it, and the text tells how far it matches.
  const int reach = level_in_text(team, trie, target < 0 ? ~target : 0, tail);
#pragma unroll 1
  while (hits.depth < reach) descend(target);
  return hits;
}

template <class Team>
DG_FN TrieHits walk(const Team& team, const Trie& trie, const int32_t* tail) {
  return walk(team, trie, tail, [](int32_t) { return false; });
}

// Whether all occurrences of a target's context go on alike.
DG_FN bool has_one_successor(const Trie& trie, int32_t target) {
  return successors_of(trie, target).count == 1;
}

}  // namespace dg
