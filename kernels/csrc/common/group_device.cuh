// What a block can do on a GPU, and on the emulator, which supplies the built-ins.
#pragma once

#include "common/warp_device.cuh"

namespace dg {

// Lets each warp hand one value to the others.
struct Exchange {
  uint64_t values[kLanes];
};

template <int kThreads>
struct BlockOf {
  static_assert(kThreads % kLanes == 0, "whole warps only");
  static constexpr int kWarps = kThreads / kLanes;
  Exchange& exchange;

  DG_FN int index() const { return blockIdx.x; }
  DG_FN int count() const { return gridDim.x; }
  DG_FN void sync() const { __syncthreads(); }

  template <class Body>
  DG_FN void once(Body body) const {
    if (thread_index() == 0) body();
  }

  template <class Body>
  DG_FN void for_each(int count, Body body) const {
    // Most loops take one turn, so unrolling them would only cost registers.
#pragma unroll 1
    for (int i = thread_index(); i < count; i += kThreads) body(i);
  }

  // Calls body(warp, i). Item i goes to warp i, and round again.
  template <class Body>
  DG_FN void for_each_warp(int count, Body body) const {
#pragma unroll 1
    for (int i = warp_index(); i < count; i += kWarps) body(Warp{}, i);
  }

  // Takes each of kCount items through the stages, as stage(warp, i). A stage may read what the
  // earlier ones wrote for any item up to i. A GPU has a barrier after each stage; a CPU finishes
  // one item at a time.
  template <int kCount, class... Stages>
  DG_FN void in_stages(Stages... stages) const {
    static_assert(2 * kCount <= kWarps, "an item may need two warps");
    ((run_stage<kCount>(warp_index(), stages), sync()), ...);
  }

  // Calls body(i, values[i]), for i < count. Loads are 16 bytes wide, and four are in flight.
  template <class Body>
  DG_FN void for_each_value(const int32_t* values, int count, Body body) const {
    const Quads quads(values, count);
#pragma unroll 1
    for (int first = thread_index(); first < quads.count; first += kQuadsATurn) {
      Quad loaded[kInFlight];
      quads.load(first, loaded);
#pragma unroll
      for (int k = 0; k < kInFlight && first + k * kThreads < quads.count; ++k) {
        const int i = quads.head + 4 * (first + k * kThreads);
#pragma unroll
        for (int j = 0; j < 4; ++j) body(i + j, static_cast<int32_t>(loaded[k].words[j]));
      }
    }
    for_each(quads.odd_values,
             [&](int i) { body(quads.odd_value(i), values[quads.odd_value(i)]); });
  }

  // Calls body(i) where values[i] == value, for i < count, from the end backwards. A thread's i
  // are always the same four modulo 128. The exception to both is the unaligned values at the two
  // ends, which come last.
  template <class Body>
  DG_FN void for_each_equal(const int32_t* values, int count, int32_t value, Body body) const {
    const Quads quads(values, count);
    const int last_turn = (quads.count + kQuadsATurn - 1) / kQuadsATurn - 1;
    // Turn -1 takes the odd values, so that the body's code is there only once.
#pragma unroll 1
    for (int turn = last_turn; turn >= -1; --turn) {
      const int own = thread_index(), first = own + turn * kQuadsATurn;
      const int start = turn < 0 ? quads.odd_value(own) : quads.head + 4 * first;
      uint32_t found = 0;
      if (turn < 0) {
        found = own < quads.odd_values && values[start] == value;
      } else {
        if (turn >= 2) prefetch(quads.data + (turn - 2) * kQuadsATurn + own * kInFlight);
        Quad loaded[kInFlight];
        quads.load(first, loaded);
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (first + k * kThreads < quads.count) found |= loaded[k].equal_bits(value) << 4 * k;
        }
      }
      while (found) {
        const uint32_t bit = 31 - leading_zeros(found);
        found ^= 1u << bit;
        body(start + static_cast<int>(bit / 4 * 4 * kThreads + bit % 4));
      }
    }
  }

  // The calls below are barriers, and give every thread the result.

  template <class Test>
  DG_FN bool any(int count, Test test) const {
    int found = 0;
    for_each(count, [&](int i) { found |= test(i); });
    return __syncthreads_or(found) != 0;
  }

  template <class Value>
  DG_FN uint64_t max(int count, Value value) const {
    return reduce(count, value, [](uint64_t a, uint64_t b) { return greater(a, b); });
  }

  template <class Value>
  DG_FN uint64_t sum(int count, Value value) const {
    return reduce(count, value, [](uint64_t a, uint64_t b) { return a + b; });
  }

