// What the emulator's own parts share.
#pragma once

#include <vector>

#include "emulator.h"

namespace emulator {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;

// One allocation of global memory.
struct Region {
  char* data;
  size_t size;
};

// Mirrored in process.py. Barriers and the chains are those of the block that has most.
struct Counts {
  int64_t bytes_read, bytes_written, sector_bytes, atomics, barriers, load_chain, miss_chain;
};

// Ends the process with a message and the current thread's stack.
[[noreturn]] void fail(const char* format, ...);

// scheduler.cc
void run_grid(const Kernel& kernel, const void* args, int blocks);

// tracer.cc
void begin_trace(const std::vector<Region>& regions);
void trace_block();
void trace_meeting(int first_thread, int threads, bool is_barrier);
Counts end_trace();

}  // namespace emulator
