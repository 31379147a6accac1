// The layout of a copy of some images in which sampling is cheap.
//
// Each offset group has a *plane* of its own, which keeps a sample's neighbourhood in few cache
// lines. Every map has a border of zeros, so a sample's corners lie at fixed distances from one
// index, and none needs a test. One border pixel before each axis also serves as the border after
// the previous line. All levels have the same distances, those of the largest. A plane starts and
// ends with a *margin* of zeros, and a sample outside its map reads the first of them.
#pragma once

#include "cpu/scratch.h"
#include "cpu/stored.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// All sizes and indices count entries.
struct Planes {
  int64_t steps[kMaxRank];           // To the next pixel on each axis.
  int64_t level_starts[kMaxLevels];  // The first pixel of each level, in the first image.
  int64_t image_step, margin, size;

  template <class T, class S>
  Planes(const ProblemOf<T, S>& problem, int64_t images) : grid_(problem.grid) {
    // Sizes stop growing where no plan would have planes, so that they cannot overflow.
    const auto times = [](int64_t a, int64_t b) { return std::min(a * b, kMaxIndex); };
    const Level *const levels = grid_.levels, *const end = levels + grid_.level_count;
    int64_t step = problem.width(), diagonal = 0;
    margin = step;
    for (int axis = grid_.rank - 1; axis >= 0; --axis) {
      diagonal += steps[axis] = step;
      int64_t longest = 0;
      for (auto level = levels; level < end; ++level) {
        longest = std::max<int64_t>(longest, level->sizes[axis]);
      }
      step = times(step, longest + 1);
    }
    margin += diagonal, image_step = 0;
    for (auto level = levels; level < end; ++level) {
      level_starts[level - levels] = margin + diagonal + image_step;
      image_step = times(1, image_step + steps[0] * (level->sizes[0] + 1));
    }
    size = padded_stride<S>(times(images, image_step) + 2 * margin);
  }

  // From a sample's index to one of its corners.
  template <int Rank>
  int64_t distance(int corner) const {
    int64_t sum = 0;
    for (int axis = 0; axis < Rank; ++axis) sum += is_high<Rank>(corner, axis) * steps[axis];
    return sum;
  }

  // Where a pixel lies, and how many its line has from there on.
  Range line_from(int64_t pixel) const {
    int32_t rest = pixel % grid_.pixels, level = grid_.level_count - 1;
    while (rest < grid_.levels[level].first_pixel) --level;
    const int32_t* const sizes = grid_.levels[level].sizes;
    rest -= grid_.levels[level].first_pixel;
    Range line{pixel / grid_.pixels * image_step + level_starts[level],
               sizes[grid_.rank - 1] - rest % sizes[grid_.rank - 1]};
    for (int axis = grid_.rank - 1; axis >= 0; rest /= sizes[axis--]) {
      line.first += rest % sizes[axis] * steps[axis];
    }
    return line;
  }

 private:
  const Grid& grid_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
