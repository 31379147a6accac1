// The passes of RoIAlign and cubic sampling (see common/footprints.h).
#pragma once

#include <limits>

#include "common/footprints.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/workers.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// Calls `body(Constant<lanes>, Constant<vectors>, channel)` for runs of channels that fit in the
// registers.
template <class Real, class Body>
JAX_DCN_INLINE void for_each_run(int64_t channels, const Body& body) {
  constexpr int kFull = kLanes<Real>;
  if constexpr (sizeof(Real) == 4) {
    if (channels == 3) return body(Constant<3>{}, Constant<1>{}, 0);
  }
  if (channels == 1) return body(Constant<1>{}, Constant<1>{}, 0);
  int64_t first = 0;
  for (; first + 8 * kFull <= channels; first += 8 * kFull) {
    body(Constant<kFull>{}, Constant<8>{}, first);
  }
  for (; first + 2 * kFull <= channels; first += 2 * kFull) {
    body(Constant<kFull>{}, Constant<2>{}, first);
  }
  for_each_vector<kFull>(
      channels,
      [&](auto lanes, int64_t channel)
          JAX_DCN_INLINE_LAMBDA { body(lanes, Constant<1>{}, channel); },
      first);
}

template <class Problem>
class SeparablePass {
  using Real = typename Problem::Real;
  // About so many outputs make a task, and so many share one `LineReach`.
  static constexpr int64_t kTaskOutputs = 128, kReachOutputs = 32, kTaskReaches = 16;

 public:
  SeparablePass(const Problem& problem, const Workers& workers) : p_(problem), workers_(workers) {
    for (int axis = 0; axis < kMaxRank; ++axis) {
      int64_t most = 1;
      for (int map = 0; map < p_.map_count && axis >= p_.first_axis(); ++map) {
        most = std::max(most, p_.most_stops(p_.maps[map].sizes[axis]));
      }
      starts_[axis + 1] = starts_[axis] + most;
    }
  }

  void run() {
    if (p_.result) return by_rows([&](const Footprint& at) { blend(at); });
    if (p_.wants_slopes()) by_rows([&](const Footprint& at) { pull_back(at); });
    const auto has_gradient = [](const Map& map) { return map.gradient != nullptr; };
    if (std::none_of(p_.maps, p_.maps + p_.map_count, has_gradient)) return;
    find_reaches();
    Plan plan;
    const int64_t line_ranges = plan.line_ranges = workers_.count();
    workers_.announce(plan);
    run_with_stops(line_ranges * p_.map_count, [&](int64_t task, const Stops& stops) {
      scatter_lines(static_cast<int>(task % p_.map_count), task / p_.map_count, line_ranges, stops);
    });
  }

 private:
  struct Line {
    Stop<Real>*first, *last;
    bool is_nan;

    const Stop<Real>* begin() const { return first; }
    const Stop<Real>* end() const { return last; }
  };

  // The first and the last line that some rows read, in whichever images they do.
  struct LineReach {
    int32_t top, bottom;
  };

  struct Footprint {
    int64_t row;
    Bin bin;
    const Map* map;
    int64_t image;
    bool is_unknown;  // It then is NaN, and reads no pixel.
    Line lines[kMaxRank];
  };

  // A worker's room for the stops of one footprint.
  using Stops = Scratch<Stop<Real>>;

  template <class Body>
  void run_with_stops(int64_t tasks, const Body& body) const {
    const auto make = [&] { return Stops(starts_[kMaxRank]); };
    workers_.run(tasks, make, body);
  }

