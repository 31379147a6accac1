// The gradient of x without atomics, and so with the same bits in every run.
//
// `cells_kernel` gives each sample the number of its cell, and XLA sorts the samples by it, stably.
// One team then sums each cell's samples in that order, and adds to the cell's corners. Cells of
// one colour (the parity on each axis) share no corner, so a launch per colour needs no atomics.
//
// So that a crowded cell does not leave all its work to one team, `spans_kernel` first sums every
// aligned span of the sorted samples that lies within one cell.
#pragma once

#include "cuda/sampling.cuh"

namespace jax_dcn::cuda {

constexpr uint32_t kSpan = 128;  // jax_dcn/_cuda.py sizes the buffer of span sums by it.
constexpr int32_t kNoCell = INT32_MAX;

template <int Rank, class Real>
__global__ void __launch_bounds__(kBlockThreads, 1)
    cells_kernel(const Tile tile, int32_t* __restrict__ cells) {
  for_each_item(tile, tile.samples, [&](int64_t part, uint32_t item, bool active) {
    if (!active) return;
    const SampleId id = SampleId::of(tile, item);
    const Sample<Rank, Real> sample(tile, part, id);
    // The colour takes the lowest bits, where `gather_kernel` can test it at once.
    uint32_t block = sample.image * tile.groups.value + id.group, colour = 0;
    JAX_DCN_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      const uint32_t cell = sample.cell[axis] + 1;
      block = block * (tile.geometry.axes[axis].size / 2 + 1) + cell / 2;
      colour = 2 * colour + cell % 2;
    }
    cells[part * tile.samples + item] = sample.valid ? block << Rank | colour : kNoCell;
  });
}

template <class T>
struct Sorted {
  const int32_t *cells, *order;
  Wide<T>* span_sums;  // (parts, spans, corners, width)
  uint32_t spans;

  __device__ __forceinline__ int32_t cell(const Tile& tile, int64_t part, uint32_t i) const {
    return i < tile.samples ? cells[part * tile.samples + i] : kNoCell;
  }

  __device__ __forceinline__ SampleId id(const Tile& tile, int64_t part, uint32_t i) const {
    const uint32_t number = order[part * tile.samples + i];
    return SampleId::of(tile, number < tile.samples ? number : 0);  // No handler can check it.
  }

  __device__ __forceinline__ bool starts_span(const Tile& tile, int64_t part, uint32_t i) const {
    if (i % kSpan != 0) return false;
    const int32_t first = cell(tile, part, i);
    return first != kNoCell && first == cell(tile, part, i + kSpan - 1);
  }

  template <int Rank>
  __device__ __forceinline__ Wide<T>* span_sum(const Tile& tile, int64_t part, uint32_t i,
                                               int corner) const {
    return span_sums + (((part * spans + i / kSpan) << Rank) + corner) * tile.width;
  }
};

template <class T, int Rank, int Count>
struct CellSum {
  using Values = Vector<Wide<T>, Count>;
  Values corners[1 << Rank];

  __device__ __forceinline__ void add_sample(const Tile& tile, int64_t part, SampleId id,
                                             const Cotangent<T>& cotangent, uint32_t channel) {
    const Sample<Rank, Wide<T>> sample(tile, part, id);
    const Values incoming = Values::load(cotangent.of(tile, part, id) + channel);
    JAX_DCN_UNROLL
    for (int corner = 0; corner < 1 << Rank; ++corner) {
      corners[corner].add(incoming, sample.weight(corner));
    }
  }
};

template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, 1)
    spans_kernel(const Tile tile, const Sorted<T> sorted, const Cotangent<T> cotangent) {
  for_each_item(tile, sorted.spans, [&](int64_t part, uint32_t span, bool active) {
    const uint32_t first = span * kSpan;
    if (!active || !sorted.starts_span(tile, part, first)) return;
    for_each_vector<Count>(tile, [&](uint32_t channel) {
      CellSum<T, Rank, Count> sum;
      for (uint32_t i = first; i < first + kSpan; ++i) {
        sum.add_sample(tile, part, sorted.id(tile, part, i), cotangent, channel);
      }
      JAX_DCN_UNROLL
      for (int corner = 0; corner < 1 << Rank; ++corner) {
        auto* to = sorted.template span_sum<Rank>(tile, part, first, corner);
        sum.corners[corner].store(to + channel);
      }
    });
  });
}

template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, 1)
    gather_kernel(const Tile tile, const Sorted<T> sorted, const Cotangent<T> cotangent,
                  const int colour, Wide<T>* __restrict__ x_gradient) {
  using Values = Vector<Wide<T>, Count>;
  for_each_item(tile, tile.samples, [&](int64_t part, uint32_t first, bool active) {
    const int32_t cell = sorted.cell(tile, part, first);
    if (!active || cell == kNoCell || (cell & ((1 << Rank) - 1)) != colour) return;
    if (first > 0 && sorted.cell(tile, part, first - 1) == cell) return;
    const Sample<Rank, Wide<T>> head(tile, part, sorted.id(tile, part, first));
    for_each_vector<Count>(tile, [&](uint32_t channel) {
      CellSum<T, Rank, Count> sum;
      for (uint32_t i = first; sorted.cell(tile, part, i) == cell;) {
        if (sorted.starts_span(tile, part, i)) {
          JAX_DCN_UNROLL
          for (int corner = 0; corner < 1 << Rank; ++corner) {
            const auto* from = sorted.template span_sum<Rank>(tile, part, i, corner);
            sum.corners[corner].add(Values::load(from + channel));
          }
          i += kSpan;
        } else {
          sum.add_sample(tile, part, sorted.id(tile, part, i++), cotangent, channel);
        }
      }
      JAX_DCN_UNROLL
      for (int corner = 0; corner < 1 << Rank; ++corner) {
        if (!head.has(corner)) continue;
        Wide<T>* pixel = x_gradient + (head.origin + tile.corner_step[corner] + channel);
        sum.corners[corner].add(Values::load(pixel));
        sum.corners[corner].store(pixel);
      }
    });
  });
}

}  // namespace jax_dcn::cuda
