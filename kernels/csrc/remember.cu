// The last part of a commit: counts the new tokens in the history, and logs them for saving.
//
// Every block reads all the tokens, and updates only its own share of the sets, in the tokens'
// order. So the table comes out the same for any number of blocks and threads.
#include "context_source.cuh"
#include "history_source.cuh"

namespace dg {

struct RememberArgs {
  HistoryTable history;
  const int32_t* contexts;
  const int64_t* spans;
  int64_t* log;     // [log_capacity, 2]: serial << 32 | token, and salt. A ring.
  int64_t* logged;  // [1]: tokens ever logged.
  int64_t log_capacity;
  int32_t rows;
};

struct RememberShared {
  static constexpr bool kSpreadOverThreads = false;
  static constexpr int kRows = 256, kTokens = 256;
  HistoryKey keys[kTokens * kHistoryLevels];
  int32_t own[kTokens * kHistoryLevels];
  int32_t tokens[kTokens];
  int64_t firsts[kRows];
};

// All tokens of a namespace meet in its order-0 set, where they would queue. A sample will do.
constexpr int kOrderZeroTokens = 32;

// Takes `count` tokens, from the `first` of those in `spans`.
template <class Block>
DG_FN void remember_tokens(const Block& block, const RememberArgs& args, RememberShared& shared,
                           const Span* spans, int rows, int64_t first, int count, int64_t logged) {
  block.for_each(count, [&](int i) {
    int row = 0;
    for (int step = RememberShared::kRows / 2; step > 0; step /= 2) {
      if (row + step < rows && shared.firsts[row + step] <= first + i) row += step;
    }
    const Span span = spans[row];
    const Context context = {args.contexts + span.context, 0, 0};
    const int position = span.begin + static_cast<int>(first + i - shared.firsts[row]);
    shared.tokens[i] = context.tokens[position];
    for_each_history_key(
        args.history, span.salt, kHistoryLevels, [&](int back) { return context.before(position, back); },
        [&](int level, HistoryKey key) { shared.keys[i * kHistoryLevels + level] = key; });
    if (block.index() == 0) {
      int64_t* entry = args.log + 2 * ((logged + first + i) % args.log_capacity);
      entry[0] = static_cast<int64_t>(span.serial) << 32 | shared.tokens[i];
      entry[1] = static_cast<int64_t>(span.salt);
    }
  });
  block.sync();

  const auto is_own = [&](int update) -> uint64_t {
    if (update % kHistoryLevels == 0 && update >= kOrderZeroTokens * kHistoryLevels) return 0;
    return static_cast<int>(shared.keys[update].set >> 8 & (block.count() - 1)) == block.index();
  };
  const uint64_t own = block.scan(count * kHistoryLevels, is_own, [&](int update, uint64_t rank) {
    if (is_own(update)) shared.own[rank] = update;
  });
  block.for_each_by_key(
      static_cast<int>(own), [&](int i) { return shared.keys[shared.own[i]].set; },
      [&](int i) {
        const int update = shared.own[i];
        count_in_history(args.history, shared.keys[update], shared.tokens[update / kHistoryLevels]);
      });
  block.sync();
}

// The number of blocks must be a power of two.
template <class Block>
DG_FN void remember(const Block& block, const RememberArgs& args, RememberShared& shared) {
  int64_t logged = block.index() == 0 ? *args.logged : 0;
  for (int first_row = 0; first_row < args.rows; first_row += RememberShared::kRows) {
    const Span* spans = reinterpret_cast<const Span*>(args.spans) + first_row;
    const int rows = lesser(args.rows - first_row, RememberShared::kRows);
    const int64_t total = block.scan(
        rows, [&](int row) -> uint64_t { return spans[row].salt ? spans[row].count : 0; },
        [&](int row, uint64_t first) { shared.firsts[row] = first; });
    for (int64_t first = 0; first < total; first += RememberShared::kTokens) {
      const int count = static_cast<int>(lesser<int64_t>(total - first, RememberShared::kTokens));
      remember_tokens(block, args, shared, spans, rows, first, count, logged);
    }
    logged += total;
  }
  if (block.index() == 0) block.once([&] { *args.logged = logged; });
}

}  // namespace dg

DG_KERNEL(remember, RememberArgs, RememberShared, 256)
