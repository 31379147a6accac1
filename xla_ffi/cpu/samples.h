// The cells and weights of a block of samples: a few output positions, all taps, one offset group.
// They are worked out many at a time, which matters most when a group has few channels.
#pragma once

#include "cpu/planes.h"

#ifdef __clang__
#define JAX_DCN_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define JAX_DCN_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// What the loops over channels need. Passed by value, so that it stays in registers.
template <class T, int Rank>
struct Located {
  int64_t rows, taps, width;
  const int32_t* cells;
  const T* weights;  // (corners, stride), with the mask applied.
  int64_t stride;
  int64_t corner_step[1 << Rank];  // In elements of a plane.
};

template <class T, int Rank>
class Samples {
 public:
  static constexpr int kCorners = 1 << Rank;

  explicit Samples(const Problem<T>& problem)
      : problem_(problem),
        layout_(problem.geometry),
        taps_(problem.geometry.taps),
        block_rows_(std::max<int64_t>(1, kBlockSamples / taps_)),
        stride_(padded_stride<int32_t>(block_rows_ * taps_ + kSlack)),
        tap_bases_(Rank * (taps_ + kSlack)),
        integers_((Rank + 2) * stride_),
        reals_((2 * Rank + 1 + 2 * kCorners) * stride_) {
    // Whole vectors are processed, so the slack must hold numbers.
    std::fill_n(tap_bases_.data(), Rank * (taps_ + kSlack), 0);
    std::fill_n(integers_.data(), (Rank + 2) * stride_, 0);
    std::fill_n(reals_.data(), (2 * Rank + 1 + 2 * kCorners) * stride_, T(0));
    std::fill_n(mask(), stride_, T(1));
    for (int32_t tap = 0; tap < taps_; ++tap) {
      for (int32_t axis = Rank - 1, rest = tap; axis >= 0; --axis) {
        const Axis& along = problem.geometry.axes[axis];
        tap_bases_[axis * (taps_ + kSlack) + tap] = along.base(0, rest % along.taps);
        rest /= along.taps;
      }
    }
  }

  // Calls `body(block, group, located)` over `rows`, for planes that begin with `first_image`.
  template <class Body>
  void for_each_block(Range rows, Range groups, int64_t first_image, const Body& body) {
    const int64_t size = ceil_div(rows.count, rows.pieces(block_rows_));
    for (int64_t index = 0; index < rows.pieces(size); ++index) {
      const Range block = rows.piece(index, size);
      set_bases(block, first_image);
      for (int64_t group = groups.first; group < groups.end(); ++group) {
        const auto located = locate_group(block, group);
        if (group + 1 < groups.end()) {
          prefetch(block, group + 1);
        } else if (block.end() < rows.end()) {
          prefetch(rows.piece(index + 1, size), groups.first);
        }
        body(block, group, located);
      }
    }
  }

  // (samples, corners): each corner's pixel times the cotangent, summed over the group's channels.
  T* dots() const { return weights() + kCorners * stride_; }

