// Adds responses that this drafter did not generate to the history. Block 0 keeps the records, and
// the others share the table's sets.
#include "drafting/commit/remember.cuh"

namespace dg {

struct RememberArgs {
  HistoryTable history;
  HistoryLog log;  // Null for tokens that are not to be logged.
  const int32_t* texts;
  const Span* spans;
  int64_t* reached;  // [1] or null. Gets `first_row`, which shows that earlier launches ended.
  int32_t first_row;
  int32_t rows;
  int32_t order_zero_tokens;
};

struct RememberBlock {
  static constexpr bool kSpreadOverThreads = false;
  RememberShared shared;
};

template <class Block>
DG_FN void remember(const Block& block, const RememberArgs& args, RememberBlock& memory) {
  const Responses responses = {args.texts, args.spans + args.first_row, args.rows};
  if (block.index() > 0) {
    return remember_tokens(block, args.history, responses, block.index() - 1, block.count() - 1,
                           args.order_zero_tokens, memory.shared);
  }
  if (args.reached) block.once([&] { *args.reached = args.first_row; });
  if (args.log.entries) log_tokens(block, args.log, responses, memory.shared);
}

}  // namespace dg

DG_KERNEL(remember, RememberArgs, RememberBlock, 256)
