// Follows a text that the response is copying with edits: its prediction, or its own context.
//
// A cursor marks where the two last agreed. After an edit, three tokens are offered: the one in
// step with the cursor (tokens were changed), the one at it (tokens were inserted), and the one
// after the best match a little beyond it (tokens were dropped). Once a step the whole text is
// searched, and the cursor moves to a match that is long enough for its distance.
#pragma once

#include "drafting/candidates.cuh"

namespace dg {

constexpr int kFollowerVotes = kFollowedTexts * 4;
constexpr int kRejoinBefore = 2;  // Of the 32 places where a match is sought, before the cursor.
constexpr int kRejoinLength = 4;
constexpr int kLongestEdit = 32;  // A context's cursor that is older than this is ignored.

// Where a cursor might go. The greater word is the better move.
struct Move {
  uint32_t word;

  static DG_FN Move pack(uint32_t merit, bool goes_on, int end) {
    return {(merit * 2 + goes_on) << kPositionBits | end};
  }
  DG_FN int goes_on() const { return word >> kPositionBits & 1; }  // The last token agrees too.
  DG_FN int end() const { return word & ((1 << kPositionBits) - 1); }

  // The least merit that would make another move the better one.
  DG_FN int merit_to_beat(bool other_goes_on, int other_end) const {
    const uint32_t merit = word >> (kPositionBits + 1);
    return merit + (pack(merit, other_goes_on, other_end).word <= word);
  }
};

struct Follower {
  Text text;
  Cursor cursor;
  uint32_t best_move;  // A Move, or 0.

  // `load`, `search` and `settle` run once a step, with a barrier after each. One thread loads.
  DG_FN void load(Text followed, Cursor stored) { text = followed, cursor = stored, best_move = 0; }

  // A step's last token is the one that no draft foresaw, so a copy often ends just before it.
  // `earlier` is the tail without that token.
  template <class Block>
  DG_FN void search(const Block& block, int kind, const int32_t* earlier, int length) {
    if (cursor.checked == length || length - 1 <= cursor.length) return;
    const Text followed = text;
    const Cursor from = cursor;
    const int searched = kind == kOwnContext ? length - 2 : followed.length;
    const uint32_t least_merit = kind == kOwnContext ? 6 : 3;
    uint32_t to_beat = Move::pack(least_merit, false, 0).word - 1;  // Each thread has its own.
    block.for_each_equal(followed.tokens, searched, earlier[kTail - 1], [&](int last) {
      const bool goes_on =
          last + 1 < followed.length && followed.tokens[last + 1] == earlier[kTail];
      const int end = last + 1 + goes_on;
      if (end >= followed.length || !(goes_on || followed.may_match(end, earlier, 2))) return;

      // A match's merit is twice its length, less a penalty for how far the cursor would move.
      const int beyond = end - from.position;
      const int out_of_step = magnitude(beyond - (length - 1 + goes_on - from.length));
      const auto penalty = [&](int skipped) { return log_bucket(lesser(out_of_step, skipped), 8); };
      const int least_penalty = penalty(greater(greater(beyond - kTail, -beyond), 0));
      const int needed = (Move{to_beat}.merit_to_beat(goes_on, end) + least_penalty + 1) / 2;
      if (!followed.may_match(end, earlier + goes_on, needed)) return;

      const int run = match_length(followed.agreement(end, earlier + goes_on));
      const int merit = greater(2 * run - penalty(magnitude(beyond - run)), 0);
      const uint32_t move = Move::pack(merit, goes_on, end).word;
      if (move > to_beat) block_max(&best_move, to_beat = move);
    });
  }

  // One warp moves the cursor, here and in `stored`.
  DG_FN void settle(const Warp& warp, const int32_t* earlier, int length, Cursor& stored) {
    const int goes_on = Move{best_move}.goes_on(), end = Move{best_move}.end();
    const int run = best_move ? match_length(agreement(warp, end, earlier + goes_on)) : 0;
    warp.once([&] {
      if (best_move) cursor = {end, length - 1 + goes_on, run, 0};
      cursor.checked = length;
      stored = cursor;
    });
  }

  DG_FN bool is_active(int kind, int length) const {
    if (kind == kPrediction) return text.length > 0;
    return cursor.run > 0 && length - cursor.length <= kLongestEdit;
  }

