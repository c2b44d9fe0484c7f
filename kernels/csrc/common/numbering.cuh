// A small set of tokens, numbered in the order in which they came. `Warp::number` fills it.
#pragma once

#include "common/common.cuh"

namespace dg {

struct Numbering {
  static constexpr int kCapacity = 64;
  static constexpr int kPlaceBits = 8, kPlaces = 1 << kPlaceBits;

  int32_t tokens[kCapacity];
  uint32_t places[kPlaces];  // A hash table of entries, with 0 where a place is free.
  int32_t count;

  static DG_FN uint32_t entry(int32_t token, int number) { return token << 8 | (number + 1); }

  static DG_FN int place_after(int place) { return (place + 1) & (kPlaces - 1); }

  // The token's place, or else the free one where it would go.
  DG_FN int place_of(int32_t token) const {
    int place = static_cast<uint32_t>(token) * 0x9e3779b1u >> (32 - kPlaceBits);
    while (places[place] && static_cast<int32_t>(places[place] >> 8) != token) {
      place = place_after(place);
    }
    return place;
  }

  // -1 at a free place.
  DG_FN int number_at(int place) const { return static_cast<int>(places[place] & 255) - 1; }
};

}  // namespace dg
