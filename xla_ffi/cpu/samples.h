// Locates samples: works out the pixels at their corners, and the weights of those pixels.
//
// One step locates a few rows (output positions), with all of their taps, for one offset group or
// for several narrow ones. Each lane of a vector has one sample. The results go into tables that
// the loops over channels then read (see channels.h).
#pragma once

#include "cpu/fields.h"
#include "cpu/pixels.h"

#ifdef __clang__
#define JAX_DCN_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define JAX_DCN_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// About so many samples are located in one step, so that their tables fit the first-level cache.
constexpr int64_t kLocatedSamples = 256;

// The located samples, as the loops over channels see them. It is passed by value, so that it stays
// in registers.
template <class T>
struct Located {
  int64_t rows, taps, stride, corners;
  // The address of the group's first channel at each corner of each sample: (corners, stride). In
  // planes (see planes.h) there is one for each corner, to which a sample adds its index.
  const uintptr_t* addresses;
  const int32_t* indices;  // In planes, one for each sample. Otherwise null.
  const T* weights;        // (corners, stride), with the mask applied.

  template <class E, bool InPlanes>
  JAX_DCN_INLINE E* pixel(int corner, int64_t sample) const {
    if (InPlanes) return reinterpret_cast<E*>(addresses[corner]) + indices[sample];
    return reinterpret_cast<E*>(addresses[corner * stride + sample]);
  }
};

// A run of channels for each row and tap.
template <class E>
struct Runs {
  E* data;
  int64_t row_stride, tap_stride;

  E* at(int64_t row, int64_t tap) const { return data + row * row_stride + tap * tap_stride; }
};

// Samples have two sets of corners: one for the samples' values, and then one for their derivatives
// in the direction of the offsets' and the mask's tangents.
enum class Set { kPlain, kMoved };

template <class T, int Rank>
class Samples {
 public:
  static constexpr int kCorners = 1 << Rank;

  // Groups that are located together count as one group that has the taps of them all. Each such
  // tap reads the channels of its own group.
  Samples(const Problem<T>& problem, const Plan& plan)
      : problem_(problem),
        has_planes_(plan.has_planes),
        planes_(problem, plan.slab_images),
        groups_(plan.groups_located_together),
        taps_(groups_ * problem.grid.taps),
        offsets_field_(problem.offsets_shape, problem.grid.taps, groups_),
        mask_field_(problem.mask_shape, problem.grid.taps, groups_),
        most_rows_(ceil_div(kLocatedSamples, taps_)),
        stride_(padded_stride<int32_t>(most_rows_ * taps_ + kSlack)),
        integers_(kIntegerTables * stride_),
        reals_(kRealTables * stride_),
        addresses_(2 * kCorners * stride_),
        outside_(2 * round_up(problem.width(), kCacheLine)) {
    // Loops run over whole vectors, so a table's slack, after its last sample, must hold numbers.
    std::fill_n(integers_.data(), kIntegerTables * stride_, 0);
    std::fill_n(sizes(), Rank * stride_, 1);
    std::fill_n(reals_.data(), kRealTables * stride_, T(0));
    std::fill_n(mask(), stride_, T(1));
    std::fill_n(outside_.data(), 2 * round_up(problem.width(), kCacheLine), T(0));
    describe_line();
  }

  // Locates `rows`, a few at a time, and calls `body(located rows, group)` for each group.
  template <class Body>
  void locate_each(Range rows, Range groups, int64_t first_image, const Body& body) {
    const int64_t size = ceil_div(rows.count, rows.pieces(most_rows_));
    first_group_ = groups.first;
    for (int64_t index = 0; index < rows.pieces(size); ++index) {
      rows_ = rows.piece(index, size);
      set_bases(first_image);
      for (int64_t group = groups.first; group < groups.end(); group += groups_) {
        locate_group(group);
        body(rows_, group);
      }
    }
  }

