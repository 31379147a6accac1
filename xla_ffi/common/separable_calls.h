// Reads and checks the custom calls of RoIAlign and cubic sampling, which both platforms share.
#pragma once

#include "common/buffers.h"
#include "common/footprints.h"

namespace jax_dcn {

template <class Real>
constexpr ffi::DataType kDtypeOf = sizeof(Real) == 8 ? ffi::F64 : ffi::F32;

// Reads the result or the cotangent, and the offsets with their gradient.
template <class Real>
void read_rows(const Call& call, Separable<Real>& problem, const Shape& result) {
  const Shape offsets = {result[0], 1, problem.bin_count, problem.rank};
  problem.offsets = call.optional<Real>("offsets", kDtypeOf<Real>, offsets);
  problem.offsets_gradient = call.optional<Real>("offsets_gradient", kDtypeOf<Real>, offsets);
  problem.cotangent = call.optional("cotangent", call.dtype("x"), result);
  problem.result = call.optional("result", call.dtype("x"), result);
  problem.rows = call.parts * result[0];
  require(problem.offsets || !problem.offsets_gradient, "offsets is missing");
  require(!problem.cotangent != !problem.result, "a call has either a cotangent or a result");
  require(problem.cotangent || call.attribute<std::string_view>("results") == "result",
          "a gradient needs a cotangent");
}

template <class Real>
Map read_map(const Call& call, const std::string& name, const Shape& shape) {
  return {{1, 1, 1},
          call.data(name, call.dtype("x"), shape),
          call.optional(name + "_gradient", kDtypeOf<Real>, shape)};
}

class PoolCall : public Call {
 public:
  PoolCall(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes)
      : Call(args, rets, attributes, kKnown), x_shape_(read_parts(3)) {}

  template <class Real>
  Bins<Real> problem() const {
    Bins<Real> found{};
    const auto bins = attribute<Integers>("bins");
    require(bins.size() >= 1 && bins.size() <= kMaxRank, "bins must have 1, 2 or 3 entries");
    found.rank = static_cast<int>(bins.size());
    found.bin_count = index_product(read_axes("bins", bins.begin(), found.rank, found.bins));
    const int64_t ratio = attribute<int64_t>("ratio"), rows = shape("boxes", 2)[0];
    require(ratio >= 0 && ratio < kMaxExtent, "ratio is out of range");
    require(rows % x_shape_[0] == 0, "the images have unequal numbers of boxes");
    index_product({rows, found.bin_count});
    found.ratio = static_cast<int32_t>(ratio);
    found.image_rows = static_cast<int32_t>(rows / x_shape_[0]);
    found.channels = static_cast<int32_t>(x_shape_[2]);
    read_maps(found);
    read_rows(*this, found, {rows, found.bin_count, found.channels});
    found.boxes = data<Real>("boxes", kDtypeOf<Real>, {rows, 2 * found.rank});
    found.boxes_gradient = optional<Real>("boxes_gradient", kDtypeOf<Real>, {rows, 2 * found.rank});
    found.sources = optional<int32_t>("sources", ffi::S32, {rows, 2});
    return found;
  }

 private:
  static constexpr Vocabulary kKnown = {
      "bins sizes ratio", "x x_1 x_2 x_3 x_4 x_5 x_6 x_7 boxes offsets sources cotangent",
      "result boxes_gradient offsets_gradient x_gradient x_1_gradient x_2_gradient x_3_gradient "
      "x_4_gradient x_5_gradient x_6_gradient x_7_gradient"};

  // Copies an entry for each axis to the end of `padded`, and returns the entries.
  static Shape read_axes(std::string_view name, const int64_t* entries, int rank, int32_t* padded) {
    std::fill_n(padded, kMaxRank, 1);
    for (int axis = 0; axis < rank; ++axis) {
      require(entries[axis] >= 1 && entries[axis] < kMaxExtent, " is out of range", name);
      padded[kMaxRank - rank + axis] = static_cast<int32_t>(entries[axis]);
    }
    return Shape(entries, entries + rank);
  }

  template <class Real>
  void read_maps(Bins<Real>& found) const {
    const auto sizes = attribute<Integers>("sizes");
    const size_t count = sizes.size() / found.rank;
    require(sizes.size() % found.rank == 0 && count >= 1 && count <= kMaxLevels,
            "sizes has the wrong length");
    found.map_count = static_cast<int>(count);
    for (int index = 0; index < kMaxLevels; ++index) {
      const std::string name = index ? "x_" + std::to_string(index) : "x";
      if (index >= found.map_count) {
        require(!has(name) && !has(name + "_gradient"), " has no sizes", name);
        continue;
      }
      const int64_t stack = shape(name, 3)[1];
      Map& map = found.maps[index];
      map = read_map<Real>(*this, name, {x_shape_[0], stack, x_shape_[2]});
      const int32_t pixels =
          index_product(read_axes("sizes", &sizes[index * found.rank], found.rank, map.sizes));
      if (index == 0) found.stacked = index_product({stack / pixels});
      require(stack == int64_t{found.stacked} * pixels, " does not fit its sizes", name);
    }
    found.images = parts * x_shape_[0] * found.stacked;
  }

  Shape x_shape_;
};

class CubicCall : public Buffers {
 public:
  CubicCall(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes)
      : Buffers(args, rets, attributes,
                {"spline", "x offsets origin cotangent", "result x_gradient offsets_gradient"}) {}

  template <class Real>
  CubicSamples<Real> problem() const {
    require(grid.taps == 1 && grid.level_count == 1 && !grid.nearest && !grid.normalized,
            "a cubic sample has one tap and one level, in pixels");
    require(rows == int64_t{images} * grid.positions, "offsets needs a row for each position");
    CubicSamples<Real> found{};
    found.grid = grid;
    found.origins = origins();
    found.part_rows = rows;
    found.is_spline = attribute<bool>("spline");
    found.rank = grid.rank;
    found.map_count = found.stacked = found.bin_count = 1;
    std::fill_n(found.bins, kMaxRank, 1);
    found.images = parts * images;
    found.image_rows = grid.positions;
    found.channels = channels;
    found.maps[0] = read_map<Real>(*this, "x", x_shape);
    for (int axis = 0; axis < grid.rank; ++axis) {
      require(grid.axes[axis].border != Border::kOpen, "a cubic sample has no open border");
      // A walk looks a pixel to either side of its base, which must not overflow.
      const int32_t pad = grid.axes[axis].pad_low;
      require(pad == 0 || (grid.axes[axis].stride == 0 && std::abs(pad) < kMaxExtent / 2),
              "a cubic sample has too much padding");
      found.maps[0].sizes[kMaxRank - grid.rank + axis] = grid.levels[0].sizes[axis];
    }
    read_rows(*this, found, {rows, channels});
    return found;
  }
};

// Calls `clear(address, count)` for the gradients that `pull_back` adds to.
template <class Problem, class Clear>
void clear_slopes(const Problem& problem, Clear clear) {
  const int64_t axes = problem.rows * problem.rank;
  if (problem.offsets_gradient) clear(problem.offsets_gradient, axes * problem.bin_count);
  if constexpr (std::is_same_v<Problem, Bins<typename Problem::Real>>) {
    if (problem.boxes_gradient) clear(problem.boxes_gradient, 2 * axes);
  }
}

}  // namespace jax_dcn
