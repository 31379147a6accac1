// The pixels that a RoIAlign bin or a cubic sample reads, for the CPU and the CUDA kernels.
//
// The bin or the sample is called an *output*, and its pixels are its footprint. A footprint is
// separable: a pixel's weight is the product of one weight for each axis. So each axis is handled
// alone, by a *walk*, which yields that axis's pixels and weights in turn, each as a `Stop`.
//
// The code always has three axes. A problem with fewer gets leading axes of one pixel, which are
// called padding. jax_dcn/_backends/portable/footprints.py has the same rules in jnp.
#pragma once

#include "common/grid.h"

namespace jax_dcn {

// A pixel on one axis. `slope` is the derivative of its weight as the whole footprint moves, and
// `stretch` the derivative as the box's side grows while its low corner stays.
template <class Real>
struct Stop {
  int32_t pixel;
  Real weight, slope, stretch;
};

struct Map {
  int32_t sizes[kMaxRank];
  const void* pixels;
  void* gradient;  // In the dtype of the sums. Null if it is not wanted.

  JAX_DCN_ANYWHERE int64_t pixel_count() const { return int64_t{sizes[0]} * sizes[1] * sizes[2]; }
};

// The image that a row reads, counted over all parts. A map of -1 makes its outputs NaN.
struct Source {
  int32_t map;
  int64_t image;
};

// An output's place in its row.
struct Bin {
  int32_t number, along[kMaxRank];
};

// What RoIAlign and cubic sampling share. In RoIAlign a row is a box, with an output for each bin.
// In cubic sampling a row is a sample, with one output.
template <class Real>
struct Separable {
  int rank, map_count;
  Map maps[kMaxLevels];
  int64_t rows, images;  // Over all parts.
  int32_t image_rows;    // So many consecutive rows choose among the same `stacked` images.
  int32_t stacked, channels, bins[kMaxRank], bin_count;
  const Real* offsets;
  Real* offsets_gradient;
  // One of these is null: a pass with a cotangent is the backward pass.
  const void* cotangent;
  void* result;

  JAX_DCN_INLINE int first_axis() const { return kMaxRank - rank; }

  // The entry of the offsets or of their gradient, for an axis that is not padding.
  JAX_DCN_INLINE int64_t offset_index(int64_t row, const Bin& bin, int axis) const {
    return (row * bin_count + bin.number) * rank + (axis - first_axis());
  }
};

template <class Real>
class BinWalk {
 public:
  // The walk of a padding axis: its one pixel, with a weight of 1.
  JAX_DCN_INLINE BinWalk() {}

  JAX_DCN_INLINE BinWalk(Real start, Real side, Real move, int32_t bin, int32_t bins, int32_t ratio,
                         int32_t size)
      : is_nan(start != start || side != side || move != move), size_(size), pending_(0) {
    low_.weight = 0;
    if (!(is_near(start) && is_near(start + side) && is_near(move))) return;
    end_ = ratio;
    if (ratio == 0 && side > 0) {  // In integers, so that no rounding can add a sample.
      const uint32_t whole = static_cast<uint32_t>(side);
      end_ = (whole - (static_cast<Real>(whole) == side)) / bins + 1;
    }
    if (end_ == 0) return;
    count_ = static_cast<Real>(end_);
    share_ = 1 / count_;
    length_ = side / static_cast<Real>(bins);
    start_ = start + rounded_product(static_cast<Real>(bin), length_) + rounded_product(move, side);
    place_step_ = share_ / static_cast<Real>(bins);
    first_place_ = static_cast<Real>(bin) / static_cast<Real>(bins) + move;
    if (ratio == 0 && end_ > kFewSamples) {  // So that a huge box costs no more than its map.
      const Real spacing = length_ * share_;
      sample_ = clamped((-1 - start_) / spacing - 2);
      end_ = clamped((static_cast<Real>(size) - start_) / spacing + 2);
    }
  }

  bool is_nan = false;

  // Yields the next pixel, or returns false. A sample weights two pixels, `low_` and `high_`, and
  // neighbouring samples may share them. So a pixel is yielded only after the last sample in its
  // cell has been added.
  JAX_DCN_INLINE bool next(Stop<Real>& stop) {
    for (; sample_ < end_; ++sample_) {
      const Real nth = static_cast<Real>(sample_) + Real{0.5};
      const Real position = start_ + nth * length_ / count_;
      if (!(position >= -1 && position <= static_cast<Real>(size_))) continue;
      const int32_t whole = static_cast<int32_t>(position);
      const int32_t cell = position < 0 ? 0 : whole < size_ ? whole : size_ - 1;
      if (pending_ && cell != low_.pixel) break;
      low_.pixel = cell;
      pending_ = cell < size_ - 1 ? 2 : 1;
      // A sample beyond the first or the last pixel is moved onto it, and so has no slope.
      const bool between = position >= 0 && pending_ == 2;
      const Real fraction = between ? position - static_cast<Real>(cell) : 0;
      const Real slope = between ? share_ : 0;
      const Real stretch = slope * (first_place_ + nth * place_step_);
      low_.weight += (1 - fraction) * share_, low_.slope -= slope, low_.stretch -= stretch;
      high_.weight += fraction * share_, high_.slope += slope, high_.stretch += stretch;
    }
    if (!pending_) return false;
    --pending_;
    stop = low_;
    low_ = {stop.pixel + 1, high_.weight, high_.slope, high_.stretch};
    high_ = {};
    return true;
  }

