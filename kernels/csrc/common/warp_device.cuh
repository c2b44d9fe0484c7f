// What a thread and a warp can do on a GPU, and on the emulator, which supplies the built-ins.
#pragma once

#include "common/bit_planes.cuh"
#include "common/numbering.cuh"
#include "common/team.cuh"

namespace dg {

constexpr int kLanes = 32;
constexpr uint32_t kAllLanes = 0xffffffffu;

DG_FN int popcount(uint32_t bits) { return __popc(bits); }
DG_FN int leading_zeros(uint32_t bits) { return __clz(static_cast<int>(bits)); }
DG_FN int lowest_bit(uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }
DG_FN uint32_t float_bits(float value) { return __float_as_uint(value); }
DG_FN float bits_float(uint32_t bits) { return __uint_as_float(bits); }

DG_FN void prefetch(const void* address) {
#if defined(__CUDACC_RTC__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

// Read afresh each time. Otherwise every address made from it is hoisted out of a kernel's main
// loop, and keeps a register throughout.
DG_FN uint32_t thread_index() {
#if defined(__CUDACC_RTC__)
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
#else
  return threadIdx.x;
#endif
}

// The shuffle shows the compiler that all lanes hold the same value, which saves registers. All
// lanes must call.
DG_FN int warp_index() { return __shfl_sync(kAllLanes, thread_index() / kLanes, 0); }

// Atomics among the threads of one block. Integers only: their order cannot change the result.
DG_FN int32_t block_add(int32_t* address, int32_t value) { return atomicAdd(address, value); }
DG_FN uint32_t block_add(uint32_t* address, uint32_t value) { return atomicAdd(address, value); }
DG_FN void block_or(uint32_t* address, uint32_t value) { atomicOr(address, value); }
DG_FN void block_max(uint32_t* address, uint32_t value) { atomicMax(address, value); }

// Atomics among blocks. They are plain writes on the host, where such kernels use one thread.
DG_FN void grid_or(uint32_t* address, uint32_t value) { atomicOr(address, value); }
DG_FN void grid_max(uint32_t* address, uint32_t value) { atomicMax(address, value); }
DG_FN void grid_add(int32_t* address, int32_t value) { atomicAdd(address, value); }
DG_FN int64_t grid_add(int64_t* address, int64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(address),
                   static_cast<unsigned long long>(value));
}
DG_FN uint32_t grid_compare_swap(uint32_t* address, uint32_t expected, uint32_t value) {
  return atomicCAS(address, expected, value);
}

// Bit i is set where a[i] == b[i], for i < 16. One thread does it all.
template <class T>
DG_FN uint32_t equal_pairs16(const T* a, const T* b) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) bits |= static_cast<uint32_t>(a[i] == b[i]) << i;
  return bits;
}

// Bit i is set where values[i] == value, for i < 16. `values` is aligned to 16 bytes.
DG_FN uint32_t equal_bits16(const int32_t* values, int32_t value) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 16; i += 4) bits |= Quad::at(values + i).equal_bits(value) << i;
  return bits;
}

// How to hold a struct that is read from memory. NVRTC loads a copy sixteen bytes at a time, and
// through a reference only four. A CPU stalls on reading a copy back in wider pieces.
template <class T>
using Loaded = const T;

// A value in each lane. Lane i may read only [i].
template <int kCount>
struct PerLane {
  uint32_t own;
  DG_FN uint32_t operator[](int) const { return own; }
};

// common/team.cuh documents each call.
struct LaneTeam {
  int lane;   // In the warp.
  int lanes;  // A power of two.
  bool is_spare;

  DG_FN int size() const { return lanes; }
  DG_FN int member() const { return lane & (lanes - 1); }
  DG_FN bool writes() const { return !is_spare && member() == 0; }
  DG_FN bool any_team(bool has_work) const {
    return lanes == kLanes ? has_work : __ballot_sync(kAllLanes, has_work);
  }

  DG_FN int leading(bool passes) const {
    const uint32_t failed = __ballot_sync(kAllLanes, !passes) >> first_lane();
    return lesser<uint32_t>(lowest_bit(failed), lanes);
  }

  DG_FN uint32_t take(uint32_t value, int from) const {
    return __shfl_sync(kAllLanes, value, first_lane() + from);
  }

  DG_FN uint32_t sum(uint32_t value) const {
    for (int gap = 1; gap < lanes; gap *= 2) value += __shfl_xor_sync(kAllLanes, value, gap);
    return value;
  }

 private:
  DG_FN int first_lane() const { return lane & -lanes; }
};

// Code outside a callback runs in all 32 lanes. Only `sync` and `number` order memory accesses.
struct Warp {
  static constexpr bool kIsSerial = false;
  uint32_t own_lane = thread_index() % kLanes;

  DG_FN int lane() const { return own_lane; }
  DG_FN void sync() const { __syncwarp(); }

  template <class Body>
  DG_FN void once(Body body) const {
    if (lane() == 0) body();
  }

  // Give kMost where the count has a small bound: there is then no loop, and the turns overlap.
  template <int kMost = 0, class Body>
  DG_FN void for_each(int count, Body body) const {
    if constexpr (kMost) {
#pragma unroll
      for (int first = 0; first < kMost; first += kLanes) {
        if (first + lane() < count) body(first + lane());
      }
    } else {
#pragma unroll 1
      for (int i = lane(); i < count; i += kLanes) body(i);
    }
  }

