// What the forward pass and a job of the backward pass share: they take images a slab at a time,
// and locate the samples of a slab's rows (output positions) a few rows at a time.
#pragma once

#include "cpu/planner.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

template <class T, int Rank>
class Pass {
 protected:
  using S = Stored<T>;
  static constexpr int kCorners = 1 << Rank;

  Pass(const Problem<T>& problem, const Plan& plan, Range rows, Range channels)
      : problem_(problem),
        plan_(plan),
        rows_(rows),
        channels_(channels),
        layout_(problem, channels),
        order_(problem.grid, plan.reorders_rows, rows),
        x_(problem, plan, problem.x, channels) {}

  // Calls `body(images, rows)`. An image of which the pass has only some rows is a slab of its own.
  template <class Body>
  void for_each_slab(const Body& body) const {
    const int64_t positions = problem_.grid.positions;
    for (int64_t first = rows_.first, end; first < rows_.end(); first = end) {
      const int64_t image = first / positions, whole = rows_.end() / positions - image;
      const int64_t count =
          first % positions ? 1 : std::clamp<int64_t>(whole, 1, plan_.slab_images);
      end = std::min(rows_.end(), (image + count) * positions);
      body(Range{image, count}, Range{first, end - first});
    }
  }

  // Calls `body(run, its first channel in x)` for each run of the group's channels in this pass.
  template <class Body>
  void for_each_run(int64_t group, const Body& body) const {
    const int64_t start = group * problem_.width();
    const Range own = channels_.within({start, problem_.width()});
    for (int64_t c = own.first; c < own.end(); c += layout_.run) {
      body(Range{c - start, layout_.run}, c);
    }
  }

  // Locates `rows`, a few at a time, and calls `body(first located row, group)` for each group.
  template <class Body>
  void locate_each(Samples<T, Rank>& samples, Range images, Range rows, const Body& body) const {
    const Range groups = channels_.in_units(problem_.width());
    order_.for_each_segment(rows, [&](int64_t row, Range positions) {
      samples.locate_each(positions, groups, images.first, [&](Range located, int64_t group) {
        body(row + located.first - positions.first, group);
      });
    });
  }

  // Adds what the rows after `rows`, which this worker will probably take next, read and write.
  void foresee(Range images, Range rows, const Pixels<T>* x_gradient, Lookahead& lookahead) const {
    const int64_t left = std::min(rows_.end(), images.end() * problem_.grid.positions) - rows.end();
    order_.for_each_segment(
        {rows.end(), std::min(rows.count, left)}, [&](int64_t, Range positions) {
          const auto add = [&](const auto* array, int64_t length) {
            if (array) lookahead.add(array + positions.first * length, positions.count * length);
          };
          // A job with only some of the channels would fetch the other jobs' as well.
          if (plan_.channel_ranges == 1) {
            if (x_gradient) x_gradient->foresee(images, positions, plan_.reorders_rows, lookahead);
            x_.foresee(images, positions, plan_.reorders_rows, lookahead);
            add(problem_.mask_gradient, problem_.mask_shape.size());
            add(problem_.offsets_gradient, problem_.offsets_shape.size() * Rank);
            add(problem_.mask, problem_.mask_shape.size());
            add(problem_.offsets, problem_.offsets_shape.size() * Rank);
          }
          add(problem_.cotangent, problem_.features);
        });
  }

  const Problem<T>& problem_;
  const Plan plan_;
  const Range rows_, channels_;
  const ColumnLayout layout_;
  const RowOrder order_;
  Pixels<const S> x_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