  template <class Body>
  JAX_DCN_INLINE void for_each(Body body) {
    for (Stop<Real> stop; next(stop);) body(stop);
  }

 private:
  static constexpr uint32_t kFewSamples = 8;

  JAX_DCN_INLINE static bool is_near(Real value) {
    return value > Real{-kMaxExtent} && value < Real{kMaxExtent};
  }

  JAX_DCN_INLINE uint32_t clamped(Real sample) const {
    return sample <= 0 ? 0 : sample < count_ ? static_cast<uint32_t>(sample) : end_;
  }

  int32_t size_ = 1, pending_ = 1;  // How many of `low_` and `high_` are yet to be yielded.
  uint32_t sample_ = 0, end_ = 0;
  Real start_ = 0, length_ = 0, count_ = 1, share_ = 1;
  Real first_place_ = 0, place_step_ = 0;  // Where the samples lie, in units of the box.
  Stop<Real> low_{0, 1, 0, 0}, high_{};
};

template <class Number>
struct Bins : Separable<Number> {
  using Real = Number;
  using Walk = BinWalk<Real>;

  int32_t ratio;  // 0 is adaptive.
  const Real* boxes;
  Real* boxes_gradient;
  const int32_t* sources;

  // The most pixels that a walk yields. Adaptive samples ascend, so they yield each pixel once.
  int64_t most_stops(int32_t size) const { return ratio ? 2 * int64_t{ratio} : size; }
  bool wants_slopes() const { return boxes_gradient || this->offsets_gradient; }
  // Whether a box's bins lie on a grid, so that the bins of one line share their other axes' walks.
  bool bins_line_up() const { return !this->offsets; }

  // `sources` may lie on a GPU, where no handler can check it, so each entry is checked here.
  JAX_DCN_INLINE Source source(int64_t row) const {
    const int32_t image = sources ? sources[2 * row] : 0, map = sources ? sources[2 * row + 1] : 0;
    if (image < 0 || image >= this->stacked || map < 0 || map >= this->map_count) return {-1, 0};
    return {map, row / this->image_rows * this->stacked + image};
  }

  JAX_DCN_INLINE Walk walk(int64_t row, const Bin& bin, int axis, int32_t size) const {
    if (axis < this->first_axis()) return {};
    const Real* box = boxes + box_index(row, axis);
    const Real move = this->offsets ? this->offsets[this->offset_index(row, bin, axis)] : 0;
    return {box[0], box[this->rank], move, bin.along[axis], this->bins[axis], ratio, size};
  }

  // Calls `add(address, value)` with one output's share of each gradient, on one axis.
  template <class Add>
  JAX_DCN_INLINE void pull_back(int64_t row, const Bin& bin, int axis, Real slope, Real stretch,
                                Add add) const {
    const int64_t start = box_index(row, axis), side = start + this->rank;
    if (boxes_gradient) add(boxes_gradient + start, slope), add(boxes_gradient + side, stretch);
    // A box that is not finite has no slope, and must not turn it into NaN.
    if (this->offsets_gradient && slope != 0) {
      add(this->offsets_gradient + this->offset_index(row, bin, axis), slope * boxes[side]);
    }
  }

 private:
  JAX_DCN_INLINE int64_t box_index(int64_t row, int axis) const {
    return row * 2 * this->rank + (axis - this->first_axis());
  }
};

template <class Real>
class CubicWalk {
 public:
  // The walk of a padding axis: a sample that lies on its one pixel.
  JAX_DCN_INLINE CubicWalk() {}

  // The four pixels are those of linear samples a pixel before and a pixel after.
  JAX_DCN_INLINE CubicWalk(const Grid& grid, int axis, Real offset, int32_t base, int32_t size,
                           bool is_spline)
      : is_nan(offset != offset), is_spline_(is_spline) {
    // Most samples lie far enough inside that no border rule applies.
    auto before = locate<false>(grid, axis, offset, base - 1, size);
    auto after = before;
    after.low += 2, after.high += 2;
    if (before.low < 0 || after.low >= size - 1) {
      before = locate<true>(grid, axis, offset, base - 1, size);
      after = locate<true>(grid, axis, offset, base + 1, size);
    }
    pixels_[0] = before.low, pixels_[1] = before.high;
    pixels_[2] = after.low, pixels_[3] = after.high;
    fraction_ = before.fraction;
  }

