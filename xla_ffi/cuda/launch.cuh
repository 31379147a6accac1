// Checks the buffers of a call on a tile, and launches kernels on them.
#pragma once

#include "common/buffers.h"
#include "cuda/queue.cuh"

namespace jax_dcn::cuda {

// Eight lanes move a 128-byte line together. In a wider team, more lanes would only locate the same
// sample.
constexpr int kLineTeamBits = 3;

template <class T>
struct Tag {
  using type = T;
};

// Calls `function(Tag<T>, Field::Type)` for a float dtype.
template <class Function>
void with_dtype(ffi::DataType dtype, Function&& function) {
  if (dtype == ffi::F16) return function(Tag<__half>{}, Field::Type::kHalf);
  if (dtype == ffi::BF16) return function(Tag<__nv_bfloat16>{}, Field::Type::kBfloat);
  if (dtype == ffi::F32) return function(Tag<float>{}, Field::Type::kFloat);
  require(dtype == ffi::F64, "a buffer is not float16, bfloat16, float32 or float64");
  function(Tag<double>{}, Field::Type::kDouble);
}

class Launcher {
 public:
  Launcher(const Queue& queue, const Buffers& call) : call(call), queue_(queue) {
    const Grid& grid = tile.grid = call.grid;
    for (int axis = 0; axis < grid.rank; ++axis) {
      tile.out[axis] = Divisor::of(grid.axes[axis].out);
      tile.taps[axis] = Divisor::of(grid.axes[axis].taps);
    }
    tile.positions = Divisor::of(grid.positions);
    tile.tap_count = Divisor::of(grid.taps);
    tile.groups = Divisor::of(call.groups);
    tile.x_size = int64_t{call.images} * grid.pixels * call.channels;
    tile.parts = call.parts;
    tile.images = call.images;
    tile.rows = call.rows;
    tile.channels = call.channels;
    tile.width = call.channels / call.groups;
    tile.samples = index_product(call.mask_shape());
    tile.start = call.data<int32_t>("start", ffi::S32, {1});
    tile.origins = call.origins();
    tile.offsets = field("offsets", call.offsets_shape());
    tile.mask = field("mask", call.mask_shape());
    tile.offsets_tangent = field("offsets_tangent", call.offsets_shape());
  }

  const Buffers& call;
  Tile tile{};

  Field field(const std::string& name, const Shape& shape) const {
    Field found{};
    if (!call.has(name)) return found;
    found.data = call.data(name, call.dtype(name), shape);
    with_dtype(call.dtype(name), [&](auto, Field::Type type) { found.type = type; });
    return found;
  }

  // A buffer whose last axis is channels. It is null if it is `optional` and absent.
  template <class T>
  T* channels(const std::string& name, const Shape& shape, bool optional = false) {
    if (optional && !call.has(name)) return nullptr;
    // T is x's type, or the wide type if that differs.
    const auto dtype = std::is_same_v<T, float> ? ffi::F32 : call.dtype("x");
    T* data = call.data<T>(name, dtype, shape);
    aligned_ &= is_aligned(data);
    return data;
  }

  // Three axes stand for one column group with the tile's rows.
  template <class T>
  Columns<T> columns(const std::string& name, bool may_share_taps = false) {
    const bool grouped = call.has(name) && call.rank(name) == 4;
    Shape shape = call.shape(name, grouped ? 4 : 3);
    if (!grouped) shape.insert(shape.begin(), 1);
    const int32_t groups = index_product({shape[0]}), width = call.channels / groups;
    const int32_t taps = may_share_taps && shape[2] == 1 ? 1 : call.grid.taps;
    const int64_t rows = grouped ? std::max<int64_t>(shape[1], call.rows) : call.rows;
    require(call.channels % groups == 0, " has groups that do not divide the channels", name);
    const Shape expected = {groups, rows, taps, width};
    T* data =
        channels<std::remove_const_t<T>>(name, Shape(expected.begin() + !grouped, expected.end()));
    aligned_ &= width * sizeof(T) % kVectorBytes == 0;
    return {data, Divisor::of(width), groups, taps, rows * taps * width};
  }

  // The result "x_gradient", holding the operand "x_total" or else zeros. XLA normally gives the
  // two one buffer.
  template <class Real>
  Real* running_x_gradient() {
    Real* total = channels<Real>("x_total", call.x_shape, true);
    Real* result = channels<Real>("x_gradient", call.x_shape);
    if (!total) {
      queue_.clear(result, call.parts * tile.x_size);
    } else if (total != result) {
      queue_.copy(result, total, call.parts * tile.x_size);
    }
    return result;
  }

  // Calls `function(rank, count)`, where a lane moves `count` channels at a time. Comes after all
  // calls of `channels` and `columns`, which note the alignment. A kernel that would repeat a loop
  // over samples for each of a lane's vectors lets a team have a whole warp.
  template <class T, class Function>
  void specialize(int max_team_bits, Function&& function) {
    queue_.with_teams<T>(tile.width, aligned_, max_team_bits, [&](auto count, int team_bits) {
      tile.team_bits = team_bits;
      with_rank(call.grid.rank, [&](auto rank) { function(rank, count); });
    });
  }

  template <auto Kernel, class... Arguments>
  void launch(int64_t items, Arguments... arguments) const {
    queue_.launch<Kernel>(items << tile.team_bits, call.parts, tile, arguments...);
  }

 private:
  const Queue& queue_;
  bool aligned_ = true;
};

template <class TileCall>
void on_tile(const Queue& queue, ffi::RemainingArgs args, ffi::RemainingRets rets,
             ffi::Dictionary attributes) {
  const Buffers call(args, rets, attributes, TileCall::kKnown);
  Launcher launcher(queue, call);
  with_dtype(call.dtype("x"), [&](auto tag, Field::Type) {
    TileCall::template run<typename decltype(tag)::type>(launcher);
  });
}

}  // namespace jax_dcn::cuda