  // Calls `body` for the outputs of a row, reading only the lines `kept` of its image's first axis.
  // If `SkipsEmpty`, an output that reads none of them is left out.
  template <bool SkipsEmpty, class Body>
  JAX_DCN_INLINE void for_each_output(int64_t row, Source source, Range kept, const Stops& stops,
                                      const Body& body) const {
    Footprint at{row, {}, &p_.maps[std::max(source.map, 0)], source.image, false, {}};
    for (int axis = 0; axis < kMaxRank; ++axis) {
      Stop<Real>* first = &stops[starts_[axis]];
      if (axis < p_.first_axis()) *first = {0, 1, 0, 0};
      at.lines[axis] = {first, first + 1, false};
    }
    const int outer = p_.first_axis();
    for (int stale = outer; at.bin.number < p_.bin_count; ++at.bin.number) {
      for (int axis = p_.bins_line_up() ? stale : outer; axis < kMaxRank; ++axis) {
        auto walk = p_.walk(row, at.bin, axis, at.map->sizes[axis]);
        const Range wanted = axis == outer ? kept : Range{0, kMaxExtent};
        Stop<Real>* last = at.lines[axis].first;
        walk.for_each([&](const Stop<Real>& stop) JAX_DCN_INLINE_LAMBDA {
          if (!SkipsEmpty || (stop.pixel >= wanted.first && stop.pixel < wanted.end())) {
            *last++ = stop;
          }
        });
        at.lines[axis].last = last, at.lines[axis].is_nan = walk.is_nan;
        if (SkipsEmpty && at.lines[outer].first == at.lines[outer].last) break;
      }
      at.is_unknown =
          source.map < 0 || at.lines[0].is_nan || at.lines[1].is_nan || at.lines[2].is_nan;
      if (!SkipsEmpty || (!at.is_unknown && at.lines[outer].first != at.lines[outer].last)) {
        body(at);
      }
      for (stale = kMaxRank - 1; stale > outer && at.bin.along[stale] + 1 == p_.bins[stale];) {
        at.bin.along[stale--] = 0;
      }
      ++at.bin.along[stale];
    }
  }

  // Calls `body(stop, stop, stop, index)` with the index in x of each pixel's first channel.
  template <class Body>
  JAX_DCN_INLINE void for_each_pixel(const Footprint& at, const Body& body) const {
    const int32_t* sizes = at.map->sizes;
    const int64_t channels = p_.channels;
    const Line a_line = at.lines[0], b_line = at.lines[1], c_line = at.lines[2];
    for (const Stop<Real> a : a_line) {
      for (const Stop<Real> b : b_line) {
        const int64_t line = ((at.image * sizes[0] + a.pixel) * sizes[1] + b.pixel) * sizes[2];
        const auto visit = [&](const Stop<Real>& c) JAX_DCN_INLINE_LAMBDA {
          body(a, b, c, (line + c.pixel) * channels);
        };
        // Four is what cubic sampling has, and a loop would cost as much as a narrow pixel does.
        if (c_line.last - c_line.first == 4) {
          JAX_DCN_UNROLL
          for (int nth = 0; nth < 4; ++nth) visit(c_line.first[nth]);
        } else {
          for (const Stop<Real>& c : c_line) visit(c);
        }
      }
    }
  }

  int64_t output_index(const Footprint& at) const {
    return (at.row * p_.bin_count + at.bin.number) * p_.channels;
  }

  template <class Body>
  void by_rows(const Body& body) const {
    const Range rows{0, p_.rows};
    const int64_t size = ceil_div(kTaskOutputs, p_.bin_count);
    run_with_stops(rows.pieces(size), [&](int64_t task, const Stops& stops) {
      const Range own = rows.piece(task, size);
      for (int64_t row = own.first; row < own.end(); ++row) {
        for_each_output<false>(row, p_.source(row), {}, stops, body);
      }
    });
  }

  JAX_DCN_INLINE void blend(const Footprint& at) const {
    Real* result = static_cast<Real*>(p_.result) + output_index(at);
    if (at.is_unknown) {
      std::fill_n(result, p_.channels, std::numeric_limits<Real>::quiet_NaN());
      return;
    }
    for_each_run<Real>(
        p_.channels, [&](auto lanes, auto count, int64_t first) JAX_DCN_INLINE_LAMBDA {
          constexpr int kWidth = decltype(lanes)::value, kCount = decltype(count)::value;
          const Real* x = static_cast<const Real*>(at.map->pixels) + first;
          Vector<Real, kWidth> sums[kCount] = {};
          for_each_pixel(at, [&](auto& a, auto& b, auto& c, int64_t index) JAX_DCN_INLINE_LAMBDA {
            const Real weight = a.weight * b.weight * c.weight;
            JAX_DCN_UNROLL
            for (int i = 0; i < kCount; ++i)
              sums[i] += weight * load<kWidth>(x + index + i * kWidth);
          });
          JAX_DCN_UNROLL
          for (int i = 0; i < kCount; ++i) store<kWidth>(result + first + i * kWidth, sums[i]);
        });
  }

