// Applies token bitmasks in place, on the host.
#include "ffi.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace dg {

struct BitmaskArgs {
  void* logits;
  int64_t logits_stride;
  int64_t width;
  int32_t size;  // of a logit, in bytes
  int32_t fill;  // the bits of -inf
  const uint32_t* bitmask;
  int64_t bitmask_stride;
  int64_t words;
  int64_t rows;
  Indices indices;
};

namespace {

// Below this many logits, waking another thread costs more than it saves.
constexpr int64_t kParallelLogits = 1 << 19;

// Fills those of 32 logits whose bit is set.
template <class Bits>
inline void fill_word(Bits* logits, uint32_t banned, Bits fill) {
#if defined(__AVX512BW__)
  // A blend and a whole store: masked stores are slow on some processors.
  for (int first = 0; first < 32; first += 64 / sizeof(Bits)) {
    const __m512i old = _mm512_loadu_si512(logits + first);
    _mm512_storeu_si512(logits + first,
                        sizeof(Bits) == 4 ? _mm512_mask_set1_epi32(old, banned >> first, fill)
                                          : _mm512_mask_set1_epi16(old, banned, fill));
  }
#else
#if defined(__AVX2__)
  constexpr int kBytes = 32;
#else
  constexpr int kBytes = 16;
#endif
  constexpr int kCount = kBytes / sizeof(Bits);
  typedef Bits Vector __attribute__((vector_size(kBytes)));
  Vector lane_bits;
  for (int lane = 0; lane < kCount; ++lane) lane_bits[lane] = Bits(1u << lane);
  for (int first = 0; first < 32; first += kCount) {
    Vector values;
    memcpy(&values, logits + first, kBytes);
    values = (lane_bits & Bits(banned >> first)) != 0 ? fill - Vector{} : values;
    memcpy(logits + first, &values, kBytes);
  }
#endif
}

template <class Bits>
void mask_row(const BitmaskArgs& args, int64_t row) {
  Bits* logits = static_cast<Bits*>(args.logits) + row * args.logits_stride;
  const uint32_t* mask = args.bitmask + row * args.bitmask_stride;
  const Bits fill = Bits(args.fill);
  const int64_t width = args.width, covered = lesser(width, 32 * args.words);
  int64_t word = 0;
  // Skips by eight words, which a branch predictor can follow where it cannot follow single ones.
  for (; word + 8 <= covered / 32; word += 8) {
    uint64_t pairs[4];
    memcpy(pairs, mask + word, sizeof pairs);
    if (!~(pairs[0] & pairs[1] & pairs[2] & pairs[3])) continue;
    for (int64_t i = word; i < word + 8; ++i) fill_word(logits + 32 * i, ~mask[i], fill);
  }
  for (int64_t id = 32 * word; id < covered; ++id) {
    logits[id] = mask[id / 32] >> id % 32 & 1 ? logits[id] : fill;
  }
  for (int64_t id = covered; id < width; ++id) logits[id] = fill;
}

}  // namespace

void apply_bitmask(const BitmaskArgs& args, int64_t count) {
#pragma omp parallel for if (count > 1 && count * args.width >= kParallelLogits)
  for (int64_t place = 0; place < count; ++place) {
    const int64_t row = args.indices.data ? at(args.indices, place) : place;
    if (row < 0 || row >= args.rows) continue;
    args.size == 4 ? mask_row<uint32_t>(args, row) : mask_row<uint16_t>(args, row);
  }
}

}  // namespace dg

DG_HOST_KERNEL(apply_bitmask, BitmaskArgs)