  // Gives one set of corners their addresses in `pixels`. A corner outside the image gets the
  // address of a spare pixel: zeros for reading, or a sum that nobody uses for adding.
  template <class E>
  Located<T> in(const Pixels<E>& pixels, int64_t group, Set set) {
    const int64_t first = set == Set::kMoved ? kCorners : 0;
    uintptr_t* const addresses = &addresses_[has_planes_ ? first : first * stride_];
    if (has_planes_) {
      for (int corner = 0; corner < kCorners; ++corner) {
        const auto* const pixel = pixels.plane(group) + planes_.distance<Rank>(corner);
        addresses[corner] = reinterpret_cast<uintptr_t>(pixel);
      }
    } else {
      const int64_t skipped = std::is_const_v<E> ? 0 : round_up(problem_.width(), kCacheLine);
      point(pixels.group(group), sizeof(E), reinterpret_cast<uintptr_t>(&outside_[skipped]),
            addresses);
    }
    const int32_t* const indices = has_planes_ ? this->pixels() : nullptr;
    return {rows_.count, taps_, stride_, kCorners, addresses, indices, weights() + first * stride_};
  }

  // (samples, corners): each corner's pixel times the cotangent, summed over the group's channels.
  T* dots() const { return weights() + 2 * kCorners * stride_; }

  // Turns `dots` into the located rows' offset and mask gradients.
  void write_gradients(int64_t group) {
    problem_.offsets_tangent ? interpolate_dots<true>() : interpolate_dots<false>();
    offsets_field_.put(problem_.offsets_gradient, interleaved(), rows_, group, first_group_);
    mask_field_.put(problem_.mask_gradient, weights(), rows_, group, first_group_);
  }

  // A group of one channel has no vector of channels, so the next three functions take vectors of
  // samples. They use the plain set of corners, of which a nearest sample has only the first.