  // Calls `body(Constant<lanes>, vectors, channel)` for runs of an output's cotangent.
  template <class Body>
  JAX_DCN_INLINE void for_each_cotangent(const Footprint& at, const Body& body) const {
    const Real* cotangent = static_cast<const Real*>(p_.cotangent) + output_index(at);
    for_each_run<Real>(
        p_.channels, [&](auto lanes, auto count, int64_t first) JAX_DCN_INLINE_LAMBDA {
          constexpr int kWidth = decltype(lanes)::value, kCount = decltype(count)::value;
          Vector<Real, kWidth> vectors[kCount];
          JAX_DCN_UNROLL
          for (int i = 0; i < kCount; ++i)
            vectors[i] = load<kWidth>(cotangent + first + i * kWidth);
          body(lanes, vectors, first);
        });
  }

  JAX_DCN_INLINE void pull_back(const Footprint& at) const {
    if (at.is_unknown) return;
    Slopes<Real> slopes;
    for_each_cotangent(at, [&](auto lanes, auto& vectors, int64_t first) JAX_DCN_INLINE_LAMBDA {
      constexpr int kWidth = decltype(lanes)::value, kCount = sizeof vectors / sizeof *vectors;
      const Real* x = static_cast<const Real*>(at.map->pixels) + first;
      for_each_pixel(at, [&](auto& a, auto& b, auto& c, int64_t index) JAX_DCN_INLINE_LAMBDA {
        auto dots = vectors[0] * load<kWidth>(x + index);
        JAX_DCN_UNROLL
        for (int i = 1; i < kCount; ++i) dots += vectors[i] * load<kWidth>(x + index + i * kWidth);
        slopes.add(a, b, c, sum_halves<1, Real>(dots));
      });
    });
    for (int axis = p_.first_axis(); axis < kMaxRank; ++axis) {
      p_.pull_back(at.row, at.bin, axis, slopes.shift[axis], slopes.stretch[axis],
                   [](Real* to, Real value) { *to += value; });
    }
  }

  // Finds the lines that each short range of rows reads, so that `scatter_lines` can skip most
  // rows.
  void find_reaches() {
    const Range rows{0, p_.rows};
    reaches_ = Scratch<LineReach>(rows.pieces(reach_rows_));
    const Range row_ranges{0, rows.pieces(reach_rows_)};
    const int outer = p_.first_axis();
    const int32_t line_bins = p_.bin_count / p_.bins[outer];
    workers_.run(row_ranges.pieces(kTaskReaches), [&](int64_t task) {
      const Range own = row_ranges.piece(task, kTaskReaches);
      for (int64_t index = own.first; index < own.end(); ++index) {
        LineReach reach{kMaxExtent, -1};
        const Range row_range = rows.piece(index, reach_rows_);
        for (int64_t row = row_range.first; row < row_range.end(); ++row) {
          const int32_t size = p_.maps[std::max(p_.source(row).map, 0)].sizes[outer];
          for (Bin bin{}; bin.number < p_.bin_count;
               bin.number += p_.bins_line_up() ? line_bins : 1) {
            bin.along[outer] = bin.number ? bin.number / line_bins : 0;
            p_.walk(row, bin, outer, size).for_each([&](const Stop<Real>& stop) {
              reach = {std::min(reach.top, stop.pixel), std::max(reach.bottom, stop.pixel)};
            });
          }
        }
        reaches_[index] = reach;
      }
    });
  }

