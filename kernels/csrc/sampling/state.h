// A slot's sampling state. kernels/sampling/state.py derives its view from this file.
#pragma once

#include "common/common.cuh"

namespace dg {

constexpr int kMaxStopTokens = 128;
constexpr int kMaxBiases = 1024;
constexpr int kMaxBadWordTokens = 4096;  // in all words of several tokens together
constexpr int kMaxBadWordLength = 64;

// A draw picks a block of this many ids, then a token in it. Seeded output depends on the value.
constexpr int kBlock = 128;
// Bounds the blocks that one lane of a Triton program looks after.
constexpr int kMaxSampledVocab = 1 << 19;
constexpr int kMaxBlocks = (1 << kTokenBits) / kBlock;

// So many draws fail once in 2^128 rows. The bound stops a hang if the logits change meanwhile.
constexpr int kMaxDraws = 128;

enum LogitKind : int32_t { kFloat32 = 0, kFloat16 = 1, kBfloat16 = 2 };

struct SampleSlot {
  int32_t status;  // kBadSlot while the slot is free
  int32_t length;  // tokens emitted
  int32_t min_tokens;
  int32_t max_tokens;
  int32_t top_k;     // 0 for none
  int32_t logprobs;  // -1 for none
  int32_t sampled_logprobs;
  int32_t constrained;
  int32_t adjusted;  // whether there is a penalty or a bias
  int32_t word_groups;
  uint64_t seed;
  float scale;  // log2(e) / temperature, or 0 for greedy
  float top_p;
  float min_p_gap;  // temperature * ln(min_p)
  float repetition;
  float damping;  // 1 / repetition
  float frequency;
  float presence;
  int32_t biased;                 // whether a mark can bias or ban its token
  int32_t stops[kMaxStopTokens];  // padded with -1
  float biases[kMaxBiases + 2];   // 0, then -inf, then those of logit_bias
  // The output's last tokens, newest first and padded with -1. Kept only if there are word groups.
  int32_t recent[kMaxBadWordLength];
  // Bad words that differ only in their last token form a group. With w for this array, group g
  // bans the tokens from w[w[2g + 1]] up to w[w[2g + 2]] once the output ends in those from
  // w[w[2g]] up to there, which stand newest first. The groups are sorted by the latter, and each
  // group's bans by id.
  int32_t bad_words[2 * kMaxBadWordTokens + 1];
};

// A mark is one token's word: two flags, a place in `biases`, and its count in the output.
constexpr int32_t kMarkPrompt = 1;
constexpr int32_t kMarkStop = 2;
constexpr int kMarkBiasShift = 2;
constexpr int kMarkCountShift = 13;
constexpr int32_t kMarkMaxCount = (1 << 18) - 1;

// What a node has in place of a row of the mask table.
constexpr int32_t kMissing = -1;
constexpr int32_t kFree = -2;

inline int64_t element_bytes(int32_t kind) { return kind == kFloat32 ? 4 : 2; }

}  // namespace dg