  void blend_scalars(const Located<T> x, Runs<T> columns) const {
    T* const values = dots();
    const T* const all_weights = weights();
    const int64_t stride = stride_, end = count();
    const bool nearest = problem_.grid.nearest;
    for (int64_t i = 0; i < end; i += kLanes<T>) {
      Vector<T> sum{};
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        if (corner && nearest) break;
        const int64_t at = corner * stride + i;
        sum += load<kLanes<T>>(all_weights + at) * gather(x, corner, i);
      }
      store<kLanes<T>>(values + i, sum);
    }
    for_each_scalar(columns, [&](int64_t index, T& column) { column = values[index]; });
  }

  // Writes the located rows' offset and mask gradients.
  void pull_back_scalars(const Located<T> x, Runs<const T> cotangent, int64_t group) {
    T *const incoming = dots(), *const slopes = tangents();
    for_each_scalar(cotangent, [&](int64_t index, T value) { incoming[index] = value; });
    const int64_t stride = stride_, end = count();
    for (int64_t i = 0; i < end; i += kLanes<T>) {
      Vector<T> fraction[Rank], values[kCorners];
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        values[corner] = gather(x, corner, i) * load<kLanes<T>>(incoming + i);
      }
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        fraction[axis] = load<kLanes<T>>(fractions() + axis * stride + i);
      }
      store<kLanes<T>>(incoming + i, interpolate<false>(fraction, fraction, values));
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        auto scale = load<kLanes<T>>(mask() + i);
        if (problem_.grid.normalized) {
          scale *= convert<Vector<T>>(load<kLanes<T>>(sizes() + axis * stride + i));
        }
        store<kLanes<T>>(slopes + axis * stride + i,
                         scale * interpolate<false>(fraction, fraction, values, 1 << axis));
      }
    }
    T* const offsets_out = interleaved();
    JAX_DCN_INDEPENDENT
    for (int64_t i = 0; i < end; ++i) {
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis)
        offsets_out[i * Rank + axis] = slopes[axis * stride + i];
    }
    offsets_field_.put(problem_.offsets_gradient, offsets_out, rows_, group, first_group_);
    mask_field_.put(problem_.mask_gradient, incoming, rows_, group, first_group_);
  }

  void scatter_scalars(const Located<T> gradient, Runs<const T> cotangent) const {
    const bool nearest = problem_.grid.nearest;
    for_each_scalar(cotangent, [&](int64_t index, T incoming) {
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        if (corner && nearest) break;
        T* const pixel = gradient.indices ? gradient.template pixel<T, true>(corner, index)
                                          : gradient.template pixel<T, false>(corner, index);
        *pixel += gradient.weights[corner * gradient.stride + index] * incoming;
      }
    });
  }

 private:
  // Separate loads, because a gather instruction is slower than they are on many processors.
  JAX_DCN_INLINE static Vector<T> gather(const Located<T>& x, int corner, int64_t first) {
    constexpr auto kAll = std::make_index_sequence<kLanes<T>>();
    return x.indices ? gather<true>(x, corner, first, kAll) : gather<false>(x, corner, first, kAll);
  }
  template <bool InPlanes, size_t... Lanes>
  JAX_DCN_INLINE static Vector<T> gather(const Located<T>& x, int corner, int64_t first,
                                         std::index_sequence<Lanes...>) {
    return Vector<T>{*x.template pixel<const T, InPlanes>(corner, first + Lanes)...};
  }

  // Calls `body(index, entry)` for each located sample.
  template <class E, class Body>
  JAX_DCN_INLINE void for_each_scalar(Runs<E> runs, const Body& body) const {
    const int64_t rows = rows_.count, taps = taps_;
    if (taps == 1 && runs.row_stride == 1) {
      for (int64_t row = 0; row < rows; ++row) body(row, runs.data[row]);
      return;
    }
    for (int64_t row = 0, index = 0; row < rows; ++row) {
      E* const entries = runs.at(row, 0);
      if (runs.tap_stride == 1) {
        for (int64_t tap = 0; tap < taps; ++tap) body(index++, entries[tap]);
      } else {
        for (int64_t tap = 0; tap < taps; ++tap) body(index++, entries[tap * runs.tap_stride]);
      }
    }
  }

  static constexpr int kSlack = kLanes<int32_t>;
  static constexpr int kIntegerTables = 3 * Rank + 3 + kCorners;
  static constexpr int kRealTables = 3 * Rank + 2 + 3 * kCorners;

  // These tables never change. They describe rows that start a line of outputs in the first image.
  int32_t* line_bases() const { return integers_.data(); }  // (Rank, stride)
  int32_t* sizes() const { return line_bases() + Rank * stride_; }
  int32_t* level_starts() const { return sizes() + Rank * stride_; }
  int32_t* first_channels() const { return level_starts() + stride_; }  // From the first group's.

  int32_t* bases() const { return first_channels() + stride_; }  // (Rank, stride)
  int32_t* first_pixels() const { return bases() + Rank * stride_; }
  // (corners, stride). In planes, each sample has one index, and the first pixels are indices.
  int32_t* pixels() const { return first_pixels() + stride_; }
  T* interleaved() const { return reals_.data(); }                 // (samples, Rank)
  T* fractions() const { return interleaved() + Rank * stride_; }  // (Rank, stride)
  T* tangents() const { return fractions() + Rank * stride_; }     // (Rank, stride), in pixels
  T* mask() const { return tangents() + Rank * stride_; }
  T* mask_tangent() const { return mask() + stride_; }
  T* weights() const { return mask_tangent() + stride_; }  // (sets, corners, stride)

  int64_t count() const { return round_up(rows_.count * taps_, kSlack); }

  void describe_line() {
    const Grid& grid = problem_.grid;
    const Axis& last = grid.axes[Rank - 1];
    for (int32_t tap = 0; tap < taps_; ++tap) {
      int32_t level = 0, rest = tap % grid.taps;
      while (rest >= grid.levels[level].end_tap) ++level;
      const int32_t first_channel = tap / grid.taps * problem_.width();
      const int32_t start = has_planes_
                                ? tap / grid.taps * planes_.size + planes_.level_starts[level]
                                : grid.levels[level].first_pixel;
      for (int32_t axis = Rank - 1; axis >= 0; --axis) {
        const Axis& along = grid.axes[axis];
        for (int32_t row = 0; row < most_rows_; ++row) {
          const int32_t out = axis == Rank - 1 && row < last.out ? row : 0;
          line_bases()[axis * stride_ + row * taps_ + tap] = along.base(out, rest % along.taps);
          sizes()[axis * stride_ + row * taps_ + tap] = grid.levels[level].sizes[axis];
          level_starts()[row * taps_ + tap] = start;
          first_channels()[row * taps_ + tap] = first_channel;
        }
        rest /= along.taps;
      }
    }
  }

  void set_bases(int64_t first_image) {
    const Grid& grid = problem_.grid;
    const int64_t stride = stride_;
    // Unsigned, because the slack may wrap around. Its samples are never used.
    const auto shift = [](int32_t* to, const int32_t* from, int64_t length, uint32_t by) {
      for (int64_t i = 0; i < length; i += kSlack) {
        const auto moved = (Vector<uint32_t>)load<kSlack>(from + i) + by;
        store<kSlack>(to + i, (Vector<int32_t>)moved);
      }
    };
    // A base is a tap's position before its offset. Points all have the same bases, so all of an
    // image's points count as one line.
    bool are_points = true;
    for (int axis = 0; axis < Rank; ++axis) are_points &= grid.axes[axis].out == 1;
    const int32_t line = are_points ? grid.positions : grid.axes[Rank - 1].out;
    // Each line's last vector spills into the next line, which then overwrites it.
    for (int64_t row = 0, length; row < rows_.count; row += length) {
      int32_t rest = static_cast<int32_t>(rows_.first + row);
      const int32_t image = rest / grid.positions - first_image;
      length = std::min<int64_t>(rows_.count - row, line - rest % line);
      const int64_t at = row * taps_, samples = length * taps_;
      for (int axis = Rank - 1; axis >= 0; --axis) {
        const Axis& along = grid.axes[axis];
        shift(bases() + axis * stride + at, line_bases() + axis * stride, samples,
              rest % along.out * along.stride);
        rest /= along.out;
      }
      shift(first_pixels() + at, level_starts(), samples,
            image * (has_planes_ ? planes_.image_step : grid.pixels));
    }
    // The slack is put in the first image, so that locating it cannot overflow.
    const int64_t end = rows_.count * taps_;
    for (int axis = 0; axis < Rank; ++axis) std::fill_n(bases() + axis * stride + end, kSlack, 0);
    std::fill_n(first_pixels() + end, kSlack, level_starts()[0]);
  }

  void get_by_axis(T* by_axis, const T* field, int64_t group) {
    const T* from = offsets_field_.in_place(field, rows_, group);
    const int64_t stride = stride_, end = from ? rows_.count * taps_ : count();
    if (!from) offsets_field_.get(interleaved(), field, rows_, group), from = interleaved();
    JAX_DCN_INDEPENDENT
    for (int64_t i = 0; i < end; ++i) {
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) by_axis[axis * stride + i] = from[i * Rank + axis];
    }
  }

  void locate_group(int64_t group) {
    get_by_axis(fractions(), problem_.offsets, group);
    mask_field_.get(mask(), problem_.mask, rows_, group);
    if (has_planes_) {
      locate_all<false, true>();
    } else {
      folds(problem_.grid) ? locate_all<true, false>() : locate_all<false, false>();
    }
    if (!problem_.moves_weights()) return;
    if (problem_.offsets_tangent) get_by_axis(tangents(), problem_.offsets_tangent, group);
    mask_field_.get(mask_tangent(), problem_.mask_tangent, rows_, group);
    move_weights();
  }

  template <bool Folds, bool InPlanes>
  void locate_all() {
    constexpr int kCount = kLanes<T>;
    using Int = decltype(Vector<T>{} < Vector<T>{});
    const Grid grid = problem_.grid;
    int32_t steps[Rank];
    std::copy_n(planes_.steps, Rank, steps);
    const int32_t *const all_bases = bases(), *const all_sizes = sizes();
    const int32_t* const firsts = first_pixels();
    int32_t* const all_pixels = pixels();
    T *const by_axis = fractions(), *const all_weights = weights(), *const masks = mask();
    const int64_t stride = stride_, end = count();
    for (int64_t i = 0; i < end; i += kCount) {
      Location<Vector<T>, Int> at[Rank];
      Vector<T> fraction[Rank];
      Int size[Rank];
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        const int64_t index = axis * stride + i;
        size[axis] = convert<Int>(load<kCount>(all_sizes + index));
        at[axis] = locate<Folds>(grid, axis, load<kCount>(by_axis + index),
                                 convert<Int>(load<kCount>(all_bases + index)), size[axis]);
        store<kCount>(by_axis + index, fraction[axis] = at[axis].fraction);
      }
      const Int first = convert<Int>(load<kCount>(firsts + i));
      const Vector<T> scale = load<kCount>(masks + i);
      if constexpr (InPlanes) {
        Int inside = Int{} - 1, index = first;
        JAX_DCN_UNROLL
        for (int axis = 0; axis < Rank; ++axis) {
          inside &= (at[axis].cell >= -1) & (at[axis].cell < size[axis]);
          index += (at[axis].cell & inside) * steps[axis];
        }
        store<kCount>(all_pixels + i, convert<Vector<int32_t, kCount>>(index & inside));
      }
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        if constexpr (!InPlanes) {
          const Int pixel = corner_pixel(at, size, first, corner);
          store<kCount>(all_pixels + corner * stride + i, convert<Vector<int32_t, kCount>>(pixel));
        }
        store<kCount>(all_weights + corner * stride + i, scale * corner_weight(fraction, corner));
      }
    }
  }

  void move_weights() {
    constexpr int kCount = kLanes<T>;
    for (int64_t i = 0; i < count(); i += kCount) {
      Vector<T> fraction[Rank], tangent[Rank];
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        const int64_t index = axis * stride_ + i;
        fraction[axis] = load<kCount>(fractions() + index);
        tangent[axis] = load<kCount>(tangents() + index);
        if (!problem_.grid.normalized) continue;
        tangent[axis] *= convert<Vector<T>>(load<kCount>(sizes() + index));
        store<kCount>(tangents() + index, tangent[axis]);
      }
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        const auto weight = load<kCount>(mask() + i) * moved_weight(fraction, tangent, corner) +
                            load<kCount>(mask_tangent() + i) * corner_weight(fraction, corner);
        store<kCount>(weights() + (kCorners + corner) * stride_ + i, weight);
      }
    }
  }

  void point(GroupAddress group, uint32_t entry_bytes, uintptr_t outside, uintptr_t* to) {
    const int32_t *const from = pixels(), *const channels = first_channels();
    const int64_t stride = stride_, end = count();
    JAX_DCN_INDEPENDENT
    for (int64_t i = 0; i < end; ++i) {
      const uintptr_t start = group.first + uint32_t(channels[i]) * entry_bytes;
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        const int32_t pixel = from[corner * stride + i];
        const uintptr_t inside = start + uint64_t{uint32_t(pixel)} * group.step;
        to[corner * stride + i] = pixel < 0 ? outside : inside;
      }
    }
  }

  template <bool Moved>
  void interpolate_dots() {
    T *const offsets_out = interleaved(), *const mask_out = weights();
    const T *const all_dots = dots(), *const all_fractions = fractions(), *const masks = mask();
    const T* const all_tangents = tangents();
    const int32_t* const all_sizes = sizes();
    const int32_t scales = problem_.grid.normalized;
    const int64_t stride = stride_, end = count();
    JAX_DCN_INDEPENDENT
    for (int64_t i = 0; i < end; ++i) {
      T fraction[Rank], tangent[Rank], values[kCorners];
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        fraction[axis] = all_fractions[axis * stride + i];
        tangent[axis] = all_tangents[axis * stride + i];
      }
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        values[corner] = all_dots[i * kCorners + corner];
      }
      mask_out[i] = interpolate<Moved>(fraction, tangent, values);
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        const T pixels_per_offset = 1 + ((all_sizes[axis * stride + i] - 1) & -scales);
        offsets_out[i * Rank + axis] =
            masks[i] * pixels_per_offset * interpolate<Moved>(fraction, tangent, values, 1 << axis);
      }
    }
  }

  const Problem<T>& problem_;
  const bool has_planes_;
  const Planes planes_;
  int64_t groups_, taps_;
  Field<T, Rank> offsets_field_;
  Field<T, 1> mask_field_;
  int64_t most_rows_, stride_, first_group_ = 0;
  Range rows_{};
  Scratch<int32_t> integers_;
  Scratch<T> reals_;
  Scratch<uintptr_t> addresses_;
  Scratch<T> outside_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
