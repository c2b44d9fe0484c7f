// Watches global memory, in the ThreadSanitizer build: the linker sends its hooks through here.
//
// It counts traffic, and finds races between blocks, which ThreadSanitizer cannot see because all
// blocks use the same fibers.
#include <sys/mman.h>

#include <algorithm>

#include "runtime.h"

namespace emulator {
namespace {

constexpr size_t kSectorBytes = 32, kLineBytes = 128;

enum Access : uint32_t { kRead, kWrite, kAtomic };
constexpr const char* kVerbs[] = {"reads", "writes", "atomically changes"};

// Per kind of access, who made it: nobody (0), one block (its index + 1), or several.
struct ByteUse {
  uint32_t by[3];
};
constexpr uint32_t kSeveral = ~0u;

// A cache line, as the current block has used it.
struct LineUse {
  uint32_t block, sectors, arrives_after;
};

struct Shadow {
  uintptr_t start, size;
  ByteUse* bytes;
  LineUse* lines;
};

// The longest series of loads that leads up to a thread's present state.
struct Chain {
  uint32_t loads, misses;
};

std::vector<Shadow> shadows;
Chain chains[kMaxThreads];
Counts counts;
int64_t block_barriers;

size_t line_count(size_t size) { return size / kLineBytes + 2; }

// Zeroed pages that cost nothing until they are touched.
template <class T>
T* map_zeros(size_t count) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return static_cast<T*>(mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, flags, -1, 0));
}

void check_other_blocks(ByteUse& use, Access access, uint32_t self) {
  for (const Access other : {kRead, kWrite, kAtomic}) {
    if (use.by[other] && use.by[other] != self && (other != access || access == kWrite)) {
      fail("race between blocks: another block %s what thread %u of block %u %s here",
           kVerbs[other], thread_index(), block_index(), kVerbs[access]);
    }
  }
  use.by[access] = use.by[access] && use.by[access] != self ? kSeveral : self;
}

void count_access(LineUse& line, uintptr_t address, size_t size, Access access, uint32_t self) {
  if (line.block != self) line = {self, 0, ~0u};
  const uint32_t sector = 1u << address % kLineBytes / kSectorBytes;
  if (!(line.sectors & sector)) counts.sector_bytes += kSectorBytes;
  line.sectors |= sector;
  if (access == kAtomic) ++counts.atomics;
  if (access == kWrite) counts.bytes_written += size;
  if (access != kRead) return;
  counts.bytes_read += size;
  Chain& chain = chains[thread_index()];
  ++chain.loads;
  line.arrives_after = std::min(line.arrives_after, chain.misses + 1);
  chain.misses = std::max(chain.misses, line.arrives_after);
}

void note(const void* pointer, size_t size, Access access) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  const auto after = std::partition_point(shadows.begin(), shadows.end(),
                                          [&](const Shadow& s) { return s.start <= address; });
  if (after == shadows.begin()) return;
  const Shadow& shadow = after[-1];
  const uintptr_t offset = address - shadow.start;
  if (offset + size > shadow.size) return;
  const uint32_t self = block_index() + 1;
  for (size_t i = 0; i < size; ++i) check_other_blocks(shadow.bytes[offset + i], access, self);
  LineUse& line = shadow.lines[address / kLineBytes - shadow.start / kLineBytes];
  count_access(line, address, size, access, self);
}

}  // namespace

void note_atomic(const void* address, size_t size) { note(address, size, kAtomic); }

void begin_trace(const std::vector<Region>& regions) {
  counts = {};
  for (const auto [data, size] : regions) {
    shadows.push_back({reinterpret_cast<uintptr_t>(data), size, map_zeros<ByteUse>(size + 1),
                       map_zeros<LineUse>(line_count(size))});
  }
  std::sort(shadows.begin(), shadows.end(), [](auto& a, auto& b) { return a.start < b.start; });
}

void trace_block() {
  block_barriers = 0;
  for (Chain& chain : chains) chain = {};
}

void trace_meeting(int first_thread, int threads, bool is_barrier) {
  Chain longest = {};
  for (int i = first_thread; i < first_thread + threads; ++i) {
    longest = {std::max(longest.loads, chains[i].loads), std::max(longest.misses, chains[i].misses)};
  }
  std::fill_n(chains + first_thread, threads, longest);
  counts.barriers = std::max(counts.barriers, block_barriers += is_barrier);
  counts.load_chain = std::max<int64_t>(counts.load_chain, longest.loads);
  counts.miss_chain = std::max<int64_t>(counts.miss_chain, longest.misses);
}

Counts end_trace() {
  for (const Shadow& shadow : shadows) {
    munmap(shadow.bytes, (shadow.size + 1) * sizeof(ByteUse));
    munmap(shadow.lines, line_count(shadow.size) * sizeof(LineUse));
  }
  shadows.clear();
  return counts;
}

}  // namespace emulator

#if defined(EMULATE_THREAD)
// The real hook comes last, as a tail call, so that reports name the kernel's line and not this.
#define HOOK(name, access, size)                                   \
  extern "C" void __real___tsan_##name(void*, size_t);             \
  extern "C" void __wrap___tsan_##name(void* address, size_t n) {  \
    emulator::note(address, size, emulator::access);               \
    __real___tsan_##name(address, n);                              \
  }
#define HOOKS(suffix, size) HOOK(read##suffix, kRead, size) HOOK(write##suffix, kWrite, size)

// Mirrored in build.py.
HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 16)
HOOKS(_range, n)
#endif
