// The gradients of the offsets and the mask. Both follow from a sample's *dots*: the products of
// its corners with the cotangent.
#pragma once

#include "cuda/sample.cuh"

namespace jax_dcn::cuda {

// Writes a team's sum of each value to `totals`. In each step a lane gives half of its values away,
// so four sums over eight lanes take four shuffles. All lanes of the warp must call this.
template <int Count, class Real>
__device__ __forceinline__ void write_team_sums(uint32_t lanes, const Real (&values)[Count],
                                                Real* totals) {
  if constexpr (Count == 1) {
    const Real sum = team_sum(__popc(lanes - 1), values[0]);
    if ((threadIdx.x & (lanes - 1)) == 0) *totals = sum;
  } else if (lanes == 1) {
    JAX_DCN_UNROLL
    for (int i = 0; i < Count; ++i) totals[i] = values[i];
  } else {
    const bool is_upper = threadIdx.x & (lanes / 2);
    Real kept[Count / 2];
    JAX_DCN_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      const Real lower = values[i], upper = values[Count / 2 + i];
      kept[i] = (is_upper ? upper : lower) +
                __shfl_xor_sync(kWholeWarp, is_upper ? lower : upper, lanes / 2);
    }
    write_team_sums(lanes / 2, kept, totals + (is_upper ? Count / 2 : 0));
  }
}

// Those that are null are not computed.
struct FieldGradients {
  Field offsets, mask;

  // `index` is the sample's in the mask.
  template <int Rank, class Real>
  __device__ __forceinline__ void write(const Tile& tile, int64_t index,
                                        const Sample<Rank, Real>& sample,
                                        const PerCorner<Rank, Real>& dots) const {
    Real value, slopes[kMostAxes<Rank>];
    const auto differentiate = [&](auto moved) {
      const auto at = [&](int axes) {
        return interpolate<decltype(moved)::value>(sample.fraction, sample.tangent, dots.values,
                                                   axes);
      };
      value = at(0);
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        slopes[axis] = sample.mask * sample.pixels_per_offset(tile, axis) * at(1 << axis);
      }
    };
    if constexpr (Rank == 0) {
      value = corner_weight(sample.fraction, 0) * dots[0];
    } else {
      tile.offsets_tangent.data ? differentiate(std::true_type{})
                                : differentiate(std::false_type{});
      if (offsets.data) offsets.set(index * Rank, slopes);
    }
    if (mask.data) mask.set(index, {value});
  }
};

}  // namespace jax_dcn::cuda
