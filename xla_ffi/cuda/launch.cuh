// Checks the buffers of a call on a tile, and launches kernels on them.
#pragma once

#include "common/buffers.h"
#include "cuda/queue.cuh"

namespace jax_dcn::cuda {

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
  Launcher(const Queue& queue, const Buffers& call) : call(call), queue(queue) {
    const Grid& grid = tile.grid = call.grid;
    for (int axis = 0; axis < grid.rank; ++axis) {
      tile.out[axis] = Divisor::of(grid.axes[axis].out);
      tile.taps[axis] = Divisor::of(grid.axes[axis].taps);
    }
    tile.positions = Divisor::of(grid.positions);
    tile.tap_count = Divisor::of(grid.taps);
    tile.groups = Divisor::of(call.groups);
    tile.x_size = int64_t{call.images} * grid.pixels * call.channels;
    tile.parts = index_product({call.parts});
    tile.images = call.images;
    tile.rows = call.rows;
    tile.channels = call.channels;
    tile.width = call.channels / call.groups;
    tile.samples = index_product(call.mask_shape());
    tile.start = call.optional<int32_t>("start", ffi::S32, {1});
    tile.origins = call.origins();
    tile.offsets = field("offsets", call.offsets_shape());
    tile.mask = field("mask", call.mask_shape());
    tile.offsets_tangent = field("offsets_tangent", call.offsets_shape());
    tile.last_start = call.images * grid.positions - call.rows;
    tile.is_plain = tile.offsets.type == Field::Type::kFloat && is_aligned(tile.offsets.data) &&
                    tile.mask.type != Field::Type::kDouble && !tile.offsets_tangent.data &&
                    !tile.origins && tile.parts * tile.samples <= kMaxIndex &&
                    (!grid.nearest || has_rank_0());
    for (const Axis& axis : grid.axes) tile.is_plain &= axis.border <= Border::kOpen;
  }

  const Buffers& call;
  const Queue& queue;
  const Card card = Card::current();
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
    column_width_ = width;
    return {data, Divisor::of(width), groups, taps, rows * taps * width};
  }

  // The result "x_gradient", holding the operand "x_total" or else zeros. XLA normally gives the
  // two one buffer.
  template <class Real>
  Real* running_x_gradient() {
    Real* total = channels<Real>("x_total", call.x_shape, true);
    Real* result = channels<Real>("x_gradient", call.x_shape);
    if (!total) {
      queue.clear(result, call.parts * tile.x_size);
    } else if (total != result) {
      queue.copy(result, total, call.parts * tile.x_size);
    }
    return result;
  }

  // Whether a lane can move `count` channels at a time. Comes after all calls of `channels` and
  // `columns`, which note the alignment.
  bool moves_whole(uint32_t count) const {
    return aligned_ && tile.width % count == 0 && column_width_ % count == 0;
  }

  // Calls `function(rank, count)`, with the rank of sample.cuh. A lane moves `count` channels at a
  // time: `Most`, or else a pair in half precision, or else one.
  template <class T, int Most = sizeof(T) < 8 ? kVectorBytes / sizeof(T) : 1, class Function>
  void specialize(Function&& function, bool allows_vectors = true) const {
    constexpr int kPair = sizeof(T) == 2 ? 2 : 1;
    const auto on_rank = [&](auto rank) {
      if (allows_vectors && moves_whole(Most)) return function(rank, Constant<Most>{});
      if (allows_vectors && moves_whole(kPair)) return function(rank, Constant<kPair>{});
      function(rank, Constant<1>{});
    };
    has_rank_0() ? on_rank(Constant<0>{}) : with_rank(call.grid.rank, on_rank);
  }

  // The kernel finds its part with `Tile::part`. It must loop over any ranges beyond `gridDim.z`.
  struct Blocks {
    uint32_t count, shared_bytes = 0, ranges = 1, threads = kBlockThreads;
  };

  template <auto Kernel, class... Arguments>
  void launch_blocks(Blocks blocks, const Arguments&... arguments) {
    for (tile.first_part = 0; tile.first_part < tile.parts; tile.first_part += kMaxGridHeight) {
      const dim3 grid(blocks.count, std::min(tile.parts - tile.first_part, kMaxGridHeight),
                      std::min<int64_t>(blocks.ranges, kMaxGridHeight));
      queue.launch_grid<Kernel>(grid, blocks.threads, blocks.shared_bytes, tile, arguments...);
    }
  }

 private:
  bool has_rank_0() const {
    return call.grid.nearest && !tile.offsets_tangent.data && !call.has("offsets_gradient");
  }

  bool aligned_ = true;
  uint32_t column_width_ = 0;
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
