// The emulator's process. It reads launches on stdin and answers on stdout; see process.py.
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime.h"

namespace {

using emulator::Region;

// What torch guarantees on the CPU. A region keeps its offset from such a boundary.
constexpr size_t kAlignment = 64;
constexpr size_t kGpuAlignment = 512;

// Not through libc, whose interceptors would take the sanitizer through every byte.
void transfer(long call, int file, void* data, size_t size) {
  for (char* next = static_cast<char*>(data); size;) {
    const long moved = syscall(call, file, next, size);
    if (moved <= 0) _exit(0);
    next += moved;
    size -= moved;
  }
}

int64_t read_number() {
  int64_t number;
  transfer(SYS_read, STDIN_FILENO, &number, sizeof number);
  return number;
}

size_t skew_of(uintptr_t address) { return address % kAlignment; }

Region read_region() {
  const size_t skew = skew_of(read_number()), size = read_number();
  void* allocation;
  if (posix_memalign(&allocation, kGpuAlignment, skew + size)) emulator::fail("out of memory");
#if !defined(EMULATE_THREAD)
  __asan_poison_memory_region(allocation, skew);
#endif
  const Region region = {static_cast<char*>(allocation) + skew, size};
  transfer(SYS_read, STDIN_FILENO, region.data, size);
  return region;
}

// A pointer stored in a region, to be swapped for one that is valid in this process.
struct Relocation {
  char** where;
  char* value;
};

void swap_pointers(std::vector<Relocation>& relocations) {
  for (auto& [where, value] : relocations) std::swap(*where, value);
}

void serve_launch() {
  const emulator::Kernel& kernel = emulator::kKernels[read_number()];
  const int blocks = read_number();
  std::vector<Region> regions(read_number());
  for (Region& region : regions) region = read_region();
  const auto read_place = [&] {
    char* data = regions[read_number()].data;
    return data + read_number();
  };
  std::vector<Relocation> relocations(read_number());
  for (Relocation& relocation : relocations) {
    relocation = {reinterpret_cast<char**>(read_place()), read_place()};
  }

  swap_pointers(relocations);
  // Region 0 holds the arguments, which a GPU keeps in constant memory.
  emulator::begin_trace({regions.begin() + 1, regions.end()});
  emulator::run_grid(kernel, regions[0].data, blocks);
  emulator::Counts counts = emulator::end_trace();
  swap_pointers(relocations);

  transfer(SYS_write, STDOUT_FILENO, &counts, sizeof counts);
  for (const auto [data, size] : regions) {
    transfer(SYS_write, STDOUT_FILENO, data, size);
    free(data - skew_of(reinterpret_cast<uintptr_t>(data)));
  }
}

}  // namespace

int main() {
  for (;;) serve_launch();
}