  // Where the text stands when the context has `length` tokens, if edits only changed tokens.
  DG_FN int in_step(int length) const { return cursor.position + length - cursor.length; }

  // `length` counts the context and the drafts in the tail.
  DG_FN void offer(const Warp& warp, int kind, const int32_t* tail, int length,
                   const Candidates& candidates) const {
    using namespace feature;
    if (!is_active(kind, length)) return;
    const int gap = length - cursor.length, straight = in_step(length);
    const uint32_t agreeing = straight < text.length ? agreement(warp, straight, tail) : 0;
    const int matched = match_length(agreeing);
    const bool unbroken = matched >= lesser(gap, kTail);
    const uint32_t rejoin = unbroken ? 0 : best_rejoin(warp, tail, straight);
    const int offset = rejoin ? 31 - rejoin % 32 : 0, rejoin_length = rejoin / 32;

    const int setting = (kind * kRuns + run_bucket(cursor.run)) * kGaps + log_bucket(gap, kGaps);
    const auto find = [&](int i) {
      const int next = i == 0 ? straight : cursor.position + (i == 1 ? 0 : offset - kRejoinBefore);
      return Offer{next < text.length ? text.tokens[next] : -1, static_cast<uint32_t>(next),
                   static_cast<uint32_t>(i)};
    };
    const auto use = [&](int candidate, Offer offer) {
      int row = kResumed + setting, reach = 0;
      if (offer.second == 0) {
        row = kInStep + setting * kCounts +
              (unbroken ? kCounts - 1 : log_bucket(matched, kCounts - 1));
        candidates.vote(candidate, kInStepAgreement + (kind * 2 + unbroken) * kAgreements +
                                       popcount(agreeing >> 16) / 2);
        reach = matched;
      } else if (offer.second == 2) {
        const int firm = kind * 2 + (cursor.run >= 8);
        const int far =
            offset < kRejoinBefore + 1 ? 0 : log_bucket(offset - kRejoinBefore, kOffsets);
        const int late = log_bucket(gap - 1, 2 * kRanks) / 2 + (gap == 2);
        row = kRejoined + ((firm * kRanks + rejoin_length - 1) * kOffsets + far) * kRanks + late;
        reach = rejoin_length;
      }
      candidates.vote(candidate, row);
      // Near a firm cursor, a short match is worth more than its length.
      if (kind == kPrediction && unbroken && !cursor.run) reach = kTail;
      const int credited = lesser(reach + (gap <= 4 + reach) * cursor.run / 4, kTail);
      candidates.credit(
          candidate, Credit::pack(kind == kPrediction ? kFromPrediction : kFromContext, credited));
      candidates.lead(candidate, kind, offer.first, credited);
    };
    candidates.offer(warp, 1 | (!unbroken && gap <= kLongestEdit) << 1 | (rejoin > 0) << 2, find,
                     use);
  }

  // A packed lead for the root's next token, or 0.
  DG_FN uint32_t root_lead(int kind, int length) const {
    const int gap = length - cursor.length;
    if (!is_active(kind, length) || gap > 4 || in_step(length) >= text.length) return 0;
    const int credited = !cursor.run ? 8 : gap ? cursor.run / 4 : lesser(cursor.run * 2, kTail);
    return Lead::pack(kind, in_step(length), credited);
  }

 private:
  DG_FN uint32_t agreement(const Warp& warp, int end, const int32_t* tail) const {
    if constexpr (Warp::kIsSerial) return text.agreement(end, tail);
    const uint32_t bits = warp.ballot(kTail, [&](int i) {
      return end - kTail + i >= 0 && text.tokens[end - kTail + i] == tail[i];
    });
    return end < kTail || bits >> 16 == 0xffff ? bits : bits & 0xffff0000u;
  }

  // The longest match near the cursor, and of those the first: length * 32 + 31 - offset, or 0.
  DG_FN uint32_t best_rejoin(const Warp& warp, const int32_t* tail, int straight) const {
    const int first = cursor.position - kRejoinBefore;
    return warp.max(lesser(32, text.length - first), [&](int offset) {
      const int next = first + offset;
      int length = 0;
      while (length < lesser(next, kRejoinLength) &&
             text.tokens[next - 1 - length] == tail[kTail - 1 - length]) {
        ++length;
      }
      return length && next != straight ? length * 32 + 31 - offset : 0;
    });
  }
};

}  // namespace dg
