// The layouts of the columns and of the kernel, and their product.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/channels.h"
#include "cpu/product.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

constexpr int kLargestSmallGroup = 8;

// Whether the products are those of small_groups.h, and not of matrices.
template <class T, class S>
bool has_small_groups(const ProblemOf<T, S>& problem) {
  return problem.op == Operator::kConv && problem.features == problem.channels &&
         problem.channels % kLanes<T> == 0 &&
         std::min(kLargestSmallGroup, kLanes<T>) % (problem.channels / problem.feature_groups) == 0;
}

// Where a channel's tap lies in a row of columns. Channels come in runs that lie within one offset
// group and one feature group. For a matrix product, rows are ordered (run, tap, channel), which
// makes both kinds of group contiguous; otherwise they are (tap, channel), as users see them.
struct ColumnLayout {
  int64_t run, run_stride, tap_stride, row_stride, first_channel;

  // With a kernel, columns lie in scratch memory, and have only the channels of the
  // `channel_range`.
  template <class T, class S>
  ColumnLayout(const ProblemOf<T, S>& problem, Range channel_range) {
    const Range held = problem.kernel ? channel_range : Range{0, problem.channels};
    const int64_t taps = problem.grid.taps;
    const bool product = problem.op == Operator::kConv && !has_small_groups(problem);
    const bool summed = problem.op == Operator::kAggregate;
    run = std::gcd(problem.width(), channel_range.count);
    if (product) run = std::gcd(run, problem.channels / problem.feature_groups);
    run_stride = product ? taps * run : run;
    tap_stride = product ? run : summed ? 0 : held.count;
    row_stride = summed ? held.count : taps * held.count;
    if (problem.kernel) row_stride = padded_stride<S>(row_stride);
    first_channel = held.first;
  }

  template <class T>
  Runs<T> runs(T* columns, int64_t row, int64_t channel) const {
    if (!columns) return {};
    channel -= first_channel;
    return {columns + row * row_stride + channel / run * run_stride + channel % run, row_stride,
            tap_stride};
  }
};

// The kernel as one matrix for each feature group, or for each channel range if those are narrower.
// A matrix's rows are in the order of the columns.
template <class T>
struct KernelMatrices {
  const int64_t count, channels, group_channels, depth, width, features;
  Scratch<int64_t> row_starts;  // In the kernel, for the first matrix.

  KernelMatrices(const Problem<T>& problem, int64_t channel_ranges)
      : count(std::max(problem.feature_groups, channel_ranges)),
        channels(problem.channels / count),
        group_channels(problem.channels / problem.feature_groups),
        depth(problem.grid.taps * channels),
        width(problem.features / problem.feature_groups),
        features(problem.features),
        row_starts(depth) {
    const int64_t run = ColumnLayout(problem, {0, problem.channels / channel_ranges}).run;
    for (int64_t first = 0, row = 0; first < channels; first += run) {
      for (int64_t tap = 0; tap < problem.grid.taps; ++tap) {
        for (int64_t c = 0; c < run; ++c)
          row_starts[row++] = (tap * group_channels + first + c) * features;
      }
    }
  }

  int64_t first_feature(int64_t matrix) const { return matrix * channels / group_channels * width; }

  // Where a matrix starts in the kernel.
  int64_t start(int64_t matrix) const {
    return matrix * channels % group_channels * features + first_feature(matrix);
  }

  // Calls `body(index in the kernel, feature, row in the panel)`, in an order kind to the cache.
  // The first two count units of `Unit` features.
  template <int Unit, class Body>
  void for_each_transposed(int64_t matrix, Range rows, const Body& body) const {
    const int64_t corner = start(matrix);
    for (int64_t first = 0; first < width / Unit; first += 16) {
      const int64_t end = std::min(first + 16, width / Unit);
      for (int64_t row = 0; row < rows.count; ++row) {
        const int64_t start = (row_starts[rows.first + row] + corner) / Unit;
        for (int64_t feature = first; feature < end; ++feature) body(start + feature, feature, row);
      }
    }
  }
};

template <class T>
class ForwardFilter {
 public:
  virtual ~ForwardFilter() = default;

  // Sets the sums to the product of the columns and the kernel, or adds that to them.
  virtual void apply(const Stored<T>* columns, int64_t stride, int64_t rows, T* sums,
                     int64_t sums_stride, bool add, Lookahead&) const = 0;
};

template <class T>
class ForwardProduct final : public ForwardFilter<T> {
 public:
  ForwardProduct(const Problem<T>& problem, const Stored<T>* kernel, const Workers& workers)
      : kernel_(problem, 1),
        depth_(kernel_.depth / kPerWord),
        group_size_(packed_size<T>(depth_, kernel_.width)),
        packed_(kernel_.count * group_size_) {
    const Range rows{0, kernel_.count * depth_}, features{0, kernel_.width};
    const int64_t size = ceil_div(kPackedByTask, kernel_.width);
    workers.run(rows.pieces(size), [&](int64_t task) {
      const Range own = rows.piece(task, size), groups = own.in_units(depth_);
      for (int64_t group = groups.first; group < groups.end(); ++group) {
        const Range some = own.within({group * depth_, depth_});
        const int64_t top = some.first - group * depth_;
        for (int64_t index = 0; index < features.pieces(kPanel<T>); ++index) {
          const Range panel = features.piece(index, kPanel<T>);
          const Stored<T>* first = kernel + kernel_.start(group) + panel.first;
          const int64_t skipped = panel.first * depth_ + top * round_up(panel.count, kLanes<T>);
          pack_panel(&packed_[group * group_size_ + skipped], some.count * kPerWord, panel.count,
                     [&](int64_t row) { return first + kernel_.row_starts[top * kPerWord + row]; });
        }
      }
    });
  }

  void apply(const Stored<T>* columns, int64_t stride, int64_t rows, T* sums, int64_t sums_stride,
             bool add, Lookahead& lookahead) const override {
    for (int64_t group = 0; group < kernel_.count; ++group) {
      multiply<T>({words<T>(columns) + group * depth_, stride / kPerWord, 1},
                  &packed_[group * group_size_], rows, depth_, kernel_.width,
                  sums + group * kernel_.width, sums_stride, add, &lookahead);
    }
  }

 private:
  static constexpr int64_t kPackedByTask = 16 << 10;
  KernelMatrices<T> kernel_;
  int64_t depth_, group_size_;
  Scratch<T> packed_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
