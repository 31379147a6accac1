// Where a sample lies and how its corners are weighted, for the CPU and the CUDA kernels.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define JAX_DCN_INLINE __host__ __device__ __forceinline__
#define JAX_DCN_UNROLL _Pragma("unroll")
#else
#define JAX_DCN_INLINE inline __attribute__((always_inline))
#define JAX_DCN_UNROLL _Pragma("GCC unroll 8")
#endif

namespace jax_dcn {

constexpr int kMaxRank = 3;
// An offset this large is outside every image we accept, and a smaller one cannot overflow an
// int32 when added to a base. jax_dcn/_geometry.py has the same bounds.
constexpr int32_t kMaxExtent = 1 << 30;
constexpr int64_t kMaxIndex = INT32_MAX;

struct Axis {
  int32_t size, out, taps, stride, pad_low, dilation;

  // The undeformed position of a tap.
  JAX_DCN_INLINE int32_t base(int32_t output, int32_t tap) const {
    return output * stride - pad_low + tap * dilation;
  }
};

struct Geometry {
  int rank;
  Axis axes[kMaxRank];
  bool open_border;
  int32_t pixels, positions, taps;  // Products over the axes.
};

// A sample lies between the pixels `cell` and `cell + 1`. Unless it is inside on every axis, all of
// its corners count as zero.
template <class Real, class Int>
struct Location {
  Int cell;
  Real fraction;
  Int inside;
};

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

// `Real` and `Int` are numbers, or vectors of numbers of one size.
template <class Real, class Int>
JAX_DCN_INLINE Location<Real, Int> locate(Real offset, Int base, int32_t size, bool open_border) {
  const auto near = (offset > float{-kMaxExtent}) & (offset < float{kMaxExtent});
  const Real bounded = near ? offset : Real{};
  const Int truncated = convert<Int>(bounded);
  const Int whole = convert<Real>(truncated) > bounded ? truncated - 1 : truncated;
  const Int cell = base + whole;
  // A NaN offset stays in the fraction, and so reaches this sample's value and nothing else.
  const Real fraction = (offset != offset ? offset : bounded) - convert<Real>(whole);
  Int lowest = Int{} - 1;
  if (open_border) lowest = fraction == 0 ? Int{} : lowest;
  return {cell, fraction, (Int)(near & (cell >= lowest) & (cell < size))};
}

// Corners are numbered row-major, like taps.
template <int Rank>
JAX_DCN_INLINE constexpr bool is_high(int corner, int axis) {
  return (corner >> (Rank - 1 - axis)) & 1;
}

// A corner's interpolation weight or, given `slope_axis`, the weight's derivative along that axis.
template <int Rank, class Real>
JAX_DCN_INLINE Real corner_weight(const Real (&fraction)[Rank], int corner, int slope_axis = -1) {
  Real weight = Real{} + 1;
  JAX_DCN_UNROLL
  for (int axis = 0; axis < Rank; ++axis) {
    const bool high = is_high<Rank>(corner, axis);
    if (axis == slope_axis) {
      weight = high ? weight : -weight;
    } else {
      weight *= high ? fraction[axis] : 1 - fraction[axis];
    }
  }
  return weight;
}

// Interpolates a value at each corner or, given `slope_axis`, differentiates that.
template <int Rank, class Real>
JAX_DCN_INLINE Real interpolate(const Real (&fraction)[Rank], const Real (&values)[1 << Rank],
                                int slope_axis = -1) {
  Real sum = corner_weight(fraction, 0, slope_axis) * values[0];
  JAX_DCN_UNROLL
  for (int corner = 1; corner < 1 << Rank; ++corner) {
    sum += corner_weight(fraction, corner, slope_axis) * values[corner];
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
