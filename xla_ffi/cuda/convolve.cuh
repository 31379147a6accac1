// A convolution's forward pass with no columns: each lane blends its samples straight into the
// registers that the tensor cores read (see mma.cuh).
//
// A warp computes 16 output positions, which are the product's rows. The product sums over taps and
// channels in *steps* of eight 16-byte vectors. The order of a sum is free, so the kernel's weights
// are rearranged until the words that a lane must hold are whole vectors of a pixel:
//
//               vector:    0    1    2    3    4    5    6    7
//   rows 0 and 8,  lane:   0    1    2    3    0    1    2    3
//   rows 1 and 9,  lane:   4    5    6    7    4    5    6    7
//   ...
//   rows 7 and 15, lane:  28   29   30   31   28   29   30   31
//                        \___ first half __/  \__ second half _/
//
// Each half takes two products for every eight features. The features are rearranged too, so that
// a lane ends with eight neighbouring ones out of every 32.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/mma.cuh"
#include "cuda/shapes.cuh"

namespace jax_dcn::cuda {

constexpr int kWarpRows = 16, kStepVectors = 8;

// The order of the product's sum. It counts *spans*: 1, 2, 4 or 8 neighbouring vectors of one tap
// that lie in one offset group, and so share a sample.
struct SumOrder {
  uint32_t steps, span_bits;  // A span has 2^span_bits vectors.
  uint32_t pixel_vectors;
  // All taps take this many spans of their pixels before any takes the next ones, which keeps the
  // block's pixels in the first-level cache.
  Divisor range_spans;
  Divisor taps, group_vectors;

  struct Span {
    uint32_t tap,
        first_vector;  // The vector is `pixel_vectors` or more in the last step's padding.
  };

  __device__ __forceinline__ Span span(uint32_t number) const {
    const uint32_t within = range_spans.pop(number), tap = taps.pop(number);
    return {tap, (number * range_spans.value + within) << span_bits};
  }
};

// Rearranges the weights `(parts, taps, channels, features)` into vectors
// `(parts, steps, halves, Features / 8, lanes)`, padded with zeros.
template <class T, int Features>
__global__ void __launch_bounds__(kBlockThreads)
    pack_kernel(const __grid_constant__ Tile tile, const SumOrder order,
                const T* __restrict__ kernel, const uint32_t features, uint4* __restrict__ packed) {
  constexpr int kCount = kVectorBytes / sizeof(T), kEights = Features / 8;
  const uint32_t warp = blockIdx.x * kBlockWarps + block_warp(), eight = warp % kEights;
  const uint32_t column = warp_lane() / 4, vector = warp / kEights * 4 + warp_lane() % 4;
  const uint32_t feature = eight / 4 * 32 + column / 2 * 8 + eight % 4 * 2 + column % 2;
  const auto [tap, first_vector] = order.span(vector >> order.span_bits);
  Vector<float, kCount> values;
  if (feature < features && first_vector < order.pixel_vectors) {
    const uint32_t channel = (first_vector + vector % (1 << order.span_bits)) * kCount;
    const int64_t row = (int64_t{tile.part()} * order.taps.value + tap) * tile.channels + channel;
    JAX_DCN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values.values[i] = static_cast<float>(kernel[(row + i) * features + feature]);
    }
  }
  packed[(int64_t{tile.part()} * gridDim.x + blockIdx.x) * kBlockThreads + threadIdx.x] =
      as_factors<T>(values);
}

template <int Rank>
struct ConvolvePlan {
  Bands bands;
  SumOrder order;
  // The spans whose stencils a warp keeps in shared memory: one step's, but at least two, since the
  // warp locates two at a time.
  uint32_t held_spans;
  SharedStencils<Rank, float> stencils;  // Their pixels count vectors, from the start of x.
  SharedArray<uint4> weights;            // Of two steps.
  uint32_t features;
  bool stores_vectors;
};