  // Calls use(i, values[index(i)]), with several loads in flight in each lane.
  template <class T, class Index, class Use>
  DG_FN void for_each_gathered(int count, const T* values, Index index, Use use) const {
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (int first = lane(); first < count; first += kInFlight * kLanes) {
      T loaded[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        loaded[k] = values[index(lesser(first + k * kLanes, count - 1))];
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (first + k * kLanes < count) use(first + k * kLanes, loaded[k]);
      }
    }
  }

  // Calls body() in the lane that `for_each` gives item i. What that lane alone reads and writes
  // needs no barrier.
  template <class Body>
  DG_FN void in_lane_of(int i, Body body) const {
    if (lane() == i % kLanes) body();
  }

  // Calls body(team, i) for 1 <= count <= 32 items, with the lanes shared out among them. Teams
  // that are left over repeat the last item.
  template <class Body>
  DG_FN void for_each_team(int count, Body body) const {
    const int halvings = 32 - leading_zeros(count - 1), i = (lane() << halvings) / kLanes;
    body(LaneTeam{lane(), kLanes >> halvings, i >= count}, lesser(i, count - 1));
  }

  // Calls body(i) for each set bit i.
  template <class Body>
  DG_FN void for_each_bit(uint32_t bits, Body body) const {
    if (bits >> lane() & 1) body(lane());
  }

  // Bit i is test(i), for i < count <= 32.
  template <class Test>
  DG_FN uint32_t ballot(int count, Test test) const {
    return __ballot_sync(kAllLanes, lane() < count && test(lane()));
  }

  // Keeps value(i) in lane i, for i < kCount.
  template <int kCount, class Value>
  DG_FN PerLane<kCount> map(Value value) const {
    return {lane() < kCount ? static_cast<uint32_t>(value(lane())) : 0};
  }

  // Lane i gets the value of lane i - 1, and lane 0 keeps its own.
  template <int kCount>
  DG_FN PerLane<kCount> shift_up(PerLane<kCount> values) const {
    return {__shfl_up_sync(kAllLanes, values.own, 1)};
  }

  // Lane i gets the sum of lanes 0 to i.
  template <int kCount>
  DG_FN PerLane<kCount> running_sum(PerLane<kCount> values) const {
#pragma unroll
    for (int step = 1; step < kCount; step *= 2) {
      const uint32_t below = __shfl_up_sync(kAllLanes, values.own, step);
      if (lane() >= step) values.own += below;
    }
    return values;
  }

  template <int kMost = 0, class Value>
  DG_FN uint32_t sum(int count, Value value) const {
    uint32_t total = 0;
    for_each<kMost>(count, [&](int i) { total += value(i); });
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
    for (int step = 1; step < kLanes; step *= 2) total += __shfl_xor_sync(kAllLanes, total, step);
    return total;
#else
    return __reduce_add_sync(kAllLanes, total);
#endif
  }

  // The sum of value(i) over the set bits i.
  template <class Value>
  DG_FN uint32_t sum_over(uint32_t bits, Value value) const {
    return sum<kLanes>(kLanes, [&](int i) -> uint32_t { return bits >> i & 1 ? value(i) : 0; });
  }

  template <int kMost = 0, class Value>
  DG_FN uint32_t max(int count, Value value) const {
    uint32_t most = 0;
    for_each<kMost>(count, [&](int i) { most = greater<uint32_t>(most, value(i)); });
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
    for (int step = 1; step < kLanes; step *= 2) {
      most = greater(most, __shfl_xor_sync(kAllLanes, most, step));
    }
    return most;
#else
    return __reduce_max_sync(kAllLanes, most);
#endif
  }

  // For each set bit i, takes item = offer(i), and calls use(number, item) with the number of
  // item.token. New tokens are numbered in the order of i while there is room; -1 is no token.
  template <class Offer, class Use>
  DG_FN void number(Numbering& numbering, uint32_t bits, Offer offer, Use use) const {
    if (!bits) return;
    decltype(offer(0)) item = {-1};
    if (bits >> lane() & 1) item = offer(lane());
    const int known = numbering.count;
    int place = item.token < 0 ? 0 : numbering.place_of(item.token);
    int number = item.token < 0 ? Numbering::kCapacity : numbering.number_at(place);
    const bool is_new = number < 0;
    const int first = lowest_bit(__match_any_sync(kAllLanes, is_new ? item.token : -1));
    const uint32_t firsts = __ballot_sync(kAllLanes, is_new && first == lane());
    if (is_new) number = known + popcount(firsts & ((1u << first) - 1));
    sync();
    if (firsts >> lane() & 1 && number < Numbering::kCapacity) {
      numbering.tokens[number] = item.token;
      while (atomicCAS(&numbering.places[place], 0u, Numbering::entry(item.token, number))) {
        place = Numbering::place_after(place);
      }
    }
    once([&] { numbering.count = lesser(known + popcount(firsts), int{Numbering::kCapacity}); });
    if (number < Numbering::kCapacity) use(number, item);
    sync();
  }
};

}  // namespace dg
