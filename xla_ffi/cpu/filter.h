// The products of columns with the kernel: the result, and the cotangents of both.
#pragma once

#include <numeric>

#include "cpu/channels.h"
#include "cpu/product.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// Where a channel's tap lies in a row of columns. Channels come in runs that lie within one offset
// group and one feature group. For a matrix product, rows are ordered (run, tap, channel), which
// makes both kinds of group contiguous; otherwise they are (tap, channel), as users see them.
struct ColumnLayout {
  int64_t run, run_stride, tap_stride, row_stride;

  template <class T>
  explicit ColumnLayout(const Problem<T>& problem) {
    const int64_t taps = problem.geometry.taps, channels = problem.channels;
    const bool product = problem.op == Operator::kConv, summed = problem.op == Operator::kAggregate;
    run = std::gcd(channels / problem.groups, product ? channels / problem.feature_groups : 0);
    run_stride = product ? taps * run : run;
    tap_stride = product ? run : summed ? 0 : channels;
    row_stride = summed ? channels : taps * channels;
    if (problem.kernel) row_stride = padded_stride<T>(row_stride);
  }

  template <class T>
  Runs<T> runs(T* columns, int64_t row, int64_t channel) const {
    if (!columns) return {};
    return {columns + row * row_stride + channel / run * run_stride + channel % run, row_stride,
            tap_stride};
  }
};

// The kernel as one matrix for each feature group, with its rows in the order of the columns.
template <class T>
struct KernelMatrices {
  const int64_t groups, depth, width, features;
  Buffer<int64_t> row_starts;  // In the kernel, for the first group.

  explicit KernelMatrices(const Problem<T>& problem)
      : groups(problem.feature_groups),
        depth(problem.geometry.taps * (problem.channels / groups)),
        width(problem.features / groups),
        features(problem.features),
        row_starts(depth) {
    const int64_t run = ColumnLayout(problem).run, channels = problem.channels / groups;
    for (int64_t first = 0, row = 0; first < channels; first += run) {
      for (int64_t tap = 0; tap < problem.geometry.taps; ++tap) {
        for (int64_t c = 0; c < run; ++c)
          row_starts[row++] = (tap * channels + first + c) * features;
      }
    }
  }

  // Calls `body(group, panel)` for the panels of an axis of `length`.
  template <class Body>
  void for_each_panel(int64_t length, const Workers& workers, const Body& body) const {
    const int64_t panels = ceil_div(length, kPanel<T>);
    workers.run(groups * panels, [&](int64_t task, int) {
      body(task / panels, Range{0, length}.piece(task % panels, kPanel<T>));
    });
  }

  // Calls `body(index in the kernel, feature, row in the panel)`, in an order kind to the cache.
  template <class Body>
  void for_each_transposed(int64_t group, Range rows, const Body& body) const {
    for (int64_t first = 0; first < width; first += 16) {
      const int64_t end = std::min(first + 16, width);
      for (int64_t row = 0; row < rows.count; ++row) {
        const int64_t start = row_starts[rows.first + row] + group * width;
        for (int64_t feature = first; feature < end; ++feature) body(start + feature, feature, row);
      }
    }
  }
};

// result = columns x kernel
template <class T>
class ForwardProduct {
 public:
  ForwardProduct(const Problem<T>& problem, const Workers& workers)
      : kernel_(problem),
        group_size_(packed_size<T>(kernel_.depth, kernel_.width)),
        packed_(kernel_.groups * group_size_) {
    kernel_.for_each_panel(kernel_.width, workers, [&](int64_t group, Range panel) {
      const T* first = problem.kernel + group * kernel_.width + panel.first;
      pack_panel(&packed_[group * group_size_ + panel.first * kernel_.depth], kernel_.depth,
                 panel.count, [&](int64_t row) { return first + kernel_.row_starts[row]; });
    });
  }

  void apply(const T* columns, int64_t stride, int64_t rows, T* result, Lookahead lookahead) const {
    for (int64_t group = 0; group < kernel_.groups; ++group) {
      multiply<T>({columns + group * kernel_.depth, stride, 1}, &packed_[group * group_size_], rows,
                  kernel_.depth, kernel_.width, result + group * kernel_.width, kernel_.features,
                  false, &lookahead);
    }
  }

 private:
  KernelMatrices<T> kernel_;
  int64_t group_size_;
  Buffer<T> packed_;
};

// The two transposes of a filter, over a chunk of rows at a time.
template <class T>
class BackwardFilter {
 public:
  virtual ~BackwardFilter() = default;

  // Takes `rows` of a chunk whose cotangent starts at `cotangent`, and writes the cotangent of
  // their columns to the chunk `pulled`, unless that is null.
  virtual void pull(const T* cotangent, Range rows, T* pulled) = 0;

  // Adds a chunk to the kernel's gradient. Each task owns its part of it, so the order is fixed.
  virtual int64_t tasks() const = 0;
  virtual void accumulate(int64_t task, int worker, const T* cotangent, const T* columns,
                          int64_t rows) = 0;

  virtual void finish(const Workers&) {}
};

