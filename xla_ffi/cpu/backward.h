// One job of a backward pass (see jobs.h). A job takes its rows a tile at a time, in three steps:
//  1. It computes the cotangent of the tile's columns.
//  2. It locates the samples, a few rows at a time, and adds their terms to the gradients of x, the
//     offsets and the mask.
//  3. It adds the tile's term to the kernel's gradient.
#pragma once

#include "cpu/backward_filter.h"
#include "cpu/pass.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

template <class T>
struct PlacedReach : Reach {
  T* gradient;  // Of its first pixel.
};

template <class T, int Rank>
class Backward : Pass<T, Rank> {
  using Base = Pass<T, Rank>;
  using Base::kCorners, Base::layout_, Base::plan_, Base::problem_, Base::order_, Base::x_;
  using S = Stored<T>;

 public:
  // `filter` is null if there is no kernel.
  Backward(const Problem<T>& problem, const Plan& plan, Range rows, Range channels,
           BackwardFilter<T>* filter)
      : Base(problem, plan, rows, channels),
        filter_(filter),
        reads_x_(problem.has_dots() || problem.kernel_gradient),
        has_scalars_(problem.width() == 1 && !problem.offsets_tangent),
        set_(problem.offsets_tangent ? Set::kMoved : Set::kPlain),
        samples_(problem, plan),
        x_gradient_(problem, plan, problem.x_gradient, channels),
        cotangent_(plan.reorders_rows ? plan.tile_rows * problem.features : 0),
        scratch_(filter ? plan.tile_rows * layout_.row_stride : 0),
        columns_(problem.kernel_gradient ? scratch_.data() : nullptr) {}

  // `reaches` are those of all row ranges. The `team` helps to copy and clear pixels.
  void run(const std::vector<PlacedReach<T>>& reaches, const Workers& team) {
    this->for_each_slab([&](Range images, Range rows) {
      Range pixels{0, images.count * problem_.grid.pixels};
      T* place = nullptr;
      for (const PlacedReach<T>& reach : reaches) {
        if (reach.rows.first == rows.first) pixels = reach.pixels, place = reach.gradient;
      }
      if (reads_x_) x_.open(images.first, pixels, team);
      x_gradient_.open(images.first, pixels, team, place);
      for (int64_t index = 0; index < rows.pieces(plan_.tile_rows); ++index) {
        run_tile(images, rows.piece(index, plan_.tile_rows));
      }
      x_gradient_.close(team);
    });
  }

 private:
  void run_tile(Range images, Range rows) {
    const S* const cotangent = cotangent_of(rows);
    if (filter_) filter_->pull(cotangent, rows.count, scratch_.data(), lookahead_);
    const S* const pulled = filter_ ? scratch_.data() : cotangent;
    this->locate_each(samples_, images, rows, [&](int64_t first, int64_t group) {
      // The scatter comes first, because the columns overwrite the cotangent that it reads.
      if (problem_.x_gradient) scatter_located(pulled, first - rows.first, group);
      if (reads_x_) read_located(pulled, first - rows.first, group);
    });
    if (!filter_) return;
    // The next tile is prefetched during the two products that come before its sampling.
    lookahead_.clear();
    this->foresee(images, rows, &x_gradient_, lookahead_);
    if (columns_) filter_->accumulate(cotangent, columns_, rows.count, lookahead_);
  }

  const S* cotangent_of(Range rows) const {
    const int64_t stride = problem_.result_row();
    if (!plan_.reorders_rows) return problem_.cotangent + rows.first * stride;
    order_.for_each_segment(rows, [&](int64_t row, Range positions) {
      std::copy_n(problem_.cotangent + positions.first * stride, positions.count * stride,
                  &cotangent_[(row - rows.first) * stride]);
    });
    return cotangent_.data();
  }

  // `pulled` is the cotangent of the tile's columns, and `row` is the first located row in it.
  void read_located(const S* pulled, int64_t row, int64_t group) {
    const bool dots = problem_.has_dots();
    if constexpr (kPerWord == 1) {
      if (has_scalars_) {
        const Located<T> x = samples_.in(x_, group, set_);
        // The columns come last, because they overwrite the cotangent.
        if (dots) samples_.pull_back_scalars(x, layout_.runs(pulled, row, group), group);
        if (columns_) samples_.blend_scalars(x, layout_.runs(columns_, row, group));
        return;
      }
    }
    const auto dot = loops_for<T, kCorners>(problem_.grid, plan_, layout_.run,
                                            [](auto loops) { return loops.dot; });
    const auto sample = loops_for<T, kCorners>(problem_.grid, plan_, layout_.run,
                                               [](auto all) { return all.sample; });
    const Located<T> located = samples_.in(x_, group, set_);
    bool adds = false;
    this->for_each_run(group, [&](Range run, int64_t channel) {
      const Runs<S> columns = layout_.runs(columns_, row, channel);
      if (!dots) return sample(located, run, columns);
      dot(located, run, layout_.runs(pulled, row, channel), columns, samples_.dots(), adds);
      adds = true;
    });
    if (dots) samples_.write_gradients(group);
  }

  void scatter_located(const S* pulled, int64_t row, int64_t group) {
    if constexpr (kPerWord == 1) {
      if (has_scalars_) {
        return samples_.scatter_scalars(samples_.in(x_gradient_, group, set_),
                                        layout_.runs(pulled, row, group));
      }
    }
    const auto add = loops_for<T, kCorners>(problem_.grid, plan_, layout_.run,
                                            [](auto loops) { return loops.scatter; });
    const Located<T> located = samples_.in(x_gradient_, group, set_);
    this->for_each_run(group, [&](Range run, int64_t channel) {
      add(located, run, layout_.runs(pulled, row, channel));
    });
  }

  BackwardFilter<T>* const filter_;
  const bool reads_x_, has_scalars_;
  const Set set_;
  Samples<T, Rank> samples_;
  Pixels<T> x_gradient_;
  Scratch<S> cotangent_, scratch_;
  S* const columns_;
  Lookahead lookahead_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
