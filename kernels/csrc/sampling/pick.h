// Chooses one token from a row. triton/sampling/race.py has the same rules and the same noise.
// Its exp2 and log round differently, so a near-tie may go the other way there.
#pragma once

#include "sampling/filters.h"

namespace dg {

inline uint64_t scramble(uint64_t value) {
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
  value = (value ^ value >> 27) * 0x94D049BB133111EBu;
  return value ^ value >> 31;
}

inline uint64_t random_bits(uint64_t stream, uint64_t counter) {
  return scramble((stream + counter) * 0x9E3779B97F4A7C15u);
}

// In (0, 1), with full precision near 0, where a race is won.
inline float uniform(uint64_t bits) {
  return lesser(float(int64_t(bits >> 1 | 1)) * 0x1p-63f, 1 - 0x1p-24f);
}

// The index with the largest weight / Exp(1), which is the Gumbel-max draw. A negative weight
// never wins.
template <class Weight>
inline int race(uint64_t stream, int first_counter, int count, Weight weight_of) {
  int winner = 0;
  float best = -1;
  for (int index = 0; index < count; ++index) {
    const float weight = weight_of(index);
    if (weight < 0) continue;
    const float u = uniform(random_bits(stream, first_counter + index));
    if (weight < best * u) continue;  // the exponential is at least u
    const float score = weight / -log1pf(-u);
    if (score > best) best = score, winner = index;
  }
  return winner;
}

// Draws from what top-k keeps until top-p and min-p keep the token too, so that top-p's threshold
// is never needed. Where draws may often fail, each failure raises the floor for the next.
inline int32_t draw(const LogitRow row, Summary& summary, const SampleSlot& slot_state) {
  const float scale = slot_state.scale;
  summary.set_heights(scale);
  int32_t floor = kLowestKey;
  if (slot_state.top_k) {
    floor = top_k_floor(row, summary, slot_state.top_k);
    summary.narrow(row, scale, floor);
  }
  summary.top_k_floor = floor, summary.top_k_total = summary.total();
  int32_t refused = -kInfiniteKey;  // top-p drops this key, and so every lower one
  const float budget = slot_state.top_p * summary.top_k_total;
  const int32_t min_p_floor = key_of(value_of(summary.top) + slot_state.min_p_gap);
  for (int attempt = 0; attempt < kMaxDraws; ++attempt) {
    const uint64_t stream = random_bits(slot_state.seed, uint64_t(slot_state.length) * kMaxDraws + attempt);
    const int index = race(stream, 1 << kTokenBits, summary.blocks, [&](int at) {
      return summary.tops[at] >= floor ? summary.weight(at) : -1;
    });
    const Block block = row.block(index);
    const float top = value_of(summary.tops[index]);
    const int place = race(stream, index * kBlock, kBlock, [&](int at) {
      return key_of(block[at]) >= floor ? exp2f((block[at] - top) * scale) : -1;
    });
    const int32_t token = index * kBlock + place, key = key_of(block[place]);
    if (key >= min_p_floor) {
      if (key == summary.top || slot_state.top_p == 1) return token;
      if (key > refused && weighs_less(row, summary, scale, key + 1, budget)) return token;
      refused = greater(refused, key);
      if (slot_state.top_p >= 0.5f) continue;
    }
    floor = greater(key + 1, min_p_floor);
    summary.narrow(row, scale, floor);
  }
  return -kBadLogits;
}

// Top-k weighs only the blocks that it keeps, so its scan leaves the masses out.
inline float scan_scale(const SampleSlot& slot_state) {
  return slot_state.top_k ? 0 : slot_state.scale;
}

// Takes a scan of the row. Returns the token, or minus the status that ends the request. It lifts
// the row's ban on stop tokens if the grammar allows no other.
inline int32_t pick(LogitRow& row, Summary& summary, const SampleSlot& slot_state) {
  if (summary.top < kLowestKey && row.mask) {
    bool any = false, any_unbanned = false;
    for (int32_t token = 0; token < row.token_count && !any_unbanned; ++token) {
      if (!row.allows(token)) continue;
      any = true;
      any_unbanned = !row.banned || !(row.marks[token] & row.banned);
    }
    if (!any) return -kGrammarFailed;
    if (!any_unbanned) {
      row.banned = 0;
      summary.scan(row, scan_scale(slot_state));
    }
  }
  if (summary.top < kLowestKey || summary.top >= kInfiniteKey) return -kBadLogits;
  if (slot_state.scale > 0) return draw(row, summary, slot_state);
  const int index = summary.first_block_with(summary.top);
  const int place = row.block(index).find(summary.top);
  return place < kBlock ? index * kBlock + place : -kBadLogits;
}

}  // namespace dg