template <class T, int Rank, int Features>
__global__ void __launch_bounds__(kConvolveWarps<Rank>* kWarpLanes, kConvolveResidentBlocks)
    convolve_kernel(const __grid_constant__ Tile tile, const ConvolvePlan<Rank> plan,
                    const T* __restrict__ x, const uint4* __restrict__ packed,
                    T* __restrict__ result) {
  constexpr int kCount = kVectorBytes / sizeof(T), kEights = Features / 8;
  constexpr int kThreads = kConvolveWarps<Rank> * kWarpLanes;
  constexpr int kStepWeights = Features * kStepVectors;
  const SumOrder& order = plan.order;
  const uint32_t part = tile.part();
  const uint32_t first_row = (blockIdx.x * kConvolveWarps<Rank> + block_warp()) * kWarpRows;
  const uint32_t first_stencil = block_warp() * plan.held_spans * kWarpRows;

  packed += int64_t{part} * order.steps * kStepWeights + threadIdx.x;
  const auto copy_weights = [&](uint32_t step) {
    JAX_DCN_UNROLL
    for (int i = 0; i < kStepWeights; i += kThreads) {
      __pipeline_memcpy_async(&plan.weights[step % 2 * kStepWeights + i + threadIdx.x],
                              row_at(packed, step, kStepWeights) + i, sizeof(uint4));
    }
    __pipeline_commit();
  };
  copy_weights(0);

  // Lanes i and i + 16 locate the samples of row i, for the even spans and for the odd ones.
  const uint32_t own_row = plan.bands.row(min(first_row + warp_lane() % kWarpRows, tile.rows - 1u));
  const Position<Rank> position(tile, part, own_row);
  const auto sample_of = [&](SumOrder::Span span) {
    uint32_t group = min(span.first_vector, order.pixel_vectors - 1);
    order.group_vectors.pop(group);
    return SampleId{own_row, span.tap, group};
  };
  uint32_t located = 0;  // The spans so far.
  SumOrder::Span span = order.span(warp_lane() / kWarpRows);
  Fetched<Rank, float> fetched(tile, part, sample_of(span));
  const auto locate_spans = [&] {
    for (uint32_t held = 0; held < plan.held_spans; held += 2) {
      located += 2;
      const SumOrder::Span next_span = order.span(located + warp_lane() / kWarpRows);
      const Fetched<Rank, float> next(tile, part, sample_of(next_span));
      Stencil<Rank, float> stencil =
          Sample<Rank, float>(tile, part, sample_of(span), position, fetched);
      const bool is_padding = span.first_vector >= order.pixel_vectors;
      JAX_DCN_UNROLL
      for (int corner = 0; corner < 1 << Rank; ++corner) {
        int32_t& pixel = stencil.pixels[corner];
        pixel =
            pixel < 0 || is_padding ? -1 : int32_t(pixel * order.pixel_vectors + span.first_vector);
        if (is_padding) stencil.weights[corner] = 0;
      }
      plan.stencils.put(first_stencil + held * kWarpRows + warp_lane(), stencil);
      span = next_span;
      fetched = next;
    }
  };

  // Odd rows blend the second half first, so that a load uses all banks of the cache.
  const uint32_t row = warp_lane() / 4, quarter = warp_lane() % 4, is_swapped = row % 2;
  uint32_t turn_spans[2];  // Counted within a step.
  const T* turn_firsts[2];
  JAX_DCN_UNROLL
  for (int turn = 0; turn < 2; ++turn) {
    const uint32_t vector = (turn ^ is_swapped) * 4 + quarter;
    turn_spans[turn] = vector >> order.span_bits;
    turn_firsts[turn] = pinned(x + part * tile.x_size + vector % (1 << order.span_bits) * kCount);
  }
  float4 sums[kEights] = {};
  for (uint32_t step = 0; step < order.steps; ++step) {
    const uint32_t first_span = step * kStepVectors >> order.span_bits;
    if (first_span == located) {
      locate_spans();  // The barrier of the step before came after its last read of a stencil.
      __syncwarp();
    }
    uint4 blended[2][2];  // By the turn in which they were blended, and by row.
    JAX_DCN_UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      JAX_DCN_UNROLL
      for (int turn = 0; turn < 2; ++turn) {
        const uint32_t held = (first_span + turn_spans[turn]) & (plan.held_spans - 1);
        const auto stencil = plan.stencils[first_stencil + held * kWarpRows + 8 * lower + row];
        const Corners<T, Rank, kCount> corners(stencil, turn_firsts[turn], kCount);
        blended[turn][lower] = as_factors<T>(corners.blend(stencil));
      }
    }
    __pipeline_wait_prior(0);
    __syncthreads();  // This step's weights have arrived, and no warp still reads the last step's.
    if (step + 1 < order.steps) copy_weights(step + 1);
    JAX_DCN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint4 upper = is_swapped ? blended[1 - half][0] : blended[half][0];
      const uint4 lower = is_swapped ? blended[1 - half][1] : blended[half][1];
      JAX_DCN_UNROLL
      for (int eight = 0; eight < kEights; ++eight) {
        const uint4 b = plan.weights[step % 2 * kStepWeights +
                                     (half * kEights + eight) * kWarpLanes + warp_lane()];
        sums[eight] =
            multiply_add<T>(sums[eight], {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
        sums[eight] =
            multiply_add<T>(sums[eight], {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
      }
    }
  }

  JAX_DCN_UNROLL
  for (int lower = 0; lower < 2; ++lower) {
    const uint32_t number = first_row + 8 * lower + row;
    if (number >= uint32_t(tile.rows)) return;
    T* to = result + (int64_t{part} * tile.rows + plan.bands.row(number)) * plan.features;
    JAX_DCN_UNROLL
    for (int eight = 0; eight < kEights; eight += 4) {
      Vector<float, 8> values;
      JAX_DCN_UNROLL
      for (int i = 0; i < 4; ++i) {
        values.values[2 * i] = lower ? sums[eight + i].z : sums[eight + i].x;
        values.values[2 * i + 1] = lower ? sums[eight + i].w : sums[eight + i].y;
      }
      const uint32_t feature = 8 * (eight + quarter);
      if (plan.stores_vectors) {
        if (feature < plan.features) values.store(to + feature);
        continue;
      }
      JAX_DCN_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (feature + i < plan.features) to[feature + i] = static_cast<T>(values.values[i]);
      }
    }
  }
}

}  // namespace jax_dcn::cuda
