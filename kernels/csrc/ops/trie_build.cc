// Builds one level of the trie of common/trie_format.cuh. A level's occurrences are kept grouped by node;
// sorting each group by its next key gives the node's edges, and the groups of the next level.
//
// One thread, so that a build in a live server leaves the other cores to decoding.
#include "common/ffi.h"
#include "common/trie_format.cuh"

namespace dg {

struct TrieLevelArgs {
  const int32_t* text;
  int64_t text_size;
  int32_t vocab_size;
  int32_t level;
  // In: this level's occurrences (level 0 finds its own). Out: the next level's.
  uint32_t* positions;
  // This level's rows, which arrive holding only their occurrences, and likewise the next level's.
  int32_t* nodes;
  int32_t* children;
  int32_t* edges;
  uint32_t* successors;
  // Where this level's output will stand in the whole trie.
  int64_t first_child;
  int64_t first_edge;
  int64_t first_successor;
  // Scratch: two arrays as long as the largest node, and two as long as the vocabulary, plus one.
  uint64_t* items;
  uint64_t* spare;
  uint32_t* token_counts;
  uint32_t* seen_tokens;
  // Another thread sets it to abandon the build.
  const int32_t* stop;
  // Out: children, edges, successors.
  int64_t* written;
};

namespace {

constexpr int kPrefetchDistance = 24;
constexpr int kSmallSort = 24;
constexpr int kRadixBits = 11;
constexpr int64_t kStopCheckInterval = 1 << 16;

// An item is key << 32 | position.
inline uint32_t key_of(uint64_t item) { return item >> 32; }

class LevelBuilder {
 public:
  explicit LevelBuilder(const TrieLevelArgs& args) : a_(args) {}

  template <int kLevel>
  void build(int64_t node_count) {
    if (kLevel == 0) find_occurrences();
    const uint32_t* positions = a_.positions;
    for (int64_t node = 0; node < node_count; ++node) end_ += a_.nodes[3 * node + 2];
    for (int64_t node = 0; node < node_count && !stopped(); ++node) {
      int32_t* row = a_.nodes + 3 * node;
      row[0] = static_cast<int32_t>(a_.first_edge + edges_);
      row[1] = static_cast<int32_t>(a_.first_successor + successors_);
      const int64_t occurrences = row[2], earlier_successors = successors_;
      build_node<kLevel>(positions, occurrences);
      if (kLevel == kLevels && successors_ == earlier_successors + 1) row[2] = ~positions[0];
      positions += occurrences;
    }
    a_.written[0] = children_;
    a_.written[1] = edges_;
    a_.written[2] = successors_;
  }

 private:
  bool stopped() const { return __atomic_load_n(a_.stop, __ATOMIC_RELAXED); }

  // One node can hold the whole corpus, so long loops watch for a stop too.
  template <class Body>
  bool each(int64_t count, Body body) const {
    for (int64_t i = 0;;) {
      for (const int64_t end = lesser(count, i + kStopCheckInterval); i < end; ++i) body(i);
      if (i == count) return true;
      if (stopped()) return false;
    }
  }

  void find_occurrences() {
    int32_t found = 0;
    each(a_.text_size, [&](int64_t p) {
      a_.positions[found] = p;
      found += static_cast<uint32_t>(a_.text[p]) < static_cast<uint32_t>(a_.vocab_size);
    });
    a_.nodes[2] = found;
  }

  template <int kLevel>
  bool extends(uint32_t p) const {
    if (p < order_at(kLevel + 1)) return false;
    bool inside = true;
    for (int back = order_at(kLevel) + 1; back <= order_at(kLevel + 1); ++back) {
      inside &= a_.text[p - back] != kBoundary;
    }
    return inside;
  }

  template <int kLevel>
  void build_node(const uint32_t* positions, int64_t occurrences) {
    const int64_t last = a_.positions + end_ - 1 - positions;
    int64_t seen = 0, items = 0;
    const bool finished = each(occurrences, [&](int64_t i) {
      const int64_t ahead = positions[lesser(i + kPrefetchDistance, last)];
      __builtin_prefetch(a_.text + ahead);
      const uint32_t p = positions[i];
      a_.seen_tokens[seen] = a_.text[p];
      seen += a_.token_counts[a_.text[p]]++ == 0;
      if constexpr (kLevel < kLevels) {
        __builtin_prefetch(a_.text + greater<int64_t>(ahead - order_at(kLevel + 1), 0));
        if (extends<kLevel>(p)) {
          a_.items[items++] = uint64_t{edge_key(a_.text + p, kLevel)} << 32 | p;
        }
      }
    });
    if (!finished) return;
    emit_successors(seen, occurrences);
    emit_edges(a_.items, a_.spare, items);
  }

