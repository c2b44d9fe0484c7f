// Types and constants that every kernel shares, in every build.
#pragma once

#if defined(__CUDACC_RTC__)
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#define DG_FN __device__ __forceinline__
#define DG_VECTOR_LOOP _Pragma("unroll")
#ifndef offsetof
#define offsetof(type, member) static_cast<uint64_t>(__INTADDR__(&((type*)0)->member))
#endif
#else
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#define DG_FN inline
// For a short loop whose turns are independent. g++ would unroll it first, and then fail to
// vectorise it.
#define DG_VECTOR_LOOP _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

namespace dg {

constexpr int kMaxNodes = 64;
constexpr int kTokenBits = 20;
constexpr int kMaxCorpora = 256;
constexpr int kMaxRequests = 8192;

// kernels/status.py says what each means.
enum Status : int32_t {
  kRunning = 0,
  kStopped = 1,
  kLength = 2,
  kBadLogits = 3,
  kGrammarFailed = 4,
  kSkipped = 5,
  kBadSlot = 6,
  kBadTree = 7,
  kContextFull = 8,
};

// A caller's int32 or int64 vector or matrix, read in place.
struct Indices {
  const void* data;
  int64_t row_stride;
  int64_t column_stride;
  int64_t wide;
};

DG_FN int64_t at(const Indices& indices, int64_t row, int64_t column = 0) {
  const int64_t offset = row * indices.row_stride + column * indices.column_stride;
  return indices.wide ? static_cast<const int64_t*>(indices.data)[offset]
                      : static_cast<const int32_t*>(indices.data)[offset];
}

// Four words on a boundary of 16 bytes, which a GPU moves with one instruction.
struct alignas(16) Quad {
  uint32_t words[4];

  static DG_FN Quad at(const void* address) { return *static_cast<const Quad*>(address); }
  DG_FN void store(void* address) const { *static_cast<Quad*>(address) = *this; }

  // Bit i is set where words[i] == value.
  DG_FN uint32_t equal_bits(uint32_t value) const {
    return (words[0] == value) | (words[1] == value) << 1 | (words[2] == value) << 2 |
           (words[3] == value) << 3;
  }
};

// Two jobs of which neither reads what the other writes, so that a GPU may give each a warp.
template <class First, class Second>
struct SideBySide {
  First first;
  Second second;

  template <class... Args>
  DG_FN void operator()(const Args&... args) const {
    first(args...), second(args...);
  }
};

template <class First, class Second>
DG_FN SideBySide<First, Second> side_by_side(First first, Second second) {
  return {first, second};
}

template <class T>
DG_FN T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
DG_FN T greater(T a, T b) {
  return a < b ? b : a;
}

DG_FN int magnitude(int value) { return greater(value, -value); }

template <class T>
DG_FN T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

}  // namespace dg
