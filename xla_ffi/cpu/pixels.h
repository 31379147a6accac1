// The pixels of a slab of images, where samples read them or add to their gradient.
//
// That is x itself, unless the plan copies it into planes (see planes.h).
#pragma once

#include "cpu/lookahead.h"
#include "cpu/planes.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// Where one group's channels lie: for pixel p of the slab, at `first + p * step` bytes.
struct GroupAddress {
  uintptr_t first;
  uint32_t step;
};

// `E` is const for an operand.
template <class E>
class Pixels {
  using Element = std::remove_const_t<E>;

 public:
  // Only the channels in `channel_range` are copied or cleared.
  template <class T, class S>
  Pixels(const ProblemOf<T, S>& problem, const Plan& plan, E* whole, Range channel_range)
      : grid_(problem.grid),
        whole_(whole),
        channels_(problem.channels),
        width_(problem.width()),
        channel_range_(channel_range),
        groups_(channel_range.in_units(width_)),
        layout_(problem, plan.slab_images),
        planes_(whole && plan.has_planes ? groups_.count * layout_.size : 0) {}

  Element* plane(int64_t group) const { return &planes_[(group - groups_.first) * layout_.size]; }

  // Without planes.
  GroupAddress group(int64_t index) const {
    const auto step = static_cast<uint32_t>(channels_ * sizeof(E));
    return {reinterpret_cast<uintptr_t>(first_ + index * width_) - open_.first * step, step};
  }

  // Opens some pixels of the slab that starts at `image`: with the operand's values, or with zeros
  // for a gradient. They lie in the whole array, unless they are given a `place`.
  void open(int64_t image, Range pixels, const Workers& workers, E* place = nullptr) {
    if (!whole_) return;
    first_ = place ? place : whole_ + (image * grid_.pixels + pixels.first) * channels_;
    open_ = pixels;
    if (planes_.data()) {
      for_each_piece(workers, [&](Range piece) { fill_planes(piece); });
    } else if constexpr (!std::is_const_v<E>) {
      for_each_piece(workers, [&](Range piece) {
        if (channel_range_.count == channels_) {
          std::fill_n(at(piece.first), piece.count * channels_, 0);
          return;
        }
        for (int64_t pixel = piece.first; pixel < piece.end(); ++pixel) {
          std::fill_n(at(pixel) + channel_range_.first, channel_range_.count, 0);
        }
      });
    }
  }

  // Ends a slab of a gradient.
  void close(const Workers& workers) const {
    if (!planes_.data()) return;
    for_each_piece(workers, [&](Range piece) {
      for_each_line(piece, [&](int64_t pixel, Range line) {
        for (int64_t g = groups_.first; g < groups_.end(); ++g) {
          copy_rows(at(pixel) + g * width_, channels_, plane(g) + line.first, width_, line.count,
                    width_);
        }
      });
    });
  }

  // Adds the pixels of the open slab that sampling `positions` is likely the first to reach. A
  // segment of reordered rows reaches further to each side, and over as many lines as the stride.
  void foresee(Range images, Range positions, bool is_reordered, Lookahead& lookahead) const {
    constexpr int64_t kLinesAhead = 6, kToEachSide = 4;
    const double per_position = 1.0 * grid_.pixels / grid_.positions;
    if (!first_ || per_position > grid_.taps) return;
    const int64_t line = grid_.pixels / grid_.levels[0].sizes[0];
    const auto add = [&](int64_t first, int64_t count) {
      const Range ahead = open_.within({first + kLinesAhead * line, count});
      if (ahead.count <= 0) return;
      if (!planes_.data()) return lookahead.add(at(ahead.first), ahead.count * channels_);
      const int64_t from = layout_.line_from(ahead.first).first;
      for (int64_t g = groups_.first; g < groups_.end(); ++g) {
        lookahead.add(plane(g) + from, ahead.count * width_);
      }
    };
    const int64_t first = positions.first - images.first * grid_.positions;
    if (!is_reordered) return add(first * per_position, positions.count * per_position);
    const Axis &down = grid_.axes[0], &across = grid_.axes[1];
    const int64_t top = first % grid_.positions / across.out % down.out * down.stride;
    const int64_t left =
        first / grid_.positions * grid_.pixels + first % across.out * across.stride;
    for (int64_t y = top; y < std::min<int64_t>(top + down.stride, grid_.pixels / line); ++y) {
      add(y * line + left - kToEachSide, positions.count * across.stride + 2 * kToEachSide);
    }
  }

 private:
  static constexpr int64_t kPieceSize = (16 << 10) / sizeof(E);

  E* at(int64_t pixel) const { return first_ + (pixel - open_.first) * channels_; }

  // Calls `body(pixels)` for pieces of the open pixels that fit the first-level cache.
  template <class Body>
  void for_each_piece(const Workers& workers, const Body& body) const {
    const int64_t size = ceil_div(kPieceSize, channel_range_.count), task_size = 8 * size;
    workers.run(open_.pieces(task_size), [&](int64_t task) {
      const Range own = open_.piece(task, task_size);
      for (int64_t index = 0; index < own.pieces(size); ++index) body(own.piece(index, size));
    });
  }

  // Calls `body(first pixel, line)` for each part of a line, given as its index and its pixels.
  template <class Body>
  void for_each_line(Range pixels, const Body& body) const {
    for (int64_t pixel = pixels.first; pixel < pixels.end();) {
      Range line = layout_.line_from(pixel);
      line.count = std::min(line.count, pixels.end() - pixel);
      body(pixel, line);
      pixel += line.count;
    }
  }

  // Writes some pixels and the zeros before each. Around the open ones, it clears all that their
  // samples can reach.
  void fill_planes(Range pixels) const {
    const int64_t margin = layout_.margin;
    const auto clear = [&](int64_t first, int64_t end) {
      for (int64_t g = groups_.first; first < end && g < groups_.end(); ++g) {
        std::fill(plane(g) + first, plane(g) + end, Element{});
      }
    };
    const auto after = [&](int64_t pixel) { return layout_.line_from(pixel).first + width_; };
    const bool starts = pixels.first == open_.first;
    if (starts) clear(0, margin);
    int64_t done = starts ? after(pixels.first) - width_ - margin : after(pixels.first - 1);
    if constexpr (std::is_const_v<E>) {
      for_each_line(pixels, [&](int64_t pixel, Range line) {
        clear(done, line.first);
        for (int64_t g = groups_.first; g < groups_.end(); ++g) {
          copy_rows(plane(g) + line.first, width_, at(pixel) + g * width_, channels_, line.count,
                    width_);
        }
        done = line.first + line.count * width_;
      });
    }
    clear(done, after(pixels.end() - 1) + (pixels.end() == open_.end()) * margin);
  }

  const Grid& grid_;
  E *whole_, *first_ = nullptr;
  int64_t channels_, width_;
  Range channel_range_, groups_, open_{};
  const Planes layout_;
  Scratch<Element> planes_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