  // Computes the gradient of one range of a map's lines, counted along the first axis of its
  // images. One task adds all that reaches those lines, in the order of the rows, so the sums do
  // not depend on the number of workers.
  //
  // Linear samples divide the rows instead (see jobs.h). That would not do here, since a few boxes
  // can reach a whole image, and every task would need a private copy of it. Nor would this do
  // there, since a convolution's rows would repeat their products for each range of lines that they
  // reach.
  void scatter_lines(int index, int64_t line_range, int64_t line_ranges, const Stops& stops) const {
    const Map& map = p_.maps[index];
    const int64_t height = map.sizes[p_.first_axis()], lines = p_.images * height;
    const int64_t top = lines * line_range / line_ranges,
                  bottom = lines * (line_range + 1) / line_ranges;
    if (!map.gradient || top == bottom) return;
    Real* gradient = static_cast<Real*>(map.gradient);
    const int64_t line_size = map.pixel_count() / height * p_.channels;
    const int64_t stack_lines = height * p_.stacked;
    for (int64_t stack = top / stack_lines; stack * stack_lines < bottom; ++stack) {
      // Cleared only now, so that small images are still in the cache when they are added to.
      std::fill(gradient + std::max(top, stack * stack_lines) * line_size,
                gradient + std::min(bottom, (stack + 1) * stack_lines) * line_size, Real{});
      const Range rows{stack * p_.image_rows, p_.image_rows},
          row_ranges = rows.in_units(reach_rows_);
      for (int64_t row_range = row_ranges.first; row_range < row_ranges.end(); ++row_range) {
        const auto misses = [reach = reaches_[row_range], top, bottom](int64_t first_line) {
          return first_line + reach.bottom < top || first_line + reach.top >= bottom;
        };
        if (p_.stacked == 1 && misses(stack * height)) continue;
        const Range own = rows.within({row_range * reach_rows_, reach_rows_});
        for (int64_t row = own.first; row < own.end(); ++row) {
          const Source source = p_.source(row);
          if (source.map != index || misses(source.image * height)) continue;
          for_each_output<true>(row, source, {top - source.image * height, bottom - top}, stops,
                                [&](const Footprint& at) { scatter(at, gradient); });
        }
      }
    }
  }

  JAX_DCN_INLINE void scatter(const Footprint& at, Real* gradient) const {
    // A wide pixel is quicker to take whole, since the processor then fetches it ahead.
    if (const int64_t channels = p_.channels; channels > 8 * kLanes<Real>) {
      const Real* cotangent = static_cast<const Real*>(p_.cotangent) + output_index(at);
      return for_each_pixel(at, [&](auto& a, auto& b, auto& c, int64_t index) {
        const Real weight = a.weight * b.weight * c.weight;
        Real* const to = gradient + index;
        for_each_vector<kLanes<Real>>(channels, [&](auto lanes, int64_t i) JAX_DCN_INLINE_LAMBDA {
          constexpr int kWidth = decltype(lanes)::value;
          store<kWidth>(to + i, load<kWidth>(to + i) + weight * load<kWidth>(cotangent + i));
        });
      });
    }
    for_each_cotangent(at, [&](auto lanes, auto& vectors, int64_t first) JAX_DCN_INLINE_LAMBDA {
      constexpr int kWidth = decltype(lanes)::value, kCount = sizeof vectors / sizeof *vectors;
      for_each_pixel(at, [&](auto& a, auto& b, auto& c, int64_t index) JAX_DCN_INLINE_LAMBDA {
        const Real weight = a.weight * b.weight * c.weight;
        JAX_DCN_UNROLL
        for (int i = 0; i < kCount; ++i) {
          Real* to = gradient + first + index + i * kWidth;
          store<kWidth>(to, load<kWidth>(to) + weight * vectors[i]);
        }
      });
    });
  }

  const Problem& p_;
  const Workers& workers_;
  int64_t starts_[kMaxRank + 1] = {};  // Of each axis in `Stops`.
  const int64_t reach_rows_ = ceil_div(kReachOutputs, p_.bin_count);
  Scratch<LineReach> reaches_;  // For each `reach_rows_` rows.
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
