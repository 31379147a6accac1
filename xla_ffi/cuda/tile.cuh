// What every kernel knows about its tile of output positions, and how threads share its work.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "common/grid.h"

namespace jax_dcn::cuda {

constexpr int kVectorBytes = 16;
constexpr int kWarpBits = 5, kWarpLanes = 1 << kWarpBits;
constexpr int kBlockThreads = 256, kBlockWarps = kBlockThreads / kWarpLanes;
constexpr unsigned kWholeWarp = 0xffffffffu;

#ifdef __CUDACC__
#define JAX_DCN_PRAGMA(text) _Pragma(#text)
#define JAX_DCN_UNROLL_BY(count) JAX_DCN_PRAGMA(unroll(count))
#else
#define JAX_DCN_UNROLL_BY(count)
#endif

__device__ __forceinline__ uint32_t warp_lane() { return threadIdx.x % kWarpLanes; }
__device__ __forceinline__ uint32_t block_warp() { return threadIdx.x / kWarpLanes; }

// For a count below 2^31.
JAX_DCN_ANYWHERE constexpr uint32_t ceil_div(uint32_t count, uint32_t divisor) {
  return (count + divisor - 1) / divisor;
}

// The exponent of the first power of two that is not below `value`.
inline uint32_t bits_to_hold(uint32_t value) {
  uint32_t bits = 0;
  while ((uint64_t{1} << bits) < value) ++bits;
  return bits;
}

// The type that sums run in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Division of numbers below 2^31 by a multiplication, since the hardware has no integer divider.
struct Divisor {
  uint32_t multiplier, shift, value, negated;

  static Divisor of(uint32_t value) {
    const uint32_t shift = bits_to_hold(value);
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {static_cast<uint32_t>((excess << 32) / value + 1), shift, value, 0 - value};
  }

  // Leaves the quotient in `number`, and returns the remainder.
  __device__ __forceinline__ uint32_t pop(uint32_t& number) const {
    const uint32_t quotient = (__umulhi(number, multiplier) + number) >> shift;
    const uint32_t remainder = number + quotient * negated;
    number = quotient;
    return remainder;
  }
};

// Offsets, a mask or their gradients. The dtype is a uniform branch rather than a template
// argument, which would multiply the number of kernels by 16.
struct Field {
  enum class Type { kHalf, kBfloat, kFloat, kDouble };
  void* data;
  Type type = Type::kFloat;

  // One branch for all `count` values, so that their loads are in flight together.
  template <int Most, class Real>
  __device__ __forceinline__ void get(int64_t first, Real* values, int count = Most) const {
    const auto read = [&](const auto* from) {
      using Read = Wide<std::decay_t<decltype(*from)>>;
      JAX_DCN_UNROLL
      for (int i = 0; i < Most; ++i) {
        if (i < count) values[i] = static_cast<Read>(from[first + i]);
      }
    };
    if (type == Type::kFloat) return read(static_cast<const float*>(data));
    if (type == Type::kBfloat) return read(static_cast<const __nv_bfloat16*>(data));
    if (type == Type::kHalf) return read(static_cast<const __half*>(data));
    read(static_cast<const double*>(data));
  }

  template <int Count, class Real>
  __device__ __forceinline__ void set(int64_t first, const Real (&values)[Count]) const {
    const auto write = [&](auto* to) {
      using Written = std::decay_t<decltype(*to)>;
      JAX_DCN_UNROLL
      for (int i = 0; i < Count; ++i)
        to[first + i] = Written(static_cast<Wide<Written>>(values[i]));
    };
    if (type == Type::kFloat) return write(static_cast<float*>(data));
    if (type == Type::kBfloat) return write(static_cast<__nv_bfloat16*>(data));
    if (type == Type::kHalf) return write(static_cast<__half*>(data));
    write(static_cast<double*>(data));
  }

