// Where a sample lies and how its corners are weighted, for the CPU and the CUDA kernels.
// jax_dcn/_geometry.py has the same rules.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define JAX_DCN_INLINE __device__ __forceinline__
#define JAX_DCN_ANYWHERE __host__ __device__ __forceinline__
#define JAX_DCN_UNROLL _Pragma("unroll")
#else
#define JAX_DCN_INLINE inline __attribute__((always_inline))
#define JAX_DCN_ANYWHERE JAX_DCN_INLINE
#define JAX_DCN_UNROLL _Pragma("GCC unroll 16")
#endif

namespace jax_dcn {

constexpr int kMaxRank = 3, kMaxLevels = 8;
// An offset this large is outside every image we accept, and a smaller one cannot overflow an
// int32 when added to a base. jax_dcn/_static/sizes.py has the same bounds.
constexpr int32_t kMaxExtent = 1 << 30;
constexpr int64_t kMaxIndex = INT32_MAX;
constexpr int32_t kMaxChannels = 1 << 29;  // A pixel's bytes fit 32 bits.

enum class Border { kZeros, kOpen, kEdge, kReflect, kSymmetric, kWrap };

struct Axis {
  int32_t out, taps, stride, pad_low, dilation;
  Border border;
  int32_t last_origin;  // A larger one could overflow a position.

  // What a call's "origin" adds to every base. No handler can check a value on a device.
  JAX_DCN_INLINE int32_t origin(int32_t given) const {
    return given < 0 ? 0 : given < last_origin ? given : last_origin;
  }

