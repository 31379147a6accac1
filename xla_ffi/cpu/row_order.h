// The order in which a pass takes the output positions. A *row* is a place in that order.
//
// A wide map is taken in narrow vertical strips, each from top to bottom. The rows of a task are
// then a patch, whose samples share far more pixels than those of a piece of one line do.
#pragma once

#include "cpu/problem.h"
#include "cpu/scratch.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

class RowOrder {
 public:
  // Only the whole lines among `rows` change their order, so that a job keeps its positions.
  RowOrder(const Grid& grid, bool reorders, Range rows)
      : reorders_(reorders),
        positions_(grid.positions),
        line_(grid.axes[grid.rank - 1].out),
        top_(round_up(rows.first, line_)),
        bottom_(rows.end() / line_ * line_) {}

  // Only a product's rows pass through scratch memory, where their order is free. Thin pixels and
  // short lines stay in the cache anyway, and many features would cost too much to copy.
  template <class T, class S>
  static bool pays(const ProblemOf<T, S>& problem) {
    const int64_t pixel_bytes = problem.channels * sizeof(T);
    const int64_t line = problem.grid.axes[problem.grid.rank - 1].out;
    return problem.op == Operator::kConv && problem.grid.rank == 2 && line >= 2 * kWidth &&
           pixel_bytes >= 4 * kCacheLine && line * pixel_bytes >= 48 << 10 &&
           problem.features <= problem.grid.taps * problem.channels;
  }

  // Calls `body(first row, positions)` for each part of `rows` whose positions are consecutive.
  template <class Body>
  void for_each_segment(Range rows, const Body& body) const {
    for (int64_t row = rows.first, count; row < rows.end(); row += count) {
      if (!reorders_ || row < top_ || row >= bottom_) {
        count = (reorders_ && row < top_ ? std::min(top_, rows.end()) : rows.end()) - row;
        body(row, Range{row, count});
        continue;
      }
      const Range map = Range{top_, bottom_ - top_}.within({row - row % positions_, positions_});
      const int64_t lines = map.count / line_, left = (row - map.first) / (lines * kWidth) * kWidth;
      const int64_t in_strip = row - map.first - left * lines,
                    width = std::min(kWidth, line_ - left);
      const int64_t across = in_strip % width;
      count = std::min(width - across, rows.end() - row);
      body(row, Range{map.first + in_strip / width * line_ + left + across, count});
    }
  }

 private:
  static constexpr int64_t kWidth = 24;

  bool reorders_;
  int64_t positions_, line_, top_, bottom_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