  // Takes the best of the counted tokens, and clears the counts.
  void emit_successors(int64_t seen, uint64_t occurrences) {
    uint64_t best[kTopSuccessors];
    int kept = 0;
    for (int64_t i = 0; i < seen; ++i) {
      const uint32_t token = a_.seen_tokens[i];
      const uint64_t rank = uint64_t{a_.token_counts[token]} << 32 | ~token;
      a_.token_counts[token] = 0;
      if (kept == kTopSuccessors && rank < best[kept - 1]) continue;
      int place = kept < kTopSuccessors ? kept++ : kept - 1;
      for (; place > 0 && best[place - 1] < rank; --place) best[place] = best[place - 1];
      best[place] = rank;
    }
    for (int i = 0; i < kept; ++i) {
      uint64_t count = best[i] >> 32;
      if (occurrences > kMaxCount) count = greater<uint64_t>(1, count * kMaxCount / occurrences);
      a_.successors[successors_++] = ~static_cast<uint32_t>(best[i]) | count << kTokenBits;
    }
  }

  // A stable radix sort from the highest bit in which the keys differ. A range of equal keys is an
  // edge as it stands, so repetitive text needs fewer passes, not more.
  void emit_edges(uint64_t* items, uint64_t* spare, int64_t count) {
    if (count == 0) return;
    uint64_t differing = 0;
    if (!each(count, [&](int64_t i) { differing |= items[i] ^ items[0]; })) return;
    if (key_of(differing) == 0) return emit_edge(items, count);
    if (count <= kSmallSort) return emit_few_edges(items, count);
    emit_buckets(items, spare, count, 64 - __builtin_clzll(differing));
  }

  __attribute__((noinline)) void emit_buckets(uint64_t* items, uint64_t* spare, int64_t count,
                                              int top_bit) {
    const int bits = lesser(lesser(kRadixBits, top_bit - 32), 61 - __builtin_clzll(count));
    const int shift = top_bit - bits;
    const uint32_t mask = (1u << bits) - 1;
    uint32_t cursor[1 << kRadixBits];
    memset(cursor, 0, sizeof(uint32_t) << bits);
    if (!each(count, [&](int64_t i) { ++cursor[items[i] >> shift & mask]; })) return;
    for (uint32_t bucket = 0, start = 0; bucket <= mask; ++bucket) {
      start += cursor[bucket];
      cursor[bucket] = start - cursor[bucket];
    }
    if (!each(count, [&](int64_t i) { spare[cursor[items[i] >> shift & mask]++] = items[i]; })) {
      return;
    }
    for (uint32_t bucket = 0, start = 0; bucket <= mask && !stopped(); start = cursor[bucket++]) {
      emit_edges(spare + start, items + start, cursor[bucket] - start);
    }
  }

  // Items are distinct, so counting the smaller ones places each without a branch to mispredict.
  void emit_few_edges(const uint64_t* items, int count) {
    uint64_t sorted[kSmallSort];
    for (int i = 0; i < count; ++i) {
      int64_t place = 0;
      for (int j = 0; j < count; ++j) place += items[j] < items[i];
      sorted[place] = items[i];
    }
    for (int start = 0, end = 1; end <= count; ++end) {
      if (end == count || key_of(sorted[end]) != key_of(sorted[start])) {
        emit_edge(sorted + start, end - start);
        start = end;
      }
    }
  }

  void emit_edge(const uint64_t* items, int64_t count) {
    int32_t* edge = a_.edges + 2 * edges_++;
    edge[0] = key_of(items[0]);
    if (count == 1) {
      edge[1] = ~static_cast<uint32_t>(items[0]);
      return;
    }
    edge[1] = static_cast<int32_t>(a_.first_child + children_);
    a_.children[3 * children_++ + 2] = count;
    // In place: no more positions are kept than have been read.
    uint32_t* kept = a_.positions + kept_;
    each(count, [&](int64_t i) { kept[i] = items[i]; });
    kept_ += count;
  }

  const TrieLevelArgs a_;
  int64_t end_ = 0;
  int64_t kept_ = 0;
  int64_t children_ = 0;
  int64_t edges_ = 0;
  int64_t successors_ = 0;
};

template <int kLevel = 0>
void dispatch(const TrieLevelArgs& args, int64_t node_count) {
  if (args.level == kLevel) return LevelBuilder(args).build<kLevel>(node_count);
  if constexpr (kLevel < kLevels) dispatch<kLevel + 1>(args, node_count);
}

}  // namespace

void trie_level(const TrieLevelArgs& args, int64_t node_count) { dispatch(args, node_count); }

}  // namespace dg

DG_HOST_KERNEL(trie_level, TrieLevelArgs)