  // Calls visit(i, value(0) + ... + value(i - 1)), and returns the sum of all values.
  template <class Value, class Visit>
  DG_FN uint64_t scan(int count, Value value, Visit visit) const {
    const int lane = thread_index() % kLanes, warp = thread_index() / kLanes;
    uint64_t total = 0;
    for (int first = 0; first < count; first += kThreads) {
      const int i = first + thread_index();
      const uint64_t own = i < count ? value(i) : 0;
      uint64_t through = own;
      for (int step = 1; step < kLanes; step *= 2) {
        const uint64_t below = __shfl_up_sync(kAllLanes, through, step);
        if (lane >= step) through += below;
      }
      if (lane == kLanes - 1) exchange.values[warp] = through;
      sync();
      uint64_t before = total + through - own;
      for (int other = 0; other < kWarps; ++other) {
        if (other < warp) before += exchange.values[other];
        total += exchange.values[other];
      }
      if (i < count) visit(i, before);
      sync();
    }
    return total;
  }

 private:
  static constexpr int kInFlight = 4, kQuadsATurn = kInFlight * kThreads;

  template <int kCount, class Stage>
  static DG_FN void run_stage(int warp, Stage stage) {
    if (warp < kCount) stage(Warp{}, warp);
  }

  template <int kCount, class First, class Second>
  static DG_FN void run_stage(int warp, SideBySide<First, Second> stage) {
    run_stage<kCount>(warp, stage.second);
    if (warp >= kCount) run_stage<kCount>(warp - kCount, stage.first);
  }

  // An array as quads of 16 aligned bytes, and the odd values before and after them.
  struct Quads {
    int head, count, odd_values;
    const Quad* data;

    DG_FN Quads(const int32_t* values, int size) {
      head = lesser(static_cast<int>(-reinterpret_cast<uint64_t>(values) % 16 / 4), size);
      count = (size - head) / 4, odd_values = size - 4 * count;
      data = reinterpret_cast<const Quad*>(values + head);
    }

    DG_FN int odd_value(int i) const { return i < head ? i : i + 4 * count; }

    // Quads that lie kThreads apart. Beyond the end, the last one stands in.
    DG_FN void load(int first, Quad* loaded) const {
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) loaded[k] = data[lesser(first + k * kThreads, count - 1)];
    }
  };

  template <class Value, class Combine>
  DG_FN uint64_t reduce(int count, Value value, Combine combine) const {
    uint64_t result = 0;
    for_each(count, [&](int i) { result = combine(result, value(i)); });
    for (int step = kLanes / 2; step > 0; step /= 2) {
      result = combine(result, __shfl_xor_sync(kAllLanes, result, step));
    }
    if (thread_index() % kLanes == 0) exchange.values[thread_index() / kLanes] = result;
    sync();
    result = 0;
    for (int warp = 0; warp < kWarps; ++warp) result = combine(result, exchange.values[warp]);
    sync();
    return result;
  }
};

}  // namespace dg

// The bounds allow 128 registers a thread, so that two blocks of 256 fit a multiprocessor.
// Exports `template <class Block> void dg::name(const Block&, const Args&, Shared&)`.
#define DG_KERNEL(name, Args, Shared, threads)                         \
  extern "C" __global__ void __launch_bounds__(threads, 512 / threads) \
      name(const __grid_constant__ dg::Args args) {                    \
    __shared__ dg::Shared shared;                                      \
    __shared__ dg::Exchange exchange;                                  \
    dg::name(dg::BlockOf<threads>{exchange}, args, shared);            \
  }

// How many blocks of about 100 KB fit a multiprocessor. They must share its registers too.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
#define DG_LARGE_BLOCKS 2
#else
#define DG_LARGE_BLOCKS 1
#endif

// As DG_KERNEL, for a `Shared` beyond the 48 KB that a kernel may declare. The launcher reads
// `bytes`.
#if defined(DG_EMULATOR)
#define DG_LARGE_KERNEL(name, Args, Shared, threads, bytes) DG_KERNEL(name, Args, Shared, threads)
#else
#define DG_LARGE_KERNEL(name, Args, Shared, threads, bytes)                                  \
  static_assert(sizeof(dg::Shared) <= (bytes), "the launch gives too little shared memory"); \
  extern "C" __global__ void __launch_bounds__(threads, DG_LARGE_BLOCKS)                     \
      name(const __grid_constant__ dg::Args args) {                                          \
    extern __shared__ __align__(32) int4 memory[];                                           \
    __shared__ dg::Exchange exchange;                                                        \
    dg::name(dg::BlockOf<threads>{exchange}, args, *reinterpret_cast<dg::Shared*>(memory));  \
  }
#endif
