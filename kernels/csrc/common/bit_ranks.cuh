// Finds the n-th set bit of a long mask in a fixed number of steps, so that a warp can list set
// bits with a lane each, however they fall. Bits are ranked from the highest down.
#pragma once

#include "common/group.cuh"

namespace dg {

DG_FN uint32_t low_bits(int count) { return count >= 32 ? ~0u : (1u << greater(count, 0)) - 1; }

DG_FN int popcount(Quad quad) {
  return popcount(quad.words[0]) + popcount(quad.words[1]) + popcount(quad.words[2]) +
         popcount(quad.words[3]);
}

DG_FN int ranked_bit(Quad quad, int rank) {
  const auto is_among = [&](int higher_bits) {
    const bool holds = rank < higher_bits;
    rank -= holds ? 0 : higher_bits;
    return holds;
  };
  const bool in_top_pair = is_among(popcount(quad.words[3]) + popcount(quad.words[2]));
  const uint32_t upper = in_top_pair ? quad.words[3] : quad.words[1];
  const bool in_upper = is_among(popcount(upper));
  uint32_t bits = in_upper ? upper : in_top_pair ? quad.words[2] : quad.words[0];
  int bit = 64 * in_top_pair + 32 * in_upper;
#pragma unroll
  for (int half = 16; half > 0; half /= 2) {
    if (is_among(popcount(bits >> half & low_bits(half)))) bits >>= half, bit += half;
  }
  return bit;
}

// A mask of at most kLanes quads.
struct QuadMask {
  const uint32_t* words;
  int quads;

  DG_FN Quad from_end(int i) const { return Quad::at(words + 4 * greater(quads - 1 - i, 0)); }
  DG_FN int count_from_end(int i) const { return i < quads ? popcount(from_end(i)) : 0; }

  // `through` has the running sums of count_from_end, for each lane. A rank that is too high gives
  // a meaningless bit.
  DG_FN int ranked_bit(const uint16_t* through, int rank) const {
    int i = 0, before = 0;
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) {
      const int count = through[i + step - 1];
      if (count <= rank) i += step, before = count;
    }
    return 128 * (quads - 1 - i) + dg::ranked_bit(from_end(i), rank - before);
  }
};

}  // namespace dg
