// A warp on a CPU is one thread running vectorisable loops. common/warp_device.cuh documents each
// call.
#pragma once

#include "common/bit_planes.cuh"
#include "common/host_registers.h"
#include "common/numbering.cuh"
#include "common/team.cuh"

namespace dg {

constexpr int kLanes = 32;
constexpr uint32_t kAllLanes = 0xffffffffu;

inline int popcount(uint32_t bits) { return __builtin_popcount(bits); }
inline int leading_zeros(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
inline int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
inline void prefetch(const void* address) { __builtin_prefetch(address); }

inline uint32_t float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float bits_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
inline T block_add(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

inline void block_or(uint32_t* address, uint32_t value) { *address |= value; }
inline void block_max(uint32_t* address, uint32_t value) { *address = greater(*address, value); }

inline void grid_or(uint32_t* address, uint32_t value) { block_or(address, value); }
inline void grid_max(uint32_t* address, uint32_t value) { block_max(address, value); }
inline void grid_add(int32_t* address, int32_t value) { *address += value; }
inline int64_t grid_add(int64_t* address, int64_t value) { return block_add(address, value); }

inline uint32_t grid_compare_swap(uint32_t* address, uint32_t expected, uint32_t value) {
  const uint32_t old = *address;
  if (old == expected) *address = value;
  return old;
}

template <class T>
inline uint32_t equal_pairs16(const T* a, const T* b) {
#if defined(__AVX2__)
  const auto load = [](const T* from) { return _mm256_loadu_si256((const __m256i*)from); };
  if constexpr (sizeof(T) == 2) {
    const __m256i equal = _mm256_cmpeq_epi16(load(a), load(b));
    return _mm_movemask_epi8(
        _mm_packs_epi16(_mm256_castsi256_si128(equal), _mm256_extracti128_si256(equal, 1)));
  } else {
    const auto half = [&](int i) -> uint32_t {
      return _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(load(a + i), load(b + i))));
    };
    return half(0) | half(8) << 8;
  }
#else
  uint32_t bits = 0;
  for (int i = 0; i < 16; ++i) bits |= static_cast<uint32_t>(a[i] == b[i]) << i;
  return bits;
#endif
}

inline uint32_t equal_bits16(const int32_t* values, int32_t value) {
  int32_t copies[16];
  for (int32_t& copy : copies) copy = value;
  return equal_pairs16(values, copies);
}

template <class T>
using Loaded = const T&;

template <int kCount>
struct PerLane {
  uint32_t values[kCount];
  uint32_t operator[](int i) const { return values[i]; }
};

struct Warp {
  static constexpr bool kIsSerial = true;

  void sync() const {}

  template <class Body>
  void once(Body body) const {
    body();
  }

  template <int kMost = 0, class Body>
  void for_each(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class T, class Index, class Use>
  void for_each_gathered(int count, const T* values, Index index, Use use) const {
    for (int i = 0; i < count; ++i) use(i, values[index(i)]);
  }

  template <class Body>
  void in_lane_of(int, Body body) const {
    body();
  }

  template <class Body>
  void for_each_team(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(LoneThread{}, i);
  }

  template <class Body>
  void for_each_bit(uint32_t bits, Body body) const {
    for (; bits; bits &= bits - 1) body(lowest_bit(bits));
  }

  template <class Test>
  uint32_t ballot(int count, Test test) const {
    uint32_t bits = 0;
    for (int i = 0; i < count; ++i) bits |= static_cast<uint32_t>(static_cast<bool>(test(i))) << i;
    return bits;
  }

  template <int kCount, class Value>
  PerLane<kCount> map(Value value) const {
    PerLane<kCount> result;
#pragma omp simd
    for (int i = 0; i < kCount; ++i) result.values[i] = value(i);
    return result;
  }

  template <int kCount>
  PerLane<kCount> shift_up(const PerLane<kCount>& lanes) const {
    PerLane<kCount> result = lanes;
    memcpy(result.values + 1, lanes.values, (kCount - 1) * sizeof(uint32_t));
    return result;
  }

  template <int kCount>
  PerLane<kCount> running_sum(PerLane<kCount> lanes) const {
    uint32_t total = 0;
    for (uint32_t& value : lanes.values) value = total += value;
    return lanes;
  }

  template <int kMost = 0, class Value>
  uint32_t sum(int count, Value value) const {
    uint32_t total = 0;
    for (int i = 0; i < count; ++i) total += value(i);
    return total;
  }

  template <class Value>
  uint32_t sum_over(uint32_t bits, Value value) const {
    uint32_t total = 0;
    for_each_bit(bits, [&](int i) { total += value(i); });
    return total;
  }

  template <int kMost = 0, class Value>
  uint32_t max(int count, Value value) const {
    uint32_t most = 0;
    for (int i = 0; i < count; ++i) most = greater<uint32_t>(most, value(i));
    return most;
  }

  template <class Offer, class Use>
  void number(Numbering& numbering, uint32_t bits, Offer offer, Use use) const {
    for_each_bit(bits, [&](int i) {
      const auto item = offer(i);
      if (item.token < 0) return;
      const int place = numbering.place_of(item.token);
      int number = numbering.number_at(place);
      if (number < 0) {
        if (numbering.count == Numbering::kCapacity) return;
        number = numbering.count++;
        numbering.tokens[number] = item.token;
        numbering.places[place] = Numbering::entry(item.token, number);
      }
      use(number, item);
    });
  }
};

}  // namespace dg
