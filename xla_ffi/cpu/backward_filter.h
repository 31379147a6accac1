// The two transposes of the product of columns and kernel, which give the cotangents of both.
#pragma once

#include "cpu/filter.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// One job's share of them, a tile of rows at a time.
template <class T>
class BackwardFilter {
 public:
  using S = Stored<T>;
  virtual ~BackwardFilter() = default;

  // Writes the cotangent of the tile's columns to `pulled`, if any gradient needs it.
  virtual void pull(const S* cotangent, int64_t rows, S* pulled, Lookahead&) = 0;

  // Adds the tile to the totals of the kernel's gradient. The first tile sets them.
  virtual void accumulate(const S* cotangent, const S* columns, int64_t rows, Lookahead&) = 0;
};

// What all jobs share: the kernel and the totals of its gradient, in a layout of its own choice.
template <class T>
class SharedKernel {
 public:
  SharedKernel(const Problem<T>& problem, int64_t size)
      : size_(size), totals_(problem.kernel_gradient ? size : 0) {}
  virtual ~SharedKernel() = default;

  T* totals() const { return totals_.data(); }
  int64_t size() const { return size_; }

  // A job's filter, which sets its channels' part of `totals`. Those need not be this object's.
  virtual std::unique_ptr<BackwardFilter<T>> filter(Range channel_range, int64_t tile_rows,
                                                    T* totals) const = 0;
  // Turns the totals into the kernel's gradient.
  virtual void write(T* gradient, const Workers&) const = 0;

 private:
  const int64_t size_;
  Scratch<T> totals_;
};

template <class T>
class BackwardProduct;

// The kernel's transposed matrices, packed into panels. The totals have the same layout, so that
// columns are read a panel at a time.
template <class T>
class TransposedKernel final : public SharedKernel<T> {
 public:
  TransposedKernel(const Problem<T>& problem, KernelMatrices<T> shape, const Workers& workers)
      : SharedKernel<T>(problem, shape.count * packed_size<T>(shape.width, shape.depth)),
        matrices(std::move(shape)),
        problem_(problem),
        matrix_size_(this->size() / matrices.count),
        packed_(problem.x_gradient || problem.has_dots() ? this->size() / kPerWord : 0) {
    if (!is_needed()) return;
    for_each_panel(workers, [&](int64_t matrix, Range panel) {
      const int64_t lanes = round_up(panel.count, kLanes<T>);
      T* to = &packed_[start(matrix, panel) / kPerWord];
      if (panel.count < lanes) std::fill_n(to, lanes * matrices.width / kPerWord, T(0));
      matrices.template for_each_transposed<kPerWord>(
          matrix, panel, [&](int64_t index, int64_t feature, int64_t row) {
            to[feature * lanes + row] = words<T>(problem.kernel)[index];
          });
    });
  }

  bool is_needed() const { return packed_.data(); }
  const T* packed(int64_t matrix) const { return &packed_[matrix * matrix_size_ / kPerWord]; }

  // Where a panel starts in the totals.
  int64_t start(int64_t matrix, Range panel) const {
    return matrix * matrix_size_ + panel.first * matrices.width;
  }

  std::unique_ptr<BackwardFilter<T>> filter(Range channel_range, int64_t tile_rows,
                                            T* totals) const override {
    return std::make_unique<BackwardProduct<T>>(problem_, *this, channel_range, tile_rows, totals);
  }

  void write(T* gradient, const Workers& workers) const override {
    for_each_panel(workers, [&](int64_t matrix, Range panel) {
      const T* from = this->totals() + start(matrix, panel);
      const int64_t lanes = round_up(panel.count, kLanes<T>);
      matrices.template for_each_transposed<1>(matrix, panel,
                                               [&](int64_t index, int64_t feature, int64_t row) {
                                                 gradient[index] = from[feature * lanes + row];
                                               });
    });
  }

  const KernelMatrices<T> matrices;

 private:
  template <class Body>
  void for_each_panel(const Workers& workers, const Body& body) const {
    const Range rows{0, matrices.depth};
    const int64_t panels = rows.pieces(kPanel<T>);
    workers.run(matrices.count * panels,
                [&](int64_t task) { body(task / panels, rows.piece(task % panels, kPanel<T>)); });
  }

  const Problem<T>& problem_;
  const int64_t matrix_size_;
  Scratch<T> packed_;
};

template <class T>
class BackwardProduct final : public BackwardFilter<T> {
  using S = Stored<T>;
  // The rows that are pulled at once, if their sums need a place of their own.
  static constexpr int64_t kSumRows = 8 * kBlockRows;

 public:
  BackwardProduct(const Problem<T>& problem, const TransposedKernel<T>& kernel, Range channel_range,
                  int64_t tile_rows, T* totals)
      : kernel_(kernel),
        shape_(kernel.matrices),
        own_(channel_range.in_units(shape_.channels)),
        totals_(totals),
        column_stride_(ColumnLayout(problem, channel_range).row_stride),
        cotangent_stride_(padded_stride<T>(own_.count * shape_.width)),
        cotangent_(totals ? ceil_div(tile_rows, kPerWord) * cotangent_stride_ : 0),
        panel_(totals ? std::min(tile_rows, kDepthBlock) * kPanel<T> : 0),
        sums_(std::min(tile_rows, kSumRows), own_.count * shape_.depth) {}