  // For all dtypes but float64, a read in two steps with no branch. Only `decode` waits for it.
  __device__ __forceinline__ uint32_t fetch(uint32_t i) const {
    return type == Type::kFloat ? static_cast<const uint32_t*>(data)[i]
                                : static_cast<const uint16_t*>(data)[i];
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
  int64_t parts, x_size;  // `x_size` counts the elements of x in one part.
  int32_t images, rows;
  uint32_t last_start;
  uint32_t channels, width;        // `width` is the channels of one offset group.
  uint32_t samples;                // In one part: rows x taps x groups.
  const int32_t *start, *origins;  // Null for zeros. See `Buffers::origins`.
  // With a tangent, all results are differentiated in its direction.
  Field offsets, mask, offsets_tangent;
  // Whether `Sample::place_plainly` may locate the samples. That needs aligned float32 offsets, no
  // tangent or origin, no float64 mask, zero or open borders, and fewer than 2^31 samples in all
  // parts. Nearest sampling is plain only in the kernels of rank 0.
  bool is_plain;
  uint32_t first_part;  // Of this launch, whose grid's height is limited.

  __device__ __forceinline__ uint32_t part() const { return first_part + blockIdx.y; }
};

// An order of a tile's positions in which any run is a compact patch of the output, whose samples
// share pixels. It goes down the columns of a band of 2^bits lines, and then takes the next band:
//
//   0  2  4  6  8
//   1  3  5  7  9
//  10 12 14 16 18
//  11 13 15 17 19
//  20 21 22 23 24    The positions after the last whole band keep their order.
struct Bands {
  uint32_t bits, line, banded;
  Divisor band;

  static Bands of(const Tile& tile, uint32_t bits) {
    const uint32_t line = tile.out[tile.grid.rank - 1].value, rows = tile.rows;
    if (line == tile.positions.value) return {0, 0, 0, Divisor::of(1)};
    while (bits && line > rows >> bits) --bits;
    return {bits, line, rows - rows % (line << bits), Divisor::of(line << bits)};
  }

  __device__ __forceinline__ uint32_t row(uint32_t number) const {
    uint32_t quotient = number;
    const uint32_t within = band.pop(quotient), column = within >> bits;
    return number < banded ? number - within + (within - (column << bits)) * line + column : number;
  }
};

// How lanes share the vectors of an offset group: a team of `lanes` takes them in `ranges` turns.
struct Teams {
  Divisor lanes;
  uint32_t ranges;

  static Teams of(uint32_t vectors, uint32_t most_lanes) {
    const uint32_t ranges = ceil_div(vectors, most_lanes);
    return {Divisor::of(ceil_div(vectors, ranges)), ranges};
  }
};

// Samples are numbered in the order of the columns, so that neighbouring teams write neighbours.
struct SampleId {
  uint32_t row, tap, group;

  __device__ __forceinline__ static SampleId of(const Tile& tile, uint32_t number) {
    const uint32_t group = tile.groups.pop(number);
    const uint32_t tap = tile.tap_count.pop(number);
    return {number, tap, group};
  }

  // Its index in the mask: within its part, and among all parts.
  __device__ __forceinline__ uint32_t in_part(const Tile& tile) const {
    return (row * tile.groups.value + group) * tile.tap_count.value + tap;
  }

  __device__ __forceinline__ int64_t in_mask(const Tile& tile, uint32_t part) const {
    return uint64_t{part} * tile.samples + in_part(tile);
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

  Columns<const T> read_only() const { return {data, width, groups, taps, group_size}; }

  __device__ __forceinline__ uint32_t line(SampleId id) const {
    return taps > 1 ? id.row * taps + id.tap : id.row;
  }

  __device__ __forceinline__ int64_t part_size() const { return groups * group_size; }

  // The distance from the start of a line in the first group. `channel` counts all of x's.
  __device__ __forceinline__ int64_t within_line(uint32_t channel) const {
    const uint32_t within = width.pop(channel);
    return channel * group_size + within;
  }

  __device__ __forceinline__ T* at(uint32_t part, uint32_t line, uint32_t channel) const {
    return data + (part * part_size() + int64_t{line} * width.value + within_line(channel));
  }
};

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
__device__ __forceinline__ void for_each_vector(uint32_t width, int team_bits, Body body) {
  for (uint32_t c = team_lane(team_bits) * Count; c < width; c += Count << team_bits) body(c);
}

}  // namespace jax_dcn::cuda