  bool is_nan = false;

  JAX_DCN_INLINE bool next(Stop<Real>& stop) {
    while (nth_ < 4) {
      // The array is moved down by one, since a GPU cannot index its registers at run time.
      stop = stop_at(nth_++, pixels_[0]);
      pixels_[0] = pixels_[1], pixels_[1] = pixels_[2], pixels_[2] = pixels_[3];
      if (stop.pixel >= 0) return true;
    }
    return false;
  }

  // Calls `body(stop)` for all that `next` would yield, with no loop left at run time.
  template <class Body>
  JAX_DCN_INLINE void for_each(Body body) const {
    JAX_DCN_UNROLL
    for (int nth = 0; nth < 4; ++nth) {
      if (pixels_[nth] >= 0) body(stop_at(nth, pixels_[nth]));
    }
  }

 private:
  static constexpr Real kA = -0.75;  // The parameter of Keys' kernel, as in PyTorch.

  JAX_DCN_INLINE Stop<Real> stop_at(int nth, int32_t pixel) const {
    // The distance to the closer of the two middle pixels.
    const Real d = nth < 2 ? fraction_ : 1 - fraction_, rest = 1 - d;
    const bool outer = nth == 0 || nth == 3;
    Real weight, slope;
    if (is_spline_) {
      weight = outer ? rest * rest * rest * (Real{1} / 6) : (d / 2 - 1) * d * d + Real{2} / 3;
      slope = outer ? -rest * rest / 2 : (Real{1.5} * d - 2) * d;
    } else {
      weight = outer ? kA * d * rest * rest : ((kA + 2) * d - (kA + 3)) * d * d + 1;
      slope = outer ? kA * rest * (1 - 3 * d) : (3 * (kA + 2) * d - 2 * (kA + 3)) * d;
    }
    return {pixel, weight, nth < 2 ? slope : -slope, 0};
  }

  bool is_spline_ = false;
  int32_t pixels_[4] = {-1, 0, -1, -1}, nth_ = 0;
  Real fraction_ = 0;
};

template <class Number>
struct CubicSamples : Separable<Number> {
  using Real = Number;
  using Walk = CubicWalk<Real>;

  Grid grid;
  const int32_t* origins;  // See `Buffers::origins`.
  int32_t part_rows;
  bool is_spline;  // The weights are then the cubic B-spline's, and otherwise Keys'.

  int64_t most_stops(int32_t) const { return 4; }
  bool wants_slopes() const { return this->offsets_gradient; }
  bool bins_line_up() const { return false; }
  JAX_DCN_INLINE Source source(int64_t row) const { return {0, row / this->image_rows}; }

  JAX_DCN_INLINE Walk walk(int64_t row, const Bin& bin, int axis, int32_t size) const {
    const int own = axis - this->first_axis();
    if (own < 0) return {};
    uint32_t position = 0;
    if (grid.axes[own].stride) {
      position = static_cast<uint32_t>(row % this->image_rows);
      for (int later = own + 1; later < grid.rank; ++later) position /= grid.axes[later].out;
      position %= grid.axes[own].out;
    }
    const Real offset = this->offsets[this->offset_index(row, bin, axis)];
    int32_t base = grid.axes[own].base(position, 0);
    if (origins) base += grid.axes[own].origin(origins[row / part_rows * grid.rank + own]);
    return {grid, own, offset, base, size, is_spline};
  }

  template <class Add>
  JAX_DCN_INLINE void pull_back(int64_t row, const Bin& bin, int axis, Real slope, Real,
                                Add add) const {
    add(this->offsets_gradient + this->offset_index(row, bin, axis), slope);
  }
};

// The derivatives of one output's product with its cotangent.
template <class Real>
struct Slopes {
  Real shift[kMaxRank] = {}, stretch[kMaxRank] = {};

  // `dot` is the product of the cotangent with the pixel at these stops.
  JAX_DCN_INLINE void add(const Stop<Real>& a, const Stop<Real>& b, const Stop<Real>& c, Real dot) {
    const Real on_a = b.weight * c.weight * dot, on_b = a.weight * c.weight * dot;
    const Real on_c = a.weight * b.weight * dot;
    shift[0] += a.slope * on_a, stretch[0] += a.stretch * on_a;
    shift[1] += b.slope * on_b, stretch[1] += b.stretch * on_b;
    shift[2] += c.slope * on_c, stretch[2] += c.stretch * on_c;
  }
};

}  // namespace jax_dcn
