// The main kernels: a tile of columns, their sum over the taps, and all gradients in one pass.
#pragma once

#include "cuda/vector.cuh"

namespace jax_dcn::cuda {

// Sets each kernel's register budget. Left to itself, the compiler spills to gain occupancy.
template <class T, int Rank>
constexpr int kResidentBlocks = Rank == 3 || sizeof(T) == 8 ? 2 : 3;

template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, (kResidentBlocks<T, Rank>))
    columns_kernel(const Tile tile, const T* __restrict__ x, T* __restrict__ columns) {
  for_each_item(tile, tile.samples, [&](int64_t part, uint32_t item, bool active) {
    if (!active) return;
    const Sample<Rank, Wide<T>> sample(tile, part, SampleId::of(tile, item));
    T* column = columns + (part * tile.samples + item) * tile.width;
    for_each_vector<Count>(tile, [&](uint32_t channel) {
      Corners<T, Rank, Count>(tile, sample, x, channel).blend(sample).store(column + channel);
    });
  });
}

// `weights` is null, or a depthwise kernel `(parts, taps, channels)`.
template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, (kResidentBlocks<T, Rank>))
    sum_kernel(const Tile tile, const T* __restrict__ x, const T* __restrict__ weights,
               T* __restrict__ sums) {
  using Values = Vector<Wide<T>, Count>;
  const uint32_t taps = tile.tap_count.value;
  for_each_item(tile, tile.rows * tile.groups.value, [&](int64_t part, uint32_t row, bool active) {
    if (!active) return;
    const uint32_t group = tile.groups.pop(row);
    for_each_vector<Count>(tile, [&](uint32_t channel) {
      Values sum;
      for (uint32_t tap = 0; tap < taps; ++tap) {
        const Sample<Rank, Wide<T>> sample(tile, part, {row, tap, group});
        Values value = Corners<T, Rank, Count>(tile, sample, x, channel).blend(sample);
        if (weights) {
          const int64_t line = (part * taps + tap) * tile.channels;
          value.multiply(Values::load(weights + line + group * tile.width + channel));
        }
        sum.add(value);
      }
      sum.store(sums + SampleId{row, 0, group}.in_columns(tile, part, 1) + channel);
    });
  });
}

// The cotangent of the columns, or of their sum if it has one tap.
template <class T>
struct Cotangent {
  const T* data;
  int taps;

  __device__ __forceinline__ const T* of(const Tile& tile, int64_t part, SampleId id) const {
    return data + id.in_columns(tile, part, taps);
  }
};

// Those that are null are not computed. `columns`, for the kernel's gradient, may be the
// cotangent's own buffer.
template <class T>
struct Gradients {
  Wide<T>* x;
  Field offsets, mask;
  T* columns;
};

template <class Real>
__device__ __forceinline__ Real team_sum(const Tile& tile, Real value) {
  for (int distance = (1 << tile.team_bits) / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  }
  return value;
}

template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, (kResidentBlocks<T, Rank>))
    backward_kernel(const Tile tile, const T* __restrict__ x, const Cotangent<T> cotangent,
                    const Gradients<T> gradients) {
  using Real = Wide<T>;
  const bool reads_x = gradients.offsets.data || gradients.mask.data || gradients.columns;
  for_each_item(tile, tile.samples, [&](int64_t part, uint32_t item, bool active) {
    const SampleId id = SampleId::of(tile, item);
    const Sample<Rank, Real> sample(tile, part, id);
    const T* incoming_line = cotangent.of(tile, part, id);
    if (active && gradients.x) {
      // A loop of its own, in which neighbouring lanes add to neighbouring addresses.
      constexpr int kCount = kAtomicCount<Real, Count>;
      for_each_vector<kCount>(tile, [&](uint32_t channel) {
        const auto incoming = Vector<Real, kCount>::load(incoming_line + channel);
        JAX_DCN_UNROLL
        for (int corner = 0; corner < 1 << Rank; ++corner) {
          if (!sample.has(corner)) continue;
          const int64_t at = sample.origin + tile.corner_step[corner] + channel;
          incoming.add_atomically(gradients.x + at, sample.weight(corner));
        }
      });
    }
    __syncwarp();  // The columns may overwrite what another lane has just read.

    Real dots[1 << Rank] = {};
    if (active && reads_x) {
      for_each_vector<Count>(tile, [&](uint32_t channel) {
        const auto incoming = Vector<Real, Count>::load(incoming_line + channel);
        const Corners<T, Rank, Count> corners(tile, sample, x, channel);
        JAX_DCN_UNROLL
        for (int corner = 0; corner < 1 << Rank; ++corner) {
          dots[corner] += corners[corner].dot(incoming);
        }
        if (gradients.columns) {
          const int64_t at = (part * tile.samples + item) * tile.width + channel;
          corners.blend(sample).store(gradients.columns + at);
        }
      });
    }

    // Inactive teams take part in the shuffles too, which name the whole warp.
    const bool writes = active && team_lane(tile) == 0;
    const int64_t index = id.in_mask(tile, part);
    if (gradients.mask.data) {
      const Real value = team_sum(tile, interpolate(sample.fraction, dots));
      if (writes) gradients.mask.set(index, value);
    }
    if (gradients.offsets.data) {
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        const Real slope = team_sum(tile, interpolate(sample.fraction, dots, axis));
        if (writes) gradients.offsets.set(index * Rank + axis, sample.mask * slope);
      }
    }
  });
}

}  // namespace jax_dcn::cuda
