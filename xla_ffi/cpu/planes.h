// A few images, copied so that sampling needs no test for the border.
//
// Each offset group of each image is one plane of cells, which keeps a group's neighbourhood in the
// first-level cache. A plane has one cell of zeros before every axis, which also serves as the
// border after the previous line, and ends in enough zeros for all corners of a sample that is
// outside the image. In a gradient, those cells collect what is thrown away.
#pragma once

#include "cpu/buffer.h"
#include "cpu/lookahead.h"
#include "cpu/problem.h"
#include "cpu/simd.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

struct PlaneLayout {
  int32_t steps[kMaxRank];  // In cells.
  int32_t first_pixel = 0, outside = 1, cells;

  explicit PlaneLayout(const Geometry& geometry) {
    for (int axis = geometry.rank - 1; axis >= 0; --axis) {
      steps[axis] = outside;
      first_pixel += outside;
      outside *= geometry.axes[axis].size + 1;
    }
    cells = outside + first_pixel + 1;
  }
};

template <class T>
class Planes {
 public:
  Planes(const Problem<T>& problem, int64_t capacity)
      : problem_(problem),
        layout_(problem.geometry),
        width_(problem.channels / problem.groups),
        capacity_(capacity),
        cells_(capacity * layout_.cells * problem.channels) {}

  // The planes of all images for one group.
  T* group(int64_t index) const { return &cells_[index * capacity_ * layout_.cells * width_]; }

  // Adds the cells that sampling `rows`, counted from the first image, is likely the first to read.
  void foresee(Range rows, Lookahead& lookahead) const {
    constexpr int64_t kLinesAhead = 6;
    const double cells_per_row = 1.0 * layout_.cells / problem_.geometry.positions;
    const int64_t first = rows.first * cells_per_row + kLinesAhead * layout_.steps[0];
    const int64_t plane = capacity_ * layout_.cells;
    if (first >= plane) return;
    const int64_t count = std::min<int64_t>(rows.count * cells_per_row, plane - first);
    lookahead.add(group(0) + first * width_, count * width_, problem_.groups, plane * width_);
  }

  // Fills the planes from `images` of x, or with zeros if `x` is null.
  void fill(const T* x, Range images, const Workers& workers) const {
    for_each_segment(images, workers, [&](int64_t pixel, int64_t cell, int64_t count, int64_t gap) {
      for (int64_t g = 0; g < problem_.groups; ++g) {
        T* to = group(g) + cell * width_;
        if (x)
          copy_pixels(to, width_, x + pixel * problem_.channels + g * width_, problem_.channels,
                      count);
        const int64_t written = x ? count : 0;
        std::fill_n(to + written * width_, (count + gap - written) * width_, T(0));
        if (pixel % problem_.geometry.pixels == 0) {
          std::fill_n(to - layout_.first_pixel * width_, layout_.first_pixel * width_, T(0));
        }
      }
    });
  }

  void drain(T* x, Range images, const Workers& workers) const {
    for_each_segment(images, workers, [&](int64_t pixel, int64_t cell, int64_t count, int64_t) {
      for (int64_t g = 0; g < problem_.groups; ++g) {
        copy_pixels(x + pixel * problem_.channels + g * width_, problem_.channels,
                    group(g) + cell * width_, width_, count);
      }
    });
  }

 private:
  static constexpr int64_t kTaskBytes = 128 << 10;

  void copy_pixels(T* to, int64_t to_step, const T* from, int64_t from_step, int64_t count) const {
    const int64_t width = width_;
    for (int64_t i = 0; i < count; ++i) copy(to + i * to_step, from + i * from_step, width);
  }

  // Within its plane. The pixel after the last gives the plane's end.
  int64_t cell_of(int64_t pixel) const {
    if (pixel == problem_.geometry.pixels) return layout_.cells;
    int64_t cell = layout_.first_pixel;
    for (int axis = problem_.geometry.rank - 1; axis >= 0; --axis) {
      cell += pixel % problem_.geometry.axes[axis].size * layout_.steps[axis];
      pixel /= problem_.geometry.axes[axis].size;
    }
    return cell;
  }

  // Calls `body(pixel, cell, count, gap)` for runs of pixels within a line; `gap` counts the border
  // cells that follow.
  template <class Body>
  void for_each_segment(Range images, const Workers& workers, const Body& body) const {
    const Geometry& geometry = problem_.geometry;
    const int64_t line = geometry.axes[geometry.rank - 1].size;
    const Range pixels{images.first * geometry.pixels, images.count * geometry.pixels};
    const int64_t size = ceil_div(kTaskBytes, problem_.channels * sizeof(T));
    workers.run(pixels.pieces(size), [&](int64_t task, int) {
      const Range piece = pixels.piece(task, size);
      for (int64_t pixel = piece.first; pixel < piece.end();) {
        const int64_t count = std::min(piece.end() - pixel, line - pixel % line);
        const int64_t image = pixel / geometry.pixels - images.first;
        const int64_t cell = cell_of(pixel % geometry.pixels);
        const int64_t gap = cell_of(pixel % geometry.pixels + count) - cell - count;
        body(pixel, image * layout_.cells + cell, count, gap);
        pixel += count;
      }
    });
  }

  const Problem<T>& problem_;
  PlaneLayout layout_;
  int64_t width_, capacity_;
  Buffer<T> cells_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