  void pull(const S* cotangent, int64_t rows, S* pulled, Lookahead& lookahead) override {
    if (!kernel_.is_needed()) return;
    const int64_t size = kPerWord > 1 ? kSumRows : rows, depth = shape_.width / kPerWord;
    for (int64_t first = 0; first < rows; first += size) {
      const int64_t count = std::min(size, rows - first);
      const auto compute = [&](T* sums, int64_t stride) {
        for (int64_t i = 0; i < own_.count; ++i) {
          multiply<T>({words<T>(row(cotangent, first)) + i * depth, shape_.features / kPerWord, 1},
                      kernel_.packed(own_.first + i), count, depth, shape_.depth,
                      sums + i * shape_.depth, stride, false, &lookahead);
        }
      };
      sums_.into(pulled + first * column_stride_, column_stride_, count, compute);
    }
  }

  void accumulate(const S* cotangent, const S* columns, int64_t rows,
                  Lookahead& lookahead) override {
    const int64_t depth = ceil_div(rows, kPerWord);
    for (int64_t i = 0; i < depth; ++i) {
      pack_words(
          &cotangent_[i * cotangent_stride_], [&](int64_t index) { return row(cotangent, index); },
          i, rows, own_.count * shape_.width);
    }
    const Range entries{0, shape_.depth};
    const int64_t size = kPerWord * ceil_div(depth, ceil_div(depth, kDepthBlock));
    for (int64_t i = 0; i < own_.count; ++i) {
      for (int64_t index = 0; index < entries.pieces(kPanel<T>); ++index) {
        const Range panel = entries.piece(index, kPanel<T>);
        const int64_t lanes = round_up(panel.count, kLanes<T>);
        for (int64_t first = 0; first < rows; first += size) {
          const int64_t count = std::min(size, rows - first);
          const S* corner = columns + first * column_stride_ + i * shape_.depth + panel.first;
          pack_panel(panel_.data(), count, panel.count,
                     [&](int64_t row) { return corner + row * column_stride_; });
          const T* incoming = &cotangent_[first / kPerWord * cotangent_stride_ + i * shape_.width];
          multiply<T>({incoming, 1, cotangent_stride_}, panel_.data(), shape_.width,
                      ceil_div(count, kPerWord), lanes,
                      totals_ + kernel_.start(own_.first + i, panel), lanes,
                      has_totals_ || first > 0, &lookahead);
        }
      }
    }
    has_totals_ = true;
  }

 private:
  // This job's features in a row of the cotangent.
  const S* row(const S* cotangent, int64_t index) const {
    return cotangent + index * shape_.features + shape_.first_feature(own_.first);
  }

  const TransposedKernel<T>& kernel_;
  const KernelMatrices<T>& shape_;
  const Range own_;  // Of the matrices.
  T* const totals_;
  const int64_t column_stride_, cotangent_stride_;
  Scratch<T> cotangent_, panel_;
  Sums<T> sums_;
  bool has_totals_ = false;
};

template <class T>
class BackwardDepthwise final : public BackwardFilter<T> {
  using S = Stored<T>;

 public:
  BackwardDepthwise(const Problem<T>& problem, Range channel_range, T* totals)
      : kernel_(problem.kernel),
        totals_(totals),
        taps_(problem.grid.taps),
        channels_(problem.channels),
        stride_(ColumnLayout(problem, channel_range).row_stride),
        channel_range_(channel_range) {
    for (int64_t tap = 0; totals && tap < taps_; ++tap) {
      std::fill_n(totals + tap * channels_ + channel_range.first, channel_range.count, T(0));
    }
  }

  void pull(const S* cotangent, int64_t rows, S* pulled, Lookahead&) override {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const S* incoming = cotangent + row * channels_ + channel_range_.first;
        const S* scales = kernel_ + tap * channels_ + channel_range_.first;
        S* to = pulled + row * stride_ + tap * channel_range_.count;
        for_each_vector<kLanes<T>>(
            channel_range_.count, [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
              constexpr int kCount = decltype(lanes)::value;
              store<kCount>(to + c, load<kCount>(incoming + c) * load<kCount>(scales + c));
            });
      }
    }
  }

  // A tile is summed by itself first, which keeps rounding errors small.
  void accumulate(const S* cotangent, const S* columns, int64_t rows, Lookahead&) override {
    for (int64_t index = 0; index < channel_range_.pieces(kSums); ++index) {
      const Range some = channel_range_.piece(index, kSums);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        T sums[kSums] = {};
        for (int64_t row = 0; row < rows; ++row) {
          const S* incoming = cotangent + row * channels_ + some.first;
          const S* values = columns + row * stride_ + tap * channel_range_.count + index * kSums;
          for_each_vector<kLanes<T>>(some.count, [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
            constexpr int kCount = decltype(lanes)::value;
            const auto product = load<kCount>(incoming + c) * load<kCount>(values + c);
            store<kCount>(sums + c, load<kCount>(sums + c) + product);
          });
        }
        T* const to = totals_ + tap * channels_ + some.first;
        for (int64_t c = 0; c < some.count; ++c) to[c] += sums[c];
      }
    }
  }

 private:
  static constexpr int64_t kSums = 256;
  const S* kernel_;
  T* totals_;
  int64_t taps_, channels_, stride_;
  Range channel_range_;
};

// It keeps the kernel's own layout.
template <class T>
class DepthwiseKernel final : public SharedKernel<T> {
 public:
  explicit DepthwiseKernel(const Problem<T>& problem)
      : SharedKernel<T>(problem, problem.kernel_size()), problem_(problem) {}

  std::unique_ptr<BackwardFilter<T>> filter(Range channel_range, int64_t,
                                            T* totals) const override {
    return std::make_unique<BackwardDepthwise<T>>(problem_, channel_range, totals);
  }

  void write(T* gradient, const Workers&) const override {
    std::copy_n(this->totals(), this->size(), gradient);
  }

 private:
  const Problem<T>& problem_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
