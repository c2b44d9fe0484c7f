// The layer on a CPU: a block is one thread running vectorisable loops.
// common/group_device.cuh documents each call.
#pragma once

#include <omp.h>

#include "common/ffi.h"
#include "common/warp_host.h"

namespace dg {

struct HostBlock {
  static constexpr int kWarps = 1;
  int block_index, block_count;

  int index() const { return block_index; }
  int count() const { return block_count; }
  void sync() const {}

  template <class Body>
  void once(Body body) const {
    body();
  }

  template <class Body>
  void for_each(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  void for_each_warp(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(Warp{}, i);
  }

  template <int kCount, class... Stages>
  void in_stages(Stages... stages) const {
    for (int i = 0; i < kCount; ++i) (stages(Warp{}, i), ...);
  }

  template <class Body>
  void for_each_value(const int32_t* values, int count, Body body) const {
    for (int i = 0; i < count; ++i) body(i, values[i]);
  }

  template <class Body>
  void for_each_equal(const int32_t* values, int count, int32_t value, Body body) const {
    for (; count > 0 && count % 32; --count) {
      if (values[count - 1] == value) body(count - 1);
    }
    for (int first = count - 32; first >= 0; first -= 32) {
      const uint32_t bits =
          equal_bits16(values + first, value) | equal_bits16(values + first + 16, value) << 16;
      Warp{}.for_each_bit(bits, [&](int i) { body(first + i); });
    }
  }

  template <class Test>
  bool any(int count, Test test) const {
    bool found = false;
    for (int i = 0; i < count; ++i) found |= test(i);
    return found;
  }

  template <class Value>
  uint64_t max(int count, Value value) const {
    uint64_t result = 0;
    for (int i = 0; i < count; ++i) result = greater<uint64_t>(result, value(i));
    return result;
  }

  template <class Value>
  uint64_t sum(int count, Value value) const {
    uint64_t result = 0;
    for (int i = 0; i < count; ++i) result += value(i);
    return result;
  }

  template <class Value, class Visit>
  uint64_t scan(int count, Value value, Visit visit) const {
    uint64_t total = 0;
    for (int i = 0; i < count; ++i) {
      const uint64_t own = value(i);
      visit(i, total);
      total += own;
    }
    return total;
  }
};

// Waking a sleeping thread can take as long as running this many blocks, above all in a VM.
constexpr int kBlocksWorthThreads = 32;

// Blocks are spread over torch's threads, unless the kernel says that they share writes.
template <class Shared, class Run>
void run_blocks(int blocks, Run run) {
  const auto run_block = [&](int index) __attribute__((flatten, noinline)) {
    Shared shared;
    run(HostBlock{index, blocks}, shared);
  };
  if (Shared::kSpreadOverThreads && blocks >= kBlocksWorthThreads && omp_get_max_threads() > 1) {
#pragma omp parallel for schedule(dynamic)
    for (int index = 0; index < blocks; ++index) run_block(index);
  } else {
    for (int index = 0; index < blocks; ++index) run_block(index);
  }
}

}  // namespace dg

#define DG_KERNEL(name, Args, Shared, threads)                                                \
  DG_EXPORT(                                                                                  \
      name, Args,                                                                             \
      dg::run_blocks<dg::Shared>(count, [&](const dg::HostBlock& block, dg::Shared& shared) { \
        dg::name(block, args, shared);                                                        \
      }))

#define DG_LARGE_KERNEL(name, Args, Shared, threads, bytes) DG_KERNEL(name, Args, Shared, threads)
