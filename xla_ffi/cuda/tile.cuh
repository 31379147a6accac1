// What every kernel knows about its tile of output positions, and how threads share its work.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "common/grid.h"

namespace jax_dcn::cuda {

constexpr int kBlockThreads = 256;
constexpr int kVectorBytes = 16;
constexpr int kWarpBits = 5;
constexpr unsigned kWholeWarp = 0xffffffffu;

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

  // For all dtypes but float64, a read in two steps with no branch. Only `decode` waits for it.
  __device__ __forceinline__ const char* address(int64_t i) const {
    return static_cast<const char*>(data) + i * (type == Type::kFloat ? 4 : 2);
  }

  __device__ __forceinline__ uint32_t fetch(const char* from, uint32_t i) const {
    return type == Type::kFloat ? reinterpret_cast<const uint32_t*>(from)[i]
                                : reinterpret_cast<const uint16_t*>(from)[i];
  }

  __device__ __forceinline__ float decode(uint32_t bits) const {
    const float half = static_cast<float>(__ushort_as_half(static_cast<uint16_t>(bits)));
    const float other = __uint_as_float(bits << (type == Type::kFloat ? 0 : 16));
    return type == Type::kHalf ? half : other;
  }
};

struct Tile {
  Grid grid;
  Divisor out[kMaxRank], taps[kMaxRank], positions, tap_count, groups;
  int64_t parts, x_size;                  // The elements of x in one part.
  int32_t images, rows, channels, width;  // `width` is the channels of one offset group.
  uint32_t samples;                       // In one part: rows x taps x groups.
  int team_bits;                          // A team of 2^team_bits lanes shares each item.
  const int32_t *start, *origins;         // For the second, see `Buffers::origins`.
  // With a tangent, all results are differentiated in its direction.
  Field offsets, mask, offsets_tangent;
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
};

// Columns, or their cotangent: `(parts, column groups, rows, taps, width)`, in which one tap may
// stand for all. There may be more rows than the tile has.
template <class T>
struct Columns {
  T* data;
  Divisor width;
  int32_t groups, taps;
  int64_t group_size;

  __device__ __forceinline__ int64_t line(int64_t part, SampleId id) const {
    return part * groups * group_size +
           (id.row * int64_t{taps} + (taps > 1 ? id.tap : 0)) * width.value;
  }

  // `channel` counts all of x's.
  __device__ __forceinline__ T* at(int64_t line, uint32_t channel) const {
    const uint32_t within = width.pop(channel);
    return data + (line + channel * group_size + within);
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

__device__ __forceinline__ uint32_t team_lane(int team_bits) {
  return threadIdx.x & ((1u << team_bits) - 1);
}

// All lanes of the warp must call this.
template <class Real>
__device__ __forceinline__ Real team_sum(int team_bits, Real value) {
  for (int distance = (1 << team_bits) / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

// Calls `body(channel)` for this lane's share of `width` channels, `Count` at a time.
template <int Count, class Body>
__device__ __forceinline__ void for_each_vector(uint32_t first, uint32_t width, int team_bits,
                                                Body body) {
  const uint32_t end = first + width, step = Count << team_bits;
  for (uint32_t c = first + team_lane(team_bits) * Count; c < end; c += step) body(c);
}

// The same for an offset group.
template <int Count, class Body>
__device__ __forceinline__ void for_each_vector(const Tile& tile, uint32_t group, int team_bits,
                                                Body body) {
  for_each_vector<Count>(group * tile.width, tile.width, team_bits, body);
}

template <int Count, class Body>
__device__ __forceinline__ void for_each_vector(const Tile& tile, uint32_t group, Body body) {
  for_each_vector<Count>(tile, group, tile.team_bits, body);
}

}  // namespace jax_dcn::cuda