  // Turns `dots` into the block's offset and mask gradients.
  void write_gradients(Range block, int64_t group) {
    T *const offsets_out = offsets(), *const mask_out = weights();
    const T *const all_dots = dots(), *const all_fractions = fractions(), *const masks = mask();
    const int64_t stride = stride_, count = round_up(block.count * taps_, kSlack);
    JAX_DCN_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) {
      T fraction[Rank], values[kCorners];
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) fraction[axis] = all_fractions[axis * stride + i];
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        values[corner] = all_dots[i * kCorners + corner];
      }
      mask_out[i] = interpolate(fraction, values);
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        offsets_out[i * Rank + axis] = masks[i] * interpolate(fraction, values, axis);
      }
    }
    put(problem_.offsets_gradient, offsets_out, block, group, taps_ * Rank);
    put(problem_.mask_gradient, mask_out, block, group, taps_);
  }

 private:
  static constexpr int64_t kBlockSamples = 320;  // The tables then fit the first-level cache.
  static constexpr int kSlack = kLanes<int32_t>;

  int32_t* bases() const { return integers_.data(); }  // (Rank, stride)
  int32_t* origins() const { return bases() + Rank * stride_; }
  int32_t* cells() const { return origins() + stride_; }
  T* offsets() const { return reals_.data(); }                 // (samples, Rank)
  T* fractions() const { return offsets() + Rank * stride_; }  // (Rank, stride)
  T* mask() const { return fractions() + Rank * stride_; }
  T* weights() const { return mask() + stride_; }

  void get(T* to, const T* field, Range block, int64_t group, int64_t length) const {
    if (!field) return;
    const int64_t step = problem_.groups * length;
    field += block.first * step + group * length;
    for (int64_t row = 0; row < block.count; ++row)
      copy(to + row * length, field + row * step, length);
  }

  void put(T* field, const T* from, Range block, int64_t group, int64_t length) const {
    if (!field) return;
    const int64_t step = problem_.groups * length;
    field += block.first * step + group * length;
    for (int64_t row = 0; row < block.count; ++row)
      copy(field + row * step, from + row * length, length);
  }

  // One group's offsets are too scattered for the processor to foresee.
  void prefetch(Range block, int64_t group) const {
    for (int64_t row = block.first; row < block.end(); ++row) {
      const int64_t last = (row * problem_.groups + group + 1) * taps_ - 1;
      __builtin_prefetch(problem_.offsets + last * Rank, 0, 2);
      if (problem_.mask) __builtin_prefetch(problem_.mask + last, 0, 2);
      if (problem_.offsets_gradient)
        __builtin_prefetch(problem_.offsets_gradient + last * Rank, 0, 2);
      if (problem_.mask_gradient) __builtin_prefetch(problem_.mask_gradient + last, 0, 2);
    }
  }

  void set_bases(Range block, int64_t first_image) {
    const Geometry geometry = problem_.geometry;
    const int64_t taps = taps_, stride = stride_;
    int32_t out[Rank], image = block.first;
    for (int axis = Rank - 1; axis >= 0; --axis) {
      out[axis] = image % geometry.axes[axis].out;
      image /= geometry.axes[axis].out;
    }
    image -= first_image;
    for (int64_t row = 0; row < block.count; ++row) {
      // Each row's last vector spills into the next row, which then overwrites it.
      for (int64_t tap = 0; tap < taps; tap += kSlack) {
        JAX_DCN_UNROLL
        for (int axis = 0; axis < Rank; ++axis) {
          const auto first = load<kSlack>(&tap_bases_[axis * (taps + kSlack) + tap]);
          store(bases() + axis * stride + row * taps + tap,
                first + out[axis] * geometry.axes[axis].stride);
        }
        store(origins() + row * taps + tap, Vector<int32_t>{} + image * layout_.cells);
      }
      int axis = Rank - 1;
      while (axis >= 0 && ++out[axis] == geometry.axes[axis].out) out[axis--] = 0;
      image += axis < 0;
    }
  }

  Located<T, Rank> locate_group(Range block, int64_t group) {
    get(offsets(), problem_.offsets, block, group, taps_ * Rank);
    get(mask(), problem_.mask, block, group, taps_);
    locate_all(block);
    const int64_t width = problem_.channels / problem_.groups;
    Located<T, Rank> located{block.count, taps_, width, cells(), weights(), stride_, {}};
    for (int corner = 0; corner < kCorners; ++corner) {
      for (int axis = 0; axis < Rank; ++axis) {
        located.corner_step[corner] += is_high<Rank>(corner, axis) * layout_.steps[axis] * width;
      }
    }
    return located;
  }

  void locate_all(Range block) {
    constexpr int kCount = kLanes<T>;
    using Narrow = Vector<int32_t, kCount>;
    using Int = decltype(Vector<T>{} < Vector<T>{});
    const Geometry geometry = problem_.geometry;
    const PlaneLayout layout = layout_;
    const int32_t *const all_bases = bases(), *const all_origins = origins();
    const T *const pairs = offsets(), *const masks = mask();
    int32_t* const all_cells = cells();
    T *const by_axis = fractions(), *const all_weights = weights();
    const int64_t stride = stride_, count = round_up(block.count * taps_, kSlack);
    JAX_DCN_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) {
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) by_axis[axis * stride + i] = pairs[i * Rank + axis];
    }
    for (int64_t i = 0; i < count; i += kCount) {
      Vector<T> fraction[Rank];
      Int cell = Int{} + layout.first_pixel, inside = ~Int{};
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        const auto at = locate(load<kCount>(by_axis + axis * stride + i),
                               convert<Int>(load<kCount>(all_bases + axis * stride + i)),
                               geometry.axes[axis].size, geometry.open_border);
        cell += (at.cell & at.inside) * layout.steps[axis];
        inside &= at.inside;
        store(by_axis + axis * stride + i, fraction[axis] = at.fraction);
      }
      cell = (cell & inside) | (layout.outside & ~inside);
      store(all_cells + i, load<kCount>(all_origins + i) + convert<Narrow>(cell));
      const Vector<T> scale = load<kCount>(masks + i);
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        store(all_weights + corner * stride + i, scale * corner_weight(fraction, corner));
      }
    }
  }

  const Problem<T>& problem_;
  PlaneLayout layout_;
  int64_t taps_, block_rows_, stride_;
  Buffer<int32_t> tap_bases_, integers_;
  Buffer<T> reals_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