template <class T>
class BackwardProduct final : public BackwardFilter<T> {
 public:
  BackwardProduct(const Problem<T>& problem, int64_t chunk_rows, bool pulls, const Workers& workers)
      : kernel_(problem),
        gradient_(problem.kernel_gradient),
        column_stride_(ColumnLayout(problem).row_stride),
        cotangent_stride_(padded_stride<T>(problem.features)),
        group_size_(packed_size<T>(kernel_.width, kernel_.depth)),
        panels_(ceil_div(kernel_.depth, kPanel<T>)),
        feature_block_(round_up(
            ceil_div(kernel_.width, ceil_div(4 * workers.count(), kernel_.groups * panels_)),
            kBlockRows)),
        transposed_(pulls ? kernel_.groups * group_size_ : 0),
        totals_(gradient_ ? kernel_.groups * group_size_ : 0),
        cotangent_(chunk_rows * cotangent_stride_),
        panel_scratch_(gradient_ ? workers.count() * kDepthBlock * kPanel<T> : 0) {
    kernel_.for_each_panel(kernel_.depth, workers, [&](int64_t group, Range panel) {
      const int64_t start = panel_start(group, panel), lanes = round_up(panel.count, kLanes<T>);
      if (gradient_) std::fill_n(&totals_[start], lanes * kernel_.width, T(0));
      if (!pulls) return;
      T* to = &transposed_[start];
      if (panel.count < lanes) std::fill_n(to, lanes * kernel_.width, T(0));
      kernel_.for_each_transposed(group, panel, [&](int64_t index, int64_t feature, int64_t row) {
        to[feature * lanes + row] = problem.kernel[index];
      });
    });
  }

  void pull(const T* cotangent, Range rows, T* pulled) override {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      copy(&cotangent_[row * cotangent_stride_], cotangent + row * kernel_.features,
           kernel_.features);
    }
    if (!pulled) return;
    for (int64_t group = 0; group < kernel_.groups; ++group) {
      const T* incoming = &cotangent_[rows.first * cotangent_stride_ + group * kernel_.width];
      multiply<T>({incoming, cotangent_stride_, 1}, &transposed_[group * group_size_], rows.count,
                  kernel_.width, kernel_.depth,
                  pulled + rows.first * column_stride_ + group * kernel_.depth, column_stride_,
                  false);
    }
  }

  int64_t tasks() const override {
    return kernel_.groups * panels_ * ceil_div(kernel_.width, feature_block_);
  }

  // The totals are the gradient's transpose, so that the columns are read a panel at a time.
  void accumulate(int64_t task, int worker, const T*, const T* columns, int64_t rows) override {
    const int64_t group = task / panels_ % kernel_.groups;
    const Range panel = Range{0, kernel_.depth}.piece(task % panels_, kPanel<T>);
    const Range features =
        Range{0, kernel_.width}.piece(task / panels_ / kernel_.groups, feature_block_);
    const int64_t lanes = round_up(panel.count, kLanes<T>);
    T* packed = &panel_scratch_[worker * kDepthBlock * kPanel<T>];
    const int64_t size = ceil_div(rows, ceil_div(rows, kDepthBlock));
    for (int64_t first = 0; first < rows; first += size) {
      const int64_t count = std::min(size, rows - first);
      const T* corner = columns + first * column_stride_ + group * kernel_.depth + panel.first;
      pack_panel(packed, count, panel.count,
                 [&](int64_t row) { return corner + row * column_stride_; });
      const T* incoming =
          &cotangent_[first * cotangent_stride_ + group * kernel_.width + features.first];
      multiply<T>({incoming, 1, cotangent_stride_}, packed, features.count, count, lanes,
                  &totals_[panel_start(group, panel) + features.first * lanes], lanes, true);
    }
  }

  void finish(const Workers& workers) override {
    kernel_.for_each_panel(kernel_.depth, workers, [&](int64_t group, Range panel) {
      const T* from = &totals_[panel_start(group, panel)];
      const int64_t lanes = round_up(panel.count, kLanes<T>);
      kernel_.for_each_transposed(group, panel, [&](int64_t index, int64_t feature, int64_t row) {
        gradient_[index] = from[feature * lanes + row];
      });
    });
  }

 private:
  int64_t panel_start(int64_t group, Range panel) const {
    return group * group_size_ + panel.first * kernel_.width;
  }

  KernelMatrices<T> kernel_;
  T* gradient_;
  int64_t column_stride_, cotangent_stride_, group_size_, panels_, feature_block_;
  Buffer<T> transposed_, totals_, cotangent_, panel_scratch_;
};

template <class T>
class BackwardDepthwise final : public BackwardFilter<T> {
 public:
  explicit BackwardDepthwise(const Problem<T>& problem)
      : kernel_(problem.kernel),
        gradient_(problem.kernel_gradient),
        taps_(problem.geometry.taps),
        channels_(problem.channels),
        stride_(ColumnLayout(problem).row_stride) {
    if (gradient_) std::fill_n(gradient_, taps_ * channels_, T(0));
  }

  void pull(const T* cotangent, Range rows, T* pulled) override {
    if (!pulled) return;
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const T *incoming = cotangent + row * channels_, *scales = kernel_ + tap * channels_;
        T* to = pulled + row * stride_ + tap * channels_;
        for_each_vector<kLanes<T>>(channels_, [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
          constexpr int kCount = decltype(lanes)::value;
          store(to + c, load<kCount>(incoming + c) * load<kCount>(scales + c));
        });
      }
    }
  }

  int64_t tasks() const override { return taps_ * ceil_div(channels_, kSlice); }

  void accumulate(int64_t task, int, const T* cotangent, const T* columns, int64_t rows) override {
    const Range slice = Range{0, channels_}.piece(task / taps_, kSlice);
    const int64_t start = task % taps_ * channels_ + slice.first;
    T sums[kSlice] = {};
    for (int64_t row = 0; row < rows; ++row) {
      const T* incoming = cotangent + row * channels_ + slice.first;
      const T* values = columns + row * stride_ + start;
      for (int64_t c = 0; c < slice.count; ++c) sums[c] += incoming[c] * values[c];
    }
    for (int64_t c = 0; c < slice.count; ++c) gradient_[start + c] += sums[c];
  }

 private:
  static constexpr int64_t kSlice = 256;
  const T* kernel_;
  T* gradient_;
  int64_t taps_, channels_, stride_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
