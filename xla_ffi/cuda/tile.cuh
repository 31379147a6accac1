// What every kernel knows about its tile of output positions, and how it finds a sample in x.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "common/geometry.h"

namespace jax_dcn::cuda {

constexpr int kBlockThreads = 256;
constexpr int kVectorBytes = 16;

// The type that sums run in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Division of numbers below 2^31 by a multiplication, since the hardware has no integer divider.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < value) ++shift;
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {value, static_cast<uint32_t>((excess << 32) / value + 1), shift};
  }

  // Leaves the quotient in `number`, and returns the remainder.
  __device__ __forceinline__ uint32_t pop(uint32_t& number) const {
    const uint32_t quotient = (__umulhi(number, multiplier) + number) >> shift;
    const uint32_t remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

// Offsets, a mask or their gradients. The dtype is a uniform branch rather than a template
// argument, which would multiply the number of kernels by 16.
struct Field {
  enum class Type { kHalf, kBfloat, kFloat, kDouble };
  void* data;
  Type type;

  // One branch for all `Count` values, so that their loads are in flight together.
  template <int Count, class Real>
  __device__ __forceinline__ void get(int64_t first, Real* values) const {
    const auto read = [&](const auto* from) {
      using Read = Wide<std::decay_t<decltype(*from)>>;
      JAX_DCN_UNROLL
      for (int i = 0; i < Count; ++i) values[i] = static_cast<Read>(from[first + i]);
    };
    if (type == Type::kFloat) return read(static_cast<const float*>(data));
    if (type == Type::kBfloat) return read(static_cast<const __nv_bfloat16*>(data));
    if (type == Type::kHalf) return read(static_cast<const __half*>(data));
    read(static_cast<const double*>(data));
  }

  template <class Real>
  __device__ __forceinline__ void set(int64_t i, Real value) const {
    const float single = static_cast<float>(value);
    if (type == Type::kFloat) static_cast<float*>(data)[i] = single;
    if (type == Type::kBfloat) static_cast<__nv_bfloat16*>(data)[i] = __nv_bfloat16(single);
    if (type == Type::kHalf) static_cast<__half*>(data)[i] = __half(single);
    if (type == Type::kDouble) static_cast<double*>(data)[i] = value;
  }
};

struct Tile {
  Geometry geometry;
  Divisor out[kMaxRank], taps[kMaxRank], tap_count, groups;
  int64_t corner_step[1 << kMaxRank];  // From a sample's first corner, in elements of x.
  int64_t parts;
  int32_t images, rows, channels, width;  // `width` is the channels of one offset group.
  uint32_t samples;                       // In one part: rows x taps x groups.
  int team_bits;                          // A team of 2^team_bits lanes shares each item.
  const int32_t* start;
  Field offsets, mask;
};

// Samples are numbered in the order of the columns, so that neighbouring teams write neighbours.
struct SampleId {
  uint32_t row, tap, group;

  __device__ __forceinline__ static SampleId of(const Tile& tile, uint32_t number) {
    const uint32_t group = tile.groups.pop(number);
    const uint32_t tap = tile.tap_count.pop(number);
    return {number, tap, group};
  }

  __device__ __forceinline__ int64_t in_mask(const Tile& tile, int64_t part) const {
    return part * tile.samples + ((row * tile.groups.value + group) * tile.tap_count.value + tap);
  }

  // In an array `(parts, rows, taps, channels)`, where one tap stands for all if `taps` is 1.
  __device__ __forceinline__ int64_t in_columns(const Tile& tile, int64_t part, int taps) const {
    const int64_t line = (part * tile.rows + row) * taps + (taps > 1 ? tap : 0);
    return line * tile.channels + group * tile.width;
  }
};

template <int Rank, class Real>
struct Sample {
  static constexpr int kCorners = 1 << Rank;
  int64_t origin;  // Of the first corner in x. Only `valid` corners may be touched.
  uint32_t valid;  // A bit for each corner in the image.
  int32_t image, cell[Rank];
  Real fraction[Rank], mask;

  __device__ __forceinline__ Sample(const Tile& tile, int64_t part, SampleId id) {
    // `start` is on the device, where no handler can check it, so it is clamped like a slice.
    const int32_t last_start = tile.images * tile.geometry.positions - tile.rows;
    uint32_t position = min(max(tile.start[part], 0), last_start) + id.row, tap = id.tap;
    const int64_t index = id.in_mask(tile, part);
    mask = 1;
    if (tile.mask.data) tile.mask.get<1>(index, &mask);
    valid = (1u << kCorners) - 1;
    int32_t bases[Rank];
    JAX_DCN_UNROLL
    for (int axis = Rank - 1; axis >= 0; --axis) {
      bases[axis] =
          tile.geometry.axes[axis].base(tile.out[axis].pop(position), tile.taps[axis].pop(tap));
    }
    if (tile.offsets.type == Field::Type::kDouble) {
      place<double>(tile, index, bases);
    } else {
      place<Real>(tile, index, bases);
    }
    image = position;
    int64_t pixel = part * tile.images + image;
    JAX_DCN_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      pixel = pixel * tile.geometry.axes[axis].size + cell[axis];
    }
    origin = pixel * tile.channels + id.group * tile.width;
  }

  __device__ __forceinline__ bool has(int corner) const { return (valid >> corner) & 1; }

  __device__ __forceinline__ Real weight(int corner) const {
    return mask * corner_weight(fraction, corner);
  }

 private:
  template <class Offset>
  __device__ __forceinline__ void place(const Tile& tile, int64_t index, const int32_t* bases) {
    Offset offsets[Rank];
    tile.offsets.get<Rank>(index * Rank, offsets);
    JAX_DCN_UNROLL
    for (int axis = 0; axis < Rank; ++axis)
      place_on(tile.geometry, axis, bases[axis], offsets[axis]);
  }

  template <class Offset>
  __device__ __forceinline__ void place_on(const Geometry& geometry, int axis, int32_t base,
                                           Offset offset) {
    const int32_t size = geometry.axes[axis].size;
    const auto at = locate(offset, base, size, geometry.open_border);
    uint32_t high_corners = 0;
    JAX_DCN_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      high_corners |= uint32_t{is_high<Rank>(corner, axis)} << corner;
    }
    cell[axis] = at.inside ? at.cell : 0;
    fraction[axis] = static_cast<Real>(at.fraction);
    if (!at.inside) valid = 0;
    if (at.cell < 0) valid &= high_corners;
    if (at.cell >= size - 1) valid &= ~high_corners;
  }
};

// Calls `body(part, item, active)` for the items of every part, a team to an item. All threads of a
// block make the same number of calls, so that `body` may shuffle; the surplus are not `active`.
template <class Body>
__device__ __forceinline__ void for_each_item(const Tile& tile, uint32_t items, Body body) {
  const uint32_t teams = kBlockThreads >> tile.team_bits;
  for (int64_t part = blockIdx.y; part < tile.parts; part += gridDim.y) {
    for (uint32_t first = blockIdx.x * teams; first < items; first += gridDim.x * teams) {
      const uint32_t item = first + (threadIdx.x >> tile.team_bits);
      body(part, item < items ? item : 0, item < items);
    }
  }
}

__device__ __forceinline__ uint32_t team_lane(const Tile& tile) {
  return threadIdx.x & ((1u << tile.team_bits) - 1);
}

// Calls `body(channel)` for this lane's share of an offset group, `Count` channels at a time.
template <int Count, class Body>
__device__ __forceinline__ void for_each_vector(const Tile& tile, Body body) {
  const uint32_t width = tile.width, step = Count << tile.team_bits;
  for (uint32_t channel = team_lane(tile) * Count; channel < width; channel += step) body(channel);
}

}  // namespace jax_dcn::cuda
