// How a kernel finds a sample in x.
//
// A kernel's `Rank` is the number of axes along which it blends. Nearest sampling blends along none
// and has one corner, so its kernels have rank 0, and read the grid's rank when they run.
#pragma once

#include <cmath>

#include "cuda/shared.cuh"

namespace jax_dcn::cuda {

template <int Rank>
constexpr int kMostAxes = Rank ? Rank : kMaxRank;

template <int Rank>
__device__ __forceinline__ int axis_count(const Tile& tile) {
  return Rank ? Rank : tile.grid.rank;
}

// Steps over rows of `length` elements.
template <class E>
__device__ __forceinline__ E* row_at(E* first, uint32_t row, uint32_t length) {
  using Byte = std::conditional_t<std::is_const_v<E>, const char, char>;
  const uint32_t step = length * uint32_t{sizeof(E)};
  uint64_t bytes = uint64_t{row} * step;
#ifdef __CUDACC__
  // Left to itself, nvcc widens `step` outside a loop, and then needs five instructions for one.
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(bytes) : "r"(row), "r"(step));
#endif
  return reinterpret_cast<E*>(reinterpret_cast<Byte*>(first) + bytes);
}

// Keeps a pointer into global memory in registers. nvcc would otherwise compute it again for each
// corner, since each load has a condition of its own.
template <class E>
__device__ __forceinline__ E* pinned(E* pointer) {
#ifdef __CUDACC__
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// What all taps of an output position share.
template <int Rank>
struct Position {
  int32_t image, bases[kMostAxes<Rank>] = {};

  __device__ __forceinline__ Position(const Tile& tile, uint32_t part, uint32_t row) {
    const int axes = axis_count<Rank>(tile);
    // `start` is on the device, where no handler can check it, so it is clamped like a slice.
    if (tile.start) row += min(uint32_t(max(tile.start[part], 0)), tile.last_start);
    uint32_t within = tile.positions.pop(row);
    image = row;
    JAX_DCN_UNROLL
    for (int axis = kMostAxes<Rank> - 1; axis >= 0; --axis) {
      if (axis < axes) bases[axis] = tile.grid.axes[axis].base(tile.out[axis].pop(within), 0);
    }
  }
};

// A value for each corner, aligned so that it moves in as few instructions as possible.
template <int Rank, class E>
struct alignas((sizeof(E) << Rank) < kVectorBytes ? sizeof(E) << Rank : kVectorBytes) PerCorner {
  E values[1 << Rank];

  __device__ __forceinline__ E& operator[](int corner) { return values[corner]; }
  __device__ __forceinline__ E operator[](int corner) const { return values[corner]; }
};

// All that blending needs of a sample.
template <int Rank, class Real>
struct Stencil {
  // Each corner's pixel within its part of x. A corner at -1 counts as zero, and must not be read
  // or written.
  PerCorner<Rank, int32_t> pixels;
  PerCorner<Rank, Real> weights;  // With the mask applied.
};

// Through these, the lane that has located a sample hands it to the lanes that blend it.
template <int Rank, class Real>
struct SharedStencils {
  SharedArray<PerCorner<Rank, int32_t>> pixels;
  SharedArray<PerCorner<Rank, Real>> weights;

  static SharedStencils in(SharedLayout& layout, uint32_t count) {
    return {layout.add<PerCorner<Rank, int32_t>>(count), layout.add<PerCorner<Rank, Real>>(count)};
  }

  __device__ __forceinline__ void put(uint32_t i, const Stencil<Rank, Real>& stencil) const {
    pixels[i] = stencil.pixels;
    weights[i] = stencil.weights;
  }

  __device__ __forceinline__ Stencil<Rank, Real> operator[](uint32_t i) const {
    return {pixels[i], weights[i]};
  }
};

// A sample's offsets and mask, whose loads may still be in flight. A kernel fetches them a turn
// early, so that no load of a pixel waits for a load of an offset. Only a plain tile has them.
template <int Rank, class Real>
struct Fetched {
  struct alignas(Rank == 2 ? 8 : 4) Offsets {
    float along[kMostAxes<Rank>];
  } offsets = {};
  uint32_t mask_bits = 0x3f800000;  // A float32 of 1, for a tile with no mask.

  __device__ __forceinline__ static bool suits(const Tile& tile) {
    return std::is_same_v<Real, float> && tile.is_plain;
  }

  __device__ __forceinline__ Fetched(const Tile& tile, uint32_t part, SampleId id) {
    if (!suits(tile)) return;
    const uint32_t index = part * tile.samples + id.in_part(tile);
    if constexpr (Rank > 0) {
      offsets = static_cast<const Offsets*>(tile.offsets.data)[index];
    } else {
      const float* first =
          row_at(static_cast<const float*>(tile.offsets.data), index, tile.grid.rank);
      JAX_DCN_UNROLL
      for (int axis = 0; axis < kMaxRank; ++axis) {
        if (axis < tile.grid.rank) offsets.along[axis] = first[axis];
      }
    }
    if (tile.mask.data) mask_bits = tile.mask.fetch(index);
  }
};

// A located sample. The compiler drops the members that a kernel does not read.
template <int Rank, class Real>
struct Sample : Stencil<Rank, Real> {
  static constexpr int kCorners = 1 << Rank, kAxes = kMostAxes<Rank>;
  Real fraction[kAxes], tangent[kAxes] = {}, mask = 1;
  int32_t image, level = 0, low[kAxes], high[kAxes];

  __device__ __forceinline__ Sample(const Tile& tile, uint32_t part, SampleId id) {
    read(tile, part, id, {tile, part, id.row});
  }

  __device__ __forceinline__ Sample(const Tile& tile, uint32_t part, SampleId id,
                                    const Position<Rank>& position,
                                    const Fetched<Rank, Real>& fetched) {
    if (fetched.suits(tile)) {
      mask = tile.mask.decode(fetched.mask_bits);
      place_plainly(tile, position, id.tap, fetched.offsets.along);
      weigh<false>();
    } else {
      read(tile, part, id, position);
    }
  }

  __device__ __forceinline__ Real pixels_per_offset(const Tile& tile, int axis) const {
    return tile.grid.normalized ? tile.grid.levels[level].sizes[axis] : 1;
  }

 private:
  __device__ __forceinline__ void read(const Tile& tile, uint32_t part, SampleId id,
                                       const Position<Rank>& position) {
    const int64_t index = id.in_mask(tile, part);
    const int axes = axis_count<Rank>(tile);
    const auto read_and_place = [&](auto offset) {
      decltype(offset) offsets[kAxes] = {};
      tile.offsets.get<kAxes>(index * axes, offsets, axes);
      if (tile.mask.data) tile.mask.get<1>(index, &mask);
      place(tile, part, position, id.tap, offsets);
    };
    const bool is_wider = sizeof(Real) == 4 && tile.offsets.type == Field::Type::kDouble;
    is_wider ? read_and_place(double{}) : read_and_place(Real{});
    if (Rank == 0 || !tile.offsets_tangent.data) return weigh<false>();
    tile.offsets_tangent.get<kAxes>(index * kAxes, tangent);
    JAX_DCN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) tangent[axis] *= pixels_per_offset(tile, axis);
    weigh<true>();
  }

  __device__ __forceinline__ const Level& find_level(const Tile& tile,
                                                     const Position<Rank>& position, uint32_t tap) {
    image = position.image;
    while (int32_t(tap) >= tile.grid.levels[level].end_tap) ++level;
    return tile.grid.levels[level];
  }

  // The tap's undeformed position on an axis. The axes must come from last to first.
  __device__ __forceinline__ static int32_t pop_base(const Tile& tile,
                                                     const Position<Rank>& position, uint32_t& tap,
                                                     int axis) {
    const int32_t step = axis ? tile.taps[axis].pop(tap) : tap;
    return position.bases[axis] + step * tile.grid.axes[axis].dilation;
  }

  // `place` for zero and open borders, in fewer instructions. On narrow groups, locating limits
  // every kernel's speed. A `low` or `high` outside the image need not be -1 here.
  __device__ __forceinline__ void place_plainly(const Tile& tile, const Position<Rank>& position,
                                                uint32_t tap, const float (&offsets)[kAxes]) {
    const Level& map = find_level(tile, position, tap);
    uint32_t first = image * tile.grid.pixels + map.first_pixel, stride = 1, strides[kAxes];
    bool exists[kAxes][2];
    JAX_DCN_UNROLL
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      fraction[axis] = 0;
      exists[axis][0] = true;
      if (axis >= axis_count<Rank>(tile)) continue;
      const uint32_t size = map.sizes[axis];
      float offset = offsets[axis];
      if (tile.grid.normalized) offset = rounded_product(offset, float(map.sizes[axis])) - 0.5f;
      const bool is_near = fabsf(offset) < kMaxExtent, is_far = fabsf(offset) >= kMaxExtent;
      const float whole = floorf(offset), rest = is_far ? 0 : offset - whole;
      const int32_t base = pop_base(tile, position, tap, axis);
      int32_t cell = is_near ? base + int32_t(whole) : -2;
      if (Rank == 0) cell += (rest > 0.5f) | ((rest == 0.5f) & (cell & 1));
      fraction[axis] = Rank == 0 && is_near ? 0 : rest;
      // An open border leaves out a sample that lies exactly one pixel before the image.
      const bool is_cut = (tile.grid.axes[axis].border == Border::kOpen) & (cell < 0) & (rest == 0);
      low[axis] = cell;
      high[axis] = cell + 1;
      exists[axis][0] = uint32_t(cell) < size;
      exists[axis][1] = (uint32_t(cell + 1) < size) & !is_cut;
      first += cell * stride;
      strides[axis] = stride;
      stride *= size;
    }
    JAX_DCN_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      uint32_t pixel = first;
      bool is_inside = true;
      JAX_DCN_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) {
        if (is_high<kAxes>(corner, axis)) pixel += strides[axis];
        is_inside &= exists[axis][is_high<kAxes>(corner, axis)];
      }
      this->pixels[corner] = is_inside ? int32_t(pixel) : -1;
    }
  }

  template <class Offset>
  __device__ __forceinline__ void place(const Tile& tile, uint32_t part,
                                        const Position<Rank>& position, uint32_t tap,
                                        const Offset (&offsets)[kAxes]) {
    const Level& map = find_level(tile, position, tap);
    Location<Offset, int32_t> at[kAxes] = {};
    int32_t sizes[kAxes];
    JAX_DCN_UNROLL
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      sizes[axis] = 1;
      if (axis < axis_count<Rank>(tile)) {
        int32_t base = pop_base(tile, position, tap, axis);
        if (tile.origins) {
          base += tile.grid.axes[axis].origin(
              tile.origins[int64_t{part} * axis_count<Rank>(tile) + axis]);
        }
        sizes[axis] = map.sizes[axis];
        at[axis] = locate<true>(tile.grid, axis, offsets[axis], base, sizes[axis]);
      }
      fraction[axis] = static_cast<Real>(at[axis].fraction);
      low[axis] = at[axis].low;
      high[axis] = at[axis].high;
    }
    const int32_t first = image * tile.grid.pixels + map.first_pixel;
    JAX_DCN_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      this->pixels[corner] = corner_pixel(at, sizes, first, corner);
    }
  }

  template <bool Moved>
  __device__ __forceinline__ void weigh() {
    JAX_DCN_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      this->weights[corner] = mask * (Moved ? moved_weight(fraction, tangent, corner)
                                            : corner_weight(fraction, corner));
    }
  }
};

}  // namespace jax_dcn::cuda
