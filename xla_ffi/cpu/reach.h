// Which pixels of an image's gradient a range of rows adds to, when other ranges add to it as well.
//
// The pixels that a range can reach are whole lines of the image. Offsets are mostly small, so
// these are little more than the lines of the range's own positions, and private sums for many
// ranges fit in the memory.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "cpu/scratch.h"
#include "cpu/stored.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

struct Reach {
  Range rows;
  int64_t image;
  Range pixels;  // Counted in the image.
  // Such a reach lies in memory of its own. The others of an image cover it, and do not overlap.
  bool is_private;
};

template <class T>
class ReachFinder {
 public:
  ReachFinder(const Problem<T>& problem, const Workers& workers)
      : grid_(problem.grid), rows_{0, problem.rows()} {
    const int64_t length = problem.offsets_shape.size() * grid_.rank;
    const bool cuts_images = problem.x_gradient && problem.images % workers.count() != 0;
    // Otherwise reading the offsets would cost more than reaches of whole images do.
    const bool pays = workers.count() * problem.image_size() > rows_.count * length;
    if (!cuts_images || !pays || grid_.normalized || grid_.level_count > 1) return;
    piece_rows_ = ceil_div(rows_.count, 4 * workers.count());
    moves_.resize(rows_.pieces(piece_rows_));
    workers.run(moves_.size(), [&](int64_t piece) {
      const Range own = rows_.piece(piece, piece_rows_);
      with_rank(grid_.rank, [&](auto rank) {
        moves_[piece] = first_axis_bounds<decltype(rank)::value>(
            problem.offsets + own.first * length, own.count * length);
      });
    });
  }

  // In the order of the rows. An image that lies within one row range has none.
  std::vector<Reach> reaches(const Problem<T>& problem, int64_t row_ranges) const {
    std::vector<Reach> all;
    const int64_t positions = grid_.positions;
    for (int64_t index = 0; problem.x_gradient && index < row_ranges; ++index) {
      const Range own = rows_.part(index, row_ranges);
      const int64_t first = own.first / positions, last = (own.end() - 1) / positions;
      for (int64_t image = first; image <= last; image += std::max<int64_t>(1, last - first)) {
        const Range rows = own.within({image * positions, positions});
        if (rows.count < positions) all.push_back({rows, image, reach(rows), true});
      }
    }
    place(all);
    return all;
  }

 private:
  struct Bounds {
    T low = std::numeric_limits<T>::infinity(), high = -std::numeric_limits<T>::infinity();

    // A NaN is passed over, since its sample reads no pixel.
    void take(T below, T above) { low = std::min(low, below), high = std::max(high, above); }
  };

  template <int Rank>
  static Bounds first_axis_bounds(const T* offsets, int64_t count) {
    constexpr int kCount = kLanes<T>;
    Bounds bounds;
    Vector<T> lows[Rank], highs[Rank];
    std::fill_n(lows, Rank, Vector<T>{} + bounds.low);
    std::fill_n(highs, Rank, Vector<T>{} + bounds.high);
    int64_t i = 0;
    for (; i + Rank * kCount <= count; i += Rank * kCount) {
      JAX_DCN_UNROLL
      for (int v = 0; v < Rank; ++v) {
        const auto values = load<kCount>(offsets + i + v * kCount);
        lows[v] = values < lows[v] ? values : lows[v];
        highs[v] = values > highs[v] ? values : highs[v];
      }
    }
    for (int lane = 0; lane < Rank * kCount; lane += Rank) {
      bounds.take(lows[lane / kCount][lane % kCount], highs[lane / kCount][lane % kCount]);
    }
    for (; i < count; i += Rank) bounds.take(offsets[i], offsets[i]);
    return bounds;
  }

  // Holds every pixel that these rows of one image read.
  Range reach(Range rows) const {
    const Range whole{0, grid_.pixels};
    if (moves_.empty()) return whole;
    Bounds move;
    for (int64_t piece = rows.first / piece_rows_; piece * piece_rows_ < rows.end(); ++piece) {
      move.take(moves_[piece].low, moves_[piece].high);
    }
    const Axis& down = grid_.axes[0];
    int64_t line = 1;
    for (int axis = 1; axis < grid_.rank; ++axis) line *= grid_.axes[axis].out;
    int64_t top = rows.first / line, bottom = (rows.end() - 1) / line;
    // An image's positions may go through its outputs several times.
    if (top / down.out != bottom / down.out) top = 0, bottom = down.out - 1;
    const double size = grid_.levels[0].sizes[0];
    const double low = down.base(top % down.out, 0) + std::floor(double{move.low});
    const double high = down.base(bottom % down.out, down.taps - 1) + std::floor(double{move.high});
    if (down.border > Border::kEdge && (low < 0 || high + 2 > size)) return whole;
    const double first = std::clamp(low, 0.0, size - 1);
    const double end = std::clamp(high + 2, first + 1, size);
    const int64_t pixels = grid_.pixels / grid_.levels[0].sizes[0];
    return {static_cast<int64_t>(first) * pixels, static_cast<int64_t>(end - first) * pixels};
  }

  // Lets as many reaches as it can add to the gradient itself, and widens those to cover it.
  void place(std::vector<Reach>& reaches) const {
    Reach* previous = nullptr;
    for (Reach& reach : reaches) {
      if (previous && previous->image != reach.image) previous = nullptr;
      const int64_t covered = previous ? previous->pixels.end() : 0;
      if (reach.pixels.first >= covered) {
        reach.pixels = {covered, reach.pixels.end() - covered};
        reach.is_private = false;
        previous = &reach;
      }
      if (reach.rows.end() % grid_.positions == 0) {
        previous->pixels.count = grid_.pixels - previous->pixels.first;
      }
    }
  }

  const Grid& grid_;
  const Range rows_;
  int64_t piece_rows_ = 0;
  std::vector<Bounds> moves_;  // Of the offsets on the first axis, for each piece of the rows.
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
