// How a kernel finds a sample in x.
#pragma once

#include "cuda/tile.cuh"

namespace jax_dcn::cuda {

// The address is computed in bytes, which takes one instruction.
template <class E>
__device__ __forceinline__ E* pixel_at(const Tile& tile, E* first, int32_t pixel) {
  using Byte = std::conditional_t<std::is_const_v<E>, const char, char>;
  const uint32_t step = tile.channels * uint32_t{sizeof(E)};
  return reinterpret_cast<E*>(reinterpret_cast<Byte*>(first) + uint64_t{uint32_t(pixel)} * step);
}

// What all taps of an output position share.
template <int Rank>
struct Position {
  int32_t image, bases[Rank];

  __device__ __forceinline__ Position(const Tile& tile, int64_t part, uint32_t row) {
    // `start` is on the device, where no handler can check it, so it is clamped like a slice.
    const int32_t last_start = tile.images * tile.grid.positions - tile.rows;
    uint32_t number = min(max(tile.start[part], 0), last_start) + row;
    uint32_t within = tile.positions.pop(number);
    image = number;
    JAX_DCN_UNROLL
    for (int axis = Rank - 1; axis >= 0; --axis) {
      bases[axis] = tile.grid.axes[axis].base(tile.out[axis].pop(within), 0);
      if (tile.origins)
        bases[axis] += tile.grid.axes[axis].origin(tile.origins[part * Rank + axis]);
    }
  }
};

// The level of `tap`, which is not below `level`.
__device__ __forceinline__ int level_of(const Tile& tile, int32_t tap, int level = 0) {
  while (tap >= tile.grid.levels[level].end_tap) ++level;
  return level;
}

// Each kernel keeps only the members that it reads.
template <int Rank, class Real>
struct Sample {
  static constexpr int kCorners = 1 << Rank;
  int32_t pixels[kCorners];  // In its part of x. One of -1 counts as zero, and must not be touched.
  Real weights[kCorners];    // With the mask applied.
  Real fraction[Rank], tangent[Rank] = {}, mask;
  int32_t image, level, low[Rank], high[Rank];

  // From fields that have been read, on a grid that does not fold.
  template <class Offset>
  __device__ __forceinline__ Sample(const Tile& tile, const Position<Rank>& position, uint32_t tap,
                                    int level, const Offset (&offsets)[Rank], Real mask)
      : mask(mask), image(position.image), level(level) {
    place<false>(tile, position, tap, offsets);
    weigh<false>();
  }

  __device__ __forceinline__ Sample(const Tile& tile, int64_t part, SampleId id) : mask(1) {
    const int64_t index = id.in_mask(tile, part);
    if (tile.mask.data) tile.mask.get<1>(index, &mask);
    const Position<Rank> position(tile, part, id.row);
    image = position.image;
    level = level_of(tile, id.tap);
    const auto read_and_place = [&](auto offset) {
      decltype(offset) offsets[Rank];
      tile.offsets.get<Rank>(index * Rank, offsets);
      place<true>(tile, position, id.tap, offsets);
    };
    tile.offsets.type == Field::Type::kDouble ? read_and_place(double{}) : read_and_place(Real{});
    if (!tile.offsets_tangent.data) {
      weigh<false>();
      return;
    }
    tile.offsets_tangent.get<Rank>(index * Rank, tangent);
    JAX_DCN_UNROLL
    for (int axis = 0; axis < Rank; ++axis) tangent[axis] *= pixels_per_offset(tile, axis);
    weigh<true>();
  }

  __device__ __forceinline__ Real pixels_per_offset(const Tile& tile, int axis) const {
    return tile.grid.normalized ? tile.grid.levels[level].sizes[axis] : 1;
  }

  // Interpolates a value at each corner, differentiated along the axes in the bits of `slopes`.
  __device__ __forceinline__ Real of(const Tile& tile, const Real (&values)[kCorners],
                                     int slopes = 0) const {
    return tile.offsets_tangent.data ? interpolate<true>(fraction, tangent, values, slopes)
                                     : interpolate<false>(fraction, tangent, values, slopes);
  }

 private:
  template <bool Folds, class Offset>
  __device__ __forceinline__ void place(const Tile& tile, const Position<Rank>& position,
                                        uint32_t tap, const Offset (&offsets)[Rank]) {
    const Level& map = tile.grid.levels[level];
    Location<Offset, int32_t> at[Rank];
    int32_t sizes[Rank];
    JAX_DCN_UNROLL
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const int32_t step = axis ? tile.taps[axis].pop(tap) : tap;
      const int32_t base = position.bases[axis] + step * tile.grid.axes[axis].dilation;
      sizes[axis] = map.sizes[axis];
      at[axis] = locate<Folds>(tile.grid, axis, offsets[axis], base, sizes[axis]);
      fraction[axis] = static_cast<Real>(at[axis].fraction);
      low[axis] = at[axis].low;
      high[axis] = at[axis].high;
    }
    const int32_t first = image * tile.grid.pixels + map.first_pixel;
    JAX_DCN_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      pixels[corner] = corner_pixel(at, sizes, first, corner);
    }
  }

  template <bool Moved>
  __device__ __forceinline__ void weigh() {
    JAX_DCN_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      weights[corner] = mask * (Moved ? moved_weight(fraction, tangent, corner)
                                      : corner_weight(fraction, corner));
    }
  }
};

}  // namespace jax_dcn::cuda