  // The undeformed position of a tap.
  JAX_DCN_INLINE int32_t base(int32_t output, int32_t tap) const {
    return output * stride - pad_low + tap * dilation;
  }
};

// One of the maps whose pixels are joined in an image. It is read by the taps from the previous
// level's `end_tap` up to its own.
struct Level {
  int32_t sizes[kMaxRank], first_pixel, end_tap;
};

struct Grid {
  int rank, level_count;
  Axis axes[kMaxRank];
  Level levels[kMaxLevels];
  bool normalized;  // An offset u then counts as u * size - 0.5 pixels.
  bool nearest;     // A sample then has its first corner alone.
  int32_t pixels, taps;
  int32_t positions;  // In one image: those of `out`, once or several times over.
};

// In this file, `Real` and `Int` are numbers, or vectors of numbers of one size.
template <class To, class From>
JAX_DCN_INLINE To convert(From value) {
  if constexpr (std::is_arithmetic_v<From>) {
    return static_cast<To>(value);
  } else {
#ifndef __CUDACC__
    return __builtin_convertvector(value, To);
#endif
  }
}

template <class Mask>
JAX_DCN_INLINE bool any_lane(Mask mask) {
  if constexpr (std::is_arithmetic_v<Mask>) {
    return mask;
  } else {
    auto all = mask[0];
    for (unsigned lane = 1; lane < sizeof mask / sizeof all; ++lane) all |= mask[lane];
    return all;
  }
}

// The remainder that is not negative. Divides only for what lies more than a period away.
template <class Int>
JAX_DCN_INLINE Int modulo(Int index, Int period) {
  if (any_lane((index < -period) | (index >= period))) {
    index = index >= period ? index - period : index;
    if (any_lane((index < -period) | (index >= period))) index %= period;
  }
  return index < 0 ? index + period : index;
}

// Never fused with a later sum, which would move a pixel's centre into the cell before it, and only
// on some processors.
template <class Real>
JAX_DCN_INLINE Real rounded_product(Real a, Real b) {
#ifdef __CUDACC__
  if constexpr (sizeof(Real) == 4) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  Real product = a * b;
  asm("" : "+m"(product));
  return product;
#endif
}

// The two pixels that a sample lies between on one axis, after the border rule. A pixel of -1
// counts as zero, and is never read.
template <class Real, class Int>
struct Location {
  Int low, high;
  Real fraction;
  Int cell;  // With a border of zeros, it is from -1 to size - 1 if either pixel exists.
};

// Whether a grid needs more than `locate<false>` does.
inline bool folds(const Grid& grid) {
  bool any = grid.nearest;
  for (int axis = 0; axis < grid.rank; ++axis) any |= grid.axes[axis].border > Border::kOpen;
  return any;
}

template <bool Folds, class Real, class Int>
JAX_DCN_INLINE Location<Real, Int> locate(const Grid& grid, int axis, Real offset, Int base,
                                          Int size) {
  const Border border = grid.axes[axis].border;
  const Int none = Int{} - 1;
  if (grid.normalized) offset = rounded_product(offset, convert<Real>(size)) - 0.5f;
  const auto near = (offset > float{-kMaxExtent}) & (offset < float{kMaxExtent});
  const Real bounded = near ? offset : Real{};
  const Int truncated = convert<Int>(bounded);
  const Int whole = convert<Real>(truncated) > bounded ? truncated - 1 : truncated;
  Int cell = base + whole;
  // A NaN offset stays in the fraction, and so reaches this sample's value and nothing else.
  Real fraction = (offset != offset ? offset : bounded) - convert<Real>(whole);
  if (Folds && grid.nearest) {
    cell = (fraction > 0.5f) | ((fraction == 0.5f) & ((cell & 1) == 1)) ? cell + 1 : cell;
    fraction = near ? Real{} : fraction;
  }

  Int low, high;
  if (!Folds || border <= Border::kOpen) {
    cell = near ? cell : size;
    if (border == Border::kOpen) cell = (cell == none) & (fraction == 0) ? size : cell;
    low = (cell >= 0) & (cell < size) ? cell : none;
    high = (cell >= none) & (cell < size - 1) ? cell + 1 : none;
  } else if (border == Border::kEdge) {
    cell = near ? cell : offset > 0 ? size : none;
    low = cell < 0 ? Int{} : cell < size ? cell : size - 1;
    high = cell < 0 ? Int{} : cell < size - 1 ? cell + 1 : size - 1;
    low = offset != offset ? none : low;
    high = offset != offset ? none : high;
  } else {
    Int period = size;
    if (border == Border::kSymmetric) period = 2 * size;
    if (border == Border::kReflect) period = size > 1 ? 2 * size - 2 : size;
    const Int mirror = border == Border::kSymmetric ? period - 1 : period;
    low = modulo(cell, period);
    high = low + 1 < period ? low + 1 : Int{};
    low = near ? (low < size ? low : mirror - low) : none;
    high = near ? (high < size ? high : mirror - high) : none;
  }
  return {low, Folds && grid.nearest ? none : high, fraction, cell};
}

// Corners are numbered row-major, like taps.
template <int Rank>
JAX_DCN_INLINE constexpr bool is_high(int corner, int axis) {
  return (corner >> (Rank - 1 - axis)) & 1;
}

// A corner's pixel, counted from `first`, or -1 if it has none.
template <int Rank, class Real, class Int>
JAX_DCN_INLINE Int corner_pixel(const Location<Real, Int> (&at)[Rank], const Int (&sizes)[Rank],
                                Int first, int corner) {
  Int pixel{}, signs{};
  JAX_DCN_UNROLL
  for (int axis = 0; axis < Rank; ++axis) {
    const Int index = is_high<Rank>(corner, axis) ? at[axis].high : at[axis].low;
    pixel = pixel * sizes[axis] + index;
    signs |= index;
  }
  return signs < 0 ? Int{} - 1 : first + pixel;
}

// A corner's interpolation weight, differentiated along the axes whose bits are set in `slopes`.
template <int Rank, class Real>
JAX_DCN_INLINE Real corner_weight(const Real (&fraction)[Rank], int corner, int slopes = 0) {
  Real weight = Real{} + 1;
  JAX_DCN_UNROLL
  for (int axis = 0; axis < Rank; ++axis) {
    const bool high = is_high<Rank>(corner, axis);
    if (slopes >> axis & 1) {
      weight = high ? weight : -weight;
    } else {
      weight *= high ? fraction[axis] : 1 - fraction[axis];
    }
  }
  return weight;
}

// The derivative of `corner_weight` as the sample moves by `tangent`.
template <int Rank, class Real>
JAX_DCN_INLINE Real moved_weight(const Real (&fraction)[Rank], const Real (&tangent)[Rank],
                                 int corner, int slopes = 0) {
  Real sum{};
  JAX_DCN_UNROLL
  for (int axis = 0; axis < Rank; ++axis) {
    if (slopes >> axis & 1) continue;  // A weight is linear along each axis.
    sum += tangent[axis] * corner_weight(fraction, corner, slopes | 1 << axis);
  }
  return sum;
}

// The sum of a value at each corner times its `corner_weight` or, if `Moved`, its `moved_weight`.
template <bool Moved, int Rank, class Real>
JAX_DCN_INLINE Real interpolate(const Real (&fraction)[Rank], const Real (&tangent)[Rank],
                                const Real (&values)[1 << Rank], int slopes = 0) {
  Real sum{};
  JAX_DCN_UNROLL
  for (int corner = 0; corner < 1 << Rank; ++corner) {
    const Real weight = Moved ? moved_weight(fraction, tangent, corner, slopes)
                              : corner_weight(fraction, corner, slopes);
    sum = corner ? sum + weight * values[corner] : weight * values[corner];
  }
  return sum;
}

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

template <class Function>
void with_rank(int rank, Function&& function) {
  if (rank == 1) return function(Constant<1>{});
  if (rank == 2) return function(Constant<2>{});
  return function(Constant<3>{});
}

}  // namespace jax_dcn
