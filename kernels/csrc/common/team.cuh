// A team is a few neighbouring lanes that search for one thing together. `Warp::for_each_team`
// forms them. All of its lanes hold the same values, but for what they derive from `member`.
#pragma once

#include "common/common.cuh"

namespace dg {

// The team of one thread, which waits for no other. A CPU has only these.
struct LoneThread {
  DG_FN int size() const { return 1; }
  DG_FN int member() const { return 0; }

  // True in one lane for each item.
  DG_FN bool writes() const { return true; }

  // The teams of a warp stay in step, so a loop goes on while any of them has work.
  DG_FN bool any_team(bool has_work) const { return has_work; }

  // How many members pass, before the first that fails.
  DG_FN int leading(bool passes) const { return passes; }

  // The value of one member.
  DG_FN uint32_t take(uint32_t value, int) const { return value; }

  DG_FN uint32_t sum(uint32_t value) const { return value; }
};

}  // namespace dg
