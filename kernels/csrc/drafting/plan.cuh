// Shares a round's tasks among the nodes that have no children yet. A node that gets several has a
// path: the node itself, and guesses at how it goes on. Each task in turn goes to the path whose
// next node is likeliest to be right.
#pragma once

#include "common/packed_argmax.cuh"
#include "drafting/training_sample.cuh"

namespace dg {

// A node is expanded only if a child this many times likelier than expected would get in.
constexpr float kExpansionMargin = 2.0f;

// The chance that a match of this length goes on for one more token.
DG_FN float continuation_prob(int length) {
  // Selections, since a chain of conditions compiles to branches.
  float prob = length >= 2 ? 0.45f : 0.3f;
  prob = length >= 3 ? 0.55f : prob;
  prob = length >= 4 ? 0.7f : prob;
  prob = length >= 8 ? 0.85f : prob;
  return length >= 16 ? 0.93f : prob;
}

struct Bidder {
  float prob;
  int reach;  // The longest match that ends with the node.
  int room;   // The most tasks that its path can use.
};

struct Plan {
  struct alignas(8) Bid {
    float next_prob;  // Expected of the path's next node, or 0 if the path wants no more tasks.
    int8_t tasks;
    int8_t room;
    int8_t reach;
    int8_t first_turn;
  };

  Bid bids[kMaxNodes];
  int8_t nodes[kTasksARound];  // Where each path begins.
  int32_t path_count;

  // bidder(node) describes each of `size` nodes. A new node needs a probability above `to_beat`.
  template <class BidderOf>
  DG_FN void make(const Warp& warp, int size, float to_beat, BidderOf bidder) {
    // A bid is read and written by its node's lane alone, so the turns need no barrier.
    warp.for_each<kMaxNodes>(size, [&](int node) {
      const Bidder own = bidder(node);
      const float next_prob = own.prob * continuation_prob(own.reach);
      const bool is_open = own.room > 0 && lesser(own.prob, kExpansionMargin * next_prob) > to_beat;
      bids[node] = {is_open ? next_prob : 0.0f, 0, static_cast<int8_t>(own.room),
                    static_cast<int8_t>(own.reach), 0};
    });
#pragma unroll 1
    for (int turn = 0; turn < kTasksARound; ++turn) {
      const int node = best_bid(warp, size);
      if (node < 0) break;
      warp.in_lane_of(node, [&] {
        Bid bid = bids[node];
        if (!bid.tasks++) bid.first_turn = turn;
        const bool goes_on = bid.next_prob > to_beat && bid.tasks < bid.room;
        bid.next_prob = goes_on ? bid.next_prob * continuation_prob(bid.reach + bid.tasks) : 0.0f;
        bids[node] = bid;
      });
    }
    // Paths are numbered in the order of their first turns.
    const auto turn_bit = [&](int node) { return (bids[node].tasks > 0) << bids[node].first_turn; };
    const uint32_t turns = warp.sum<kMaxNodes>(size, turn_bit);
    warp.for_each<kMaxNodes>(size, [&](int node) {
      if (turn_bit(node)) nodes[popcount(turns & (turn_bit(node) - 1))] = node;
    });
    warp.once([&] { path_count = popcount(turns); });
  }

  DG_FN int tasks_of(int path) const { return bids[nodes[path]].tasks; }

  DG_FN int tasks_before(const Warp& warp, int path) const {
    return warp.sum<kTasksARound>(path, [&](int earlier) { return tasks_of(earlier); });
  }

 private:
  // The node that expects most, and of equals the first; or -1 if none wants a task.
  DG_FN int best_bid(const Warp& warp, int size) const {
    using Argmax = PackedArgmax<kMaxNodes>;
    const uint32_t best = warp.max<kMaxNodes>(
        size, [&](int node) { return Argmax::pack_float(bids[node].next_prob, node); });
    return best > Argmax::kBestOfZeros ? Argmax::index(best) : -1;
  }
};

}  // namespace dg
