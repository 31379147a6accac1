// The kernels of RoIAlign and cubic sampling (see common/footprints.h). A team of lanes shares an
// output, and each lane walks its whole footprint, so no list of pixels is kept.
#pragma once

#include "common/footprints.h"
#include "cuda/vector.cuh"

namespace jax_dcn::cuda {

template <class Problem>
struct Footprint {
  using Real = typename Problem::Real;

  int64_t row, first_pixel, first_entry;  // Of the image in its map, and of the output.
  Bin bin;
  int32_t map;  // -1 if the output is NaN, or if this team has none.

  __device__ __forceinline__ Footprint(const Problem& problem, int64_t output, bool active)
      : row(output / problem.bin_count), first_entry(output * problem.channels) {
    uint32_t rest = bin.number = static_cast<int32_t>(output - row * problem.bin_count);
    const Source source = problem.source(row);
    map = active ? source.map : -1;
    first_pixel = source.image * problem.maps[max(map, 0)].pixel_count();
    JAX_DCN_UNROLL
    for (int axis = kMaxRank - 1; axis >= 0; --axis) {
      bin.along[axis] = rest % problem.bins[axis];
      rest /= problem.bins[axis];
      if (problem.walk(row, bin, axis, 1).is_nan) map = -1;
    }
  }

  // Calls `body(stop, stop, stop, index)` with the index in x of each pixel's first channel.
  template <class Body>
  __device__ __forceinline__ void for_each_pixel(const Problem& problem, Body body) const {
    const int32_t* sizes = problem.maps[map].sizes;
    const auto b_start = problem.walk(row, bin, 1, sizes[1]);
    const auto c_start = problem.walk(row, bin, 2, sizes[2]);
    Stop<Real> a, b, c;
    for (auto a_walk = problem.walk(row, bin, 0, sizes[0]); a_walk.next(a);) {
      for (auto b_walk = b_start; b_walk.next(b);) {
        const int64_t line = first_pixel + (a.pixel * sizes[1] + b.pixel) * sizes[2];
        for (auto c_walk = c_start; c_walk.next(c);) {
          body(a, b, c, (line + c.pixel) * problem.channels);
        }
      }
    }
  }
};

// Calls `body(footprint, active)`. All threads of a block make the same number of calls, so that
// `body` may shuffle; the surplus are not `active`.
template <class Problem, class Body>
__device__ __forceinline__ void for_each_output(const Problem& problem, int team_bits, Body body) {
  const int64_t teams = kBlockThreads >> team_bits, outputs = problem.rows * problem.bin_count;
  for (int64_t first = blockIdx.x * teams; first < outputs; first += gridDim.x * teams) {
    const int64_t output = first + (threadIdx.x >> team_bits);
    const bool active = output < outputs;
    body(Footprint<Problem>(problem, active ? output : 0, active), active);
  }
}

template <class T, int Count, class Problem>
__global__ void __launch_bounds__(kBlockThreads, 1)
    blend_kernel(const __grid_constant__ Problem problem, const int team_bits) {
  using Values = Vector<Wide<T>, Count>;
  for_each_output(problem, team_bits, [&](const Footprint<Problem>& at, bool active) {
    if (!active) return;
    for_each_vector<Count>(problem.channels, team_bits, [&](uint32_t channel) {
      Values sum;
      if (at.map < 0) {
        JAX_DCN_UNROLL
        for (int i = 0; i < Count; ++i) sum.values[i] = __uint_as_float(0x7fc00000u);
      } else {
        const T* x = static_cast<const T*>(problem.maps[at.map].pixels) + channel;
        at.for_each_pixel(problem, [&](auto& a, auto& b, auto& c, int64_t index) {
          sum.add(Values::load(x + index), a.weight * b.weight * c.weight);
        });
      }
      sum.store(static_cast<T*>(problem.result) + at.first_entry + channel);
    });
  });
}

// Adds to the gradients of the maps, which must have been cleared.
template <class T, int Count, class Problem>
__global__ void __launch_bounds__(kBlockThreads, 1)
    spread_kernel(const __grid_constant__ Problem problem, const int team_bits) {
  using Real = Wide<T>;
  constexpr int kCount = kHasVectorAtomics<Real> && Count % 4 == 0 ? 4 : 1;
  for_each_output(problem, team_bits, [&](const Footprint<Problem>& at, bool) {
    if (at.map < 0 || !problem.maps[at.map].gradient) return;
    const T* cotangent = static_cast<const T*>(problem.cotangent) + at.first_entry;
    for_each_vector<kCount>(problem.channels, team_bits, [&](uint32_t channel) {
      const auto incoming = Vector<Real, kCount>::load(cotangent + channel);
      Real* gradient = static_cast<Real*>(problem.maps[at.map].gradient) + channel;
      at.for_each_pixel(problem, [&](auto& a, auto& b, auto& c, int64_t index) {
        incoming.add_atomically(gradient + index, a.weight * b.weight * c.weight);
      });
    });
  });
}

// Adds to the gradients of the boxes and the offsets, which must have been cleared.
template <class T, int Count, class Problem>
__global__ void __launch_bounds__(kBlockThreads, 1)
    slopes_kernel(const __grid_constant__ Problem problem, const int team_bits) {
  using Real = Wide<T>;
  using Values = Vector<Real, Count>;
  for_each_output(problem, team_bits, [&](const Footprint<Problem>& at, bool) {
    Slopes<Real> slopes;
    if (at.map >= 0) {
      const T* x = static_cast<const T*>(problem.maps[at.map].pixels);
      const T* cotangent = static_cast<const T*>(problem.cotangent) + at.first_entry;
      for_each_vector<Count>(problem.channels, team_bits, [&](uint32_t channel) {
        const Values incoming = Values::load(cotangent + channel);
        at.for_each_pixel(problem, [&](auto& a, auto& b, auto& c, int64_t index) {
          slopes.add(a, b, c, Values::load(x + index + channel).dot(incoming));
        });
      });
    }
    // Teams with no output take part in the shuffles too, which name the whole warp.
    JAX_DCN_UNROLL
    for (int axis = 0; axis < kMaxRank; ++axis) {
      if (axis < problem.first_axis()) continue;
      const Real shift = team_sum(team_bits, slopes.shift[axis]);
      const Real stretch = team_sum(team_bits, slopes.stretch[axis]);
      if (at.map < 0 || team_lane(team_bits) != 0) continue;
      problem.pull_back(at.row, at.bin, axis, shift, stretch,
                        [](Real* to, Real value) { atomicAdd(to, value); });
    }
  });
}

}  // namespace jax_dcn::cuda
