// The gradient of x without atomics, and so with the same bits in every run.
//
// `cells_kernel` gives each sample the number of its cell, and XLA sorts the samples by it, stably.
// One team then sums each cell's samples in that order, and adds to the cell's corners. Cells of
// one colour (the parity on each axis) share no corner, so a launch per colour needs no atomics.
// Cells are numbered colour by colour, so each launch has one stretch of the sorted samples.
//
// So that a crowded cell does not leave all its work to one team, `spans_kernel` first sums every
// aligned span of the sorted samples that lies within one cell.
#pragma once

#include "cuda/vector.cuh"

namespace jax_dcn::cuda {

constexpr uint32_t kSpan = 128;  // _backends/kernels/cuda.py sizes the span sums by it.
// A team takes the cells that start in a run of this many sorted samples.
constexpr uint32_t kRun = 8;
constexpr int32_t kNoCell = INT32_MAX;

// Cells of one colour are numbered by image, group, level and block of 2 pixels on each axis.
struct Numbering {
  // The last cell of an odd axis that wraps touches pixel 0, and so needs a third colour.
  int32_t axis_colours[kMaxRank];
  int32_t first_blocks[kMaxLevels], blocks;  // In one image.
  int32_t colours, per_colour;
};

// The pixels that a sample touches lie in one cell whose first corner, the anchor, is in the image.
// A border rule may swap the sample's sides, or bring both to one pixel.
template <int Rank>
struct Cell {
  int32_t anchor[Rank];
  uint32_t low_sides = 0,
           high_sides = 0;  // Numbered as corners: 1 where that side is not the anchor.
  bool exists = true;

  template <class Real>
  __device__ __forceinline__ Cell(const Tile& tile, const Sample<Rank, Real>& sample) {
    JAX_DCN_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      const int32_t low = sample.low[axis], high = sample.high[axis];
      const bool wraps = tile.grid.axes[axis].border == Border::kWrap;
      anchor[axis] = low < 0 || (high >= 0 && high < low && !wraps) ? high : low;
      exists &= anchor[axis] >= 0;
      low_sides = 2 * low_sides + (low != anchor[axis]);
      high_sides = 2 * high_sides + (high != anchor[axis]);
    }
  }

  // Which of the cell's corners a corner of the sample is.
  __device__ __forceinline__ uint32_t corner_of(uint32_t corner) const {
    return (corner & high_sides) | (~corner & low_sides);
  }

  // The index of the corner's pixel within its part of x, or -1.
  template <class Real>
  __device__ __forceinline__ int32_t pixel(const Tile& tile, const Sample<Rank, Real>& sample,
                                           int corner) const {
    const Level& map = tile.grid.levels[sample.level];
    Location<Real, int32_t> at[Rank];
    int32_t sizes[Rank];
    JAX_DCN_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      sizes[axis] = map.sizes[axis];
      const bool wraps = tile.grid.axes[axis].border == Border::kWrap && sizes[axis] > 1;
      at[axis] = {anchor[axis],
                  anchor[axis] + 1 < sizes[axis] ? anchor[axis] + 1
                  : wraps                        ? 0
                                                 : -1,
                  0};
    }
    return corner_pixel(at, sizes, sample.image * tile.grid.pixels + map.first_pixel, corner);
  }
};

// Calls `body(part, item)` for the items of every part, with 2^team_bits lanes to an item.
template <class Body>
__device__ __forceinline__ void for_each_item(const Tile& tile, uint32_t items, int team_bits,
                                              Body body) {
  const uint32_t team = (blockIdx.x * kBlockThreads + threadIdx.x) >> team_bits;
  const uint32_t teams = (gridDim.x * kBlockThreads) >> team_bits;
  for (int64_t part = blockIdx.y; part < tile.parts; part += gridDim.y) {
    for (uint32_t item = team; item < items; item += teams) body(part, item);
  }
}

template <int Rank, class Real>
__global__ void __launch_bounds__(kBlockThreads, 1)
    cells_kernel(const __grid_constant__ Tile tile, const __grid_constant__ Numbering numbering,
                 int32_t* __restrict__ cells) {
  for_each_item(tile, tile.samples, 0, [&](int64_t part, uint32_t item) {
    const SampleId id = SampleId::of(tile, item);
    const Sample<Rank, Real> sample(tile, part, id);
    const Cell<Rank> cell(tile, sample);
    uint32_t block = 0, colour = 0;
    JAX_DCN_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      const uint32_t size = tile.grid.levels[sample.level].sizes[axis], anchor = cell.anchor[axis];
      const uint32_t colours = numbering.axis_colours[axis];
      block = block * ((size + 1) / 2) + anchor / 2;
      colour = colour * colours + (colours == 3 && anchor == size - 1 ? 2 : anchor % 2);
    }
    block += (sample.image * tile.groups.value + id.group) * numbering.blocks +
             numbering.first_blocks[sample.level];
    cells[part * tile.samples + item] =
        cell.exists ? colour * numbering.per_colour + block : kNoCell;
  });
}

template <class T>
struct Sorted {
  const int32_t *cells, *order;
  Wide<T>* span_sums;  // (parts, spans, corners, width)
  uint32_t spans;
  int team_bits;  // 2^team_bits lanes share a group's channels.

  __device__ __forceinline__ int32_t cell(const Tile& tile, int64_t part, uint32_t i) const {
    return i < tile.samples ? cells[part * tile.samples + i] : kNoCell;
  }

  __device__ __forceinline__ SampleId id(const Tile& tile, int64_t part, uint32_t i) const {
    const uint32_t number = order[part * tile.samples + i];
    // The order is on the device, where no handler can check it.
    return SampleId::of(tile, number < tile.samples ? number : 0);
  }

  // The first sample whose cell is not below `wanted`.
  __device__ __forceinline__ uint32_t find(const Tile& tile, int64_t part, int32_t wanted) const {
    uint32_t first = 0;
    for (uint32_t end = tile.samples; first < end;) {
      const uint32_t middle = (first + end) / 2;
      const bool below = cell(tile, part, middle) < wanted;
      first = below ? middle + 1 : first;
      end = below ? end : middle;
    }
    return first;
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
  using Real = Wide<T>;
  using Values = Vector<Real, Count>;
  Values corners[1 << Rank];

  // `channel` counts within the offset group.
  __device__ __forceinline__ void add_sample(const Tile& tile, int64_t part, SampleId id,
                                             const Columns<const T>& cotangent, uint32_t channel) {
    const auto incoming = Stored<T, Count>::load(
        cotangent.at(part, cotangent.line(id), id.group * tile.width + channel));
    const Sample<Rank, Real> sample(tile, part, id);
    const Cell<Rank> cell(tile, sample);
    JAX_DCN_UNROLL
    for (uint32_t to = 0; to < 1 << Rank; ++to) {
      Real weight = 0;
      bool touched = false;  // A weight of zero would still spread an infinite cotangent.
      JAX_DCN_UNROLL
      for (uint32_t from = 0; from < 1 << Rank; ++from) {
        if (sample.pixels[from] < 0 || cell.corner_of(from) != to) continue;
        weight += sample.weights[from];
        touched = true;
      }
      if (touched) corners[to].add(Values::of(incoming), weight);
    }
  }
};

template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, 1)
    spans_kernel(const __grid_constant__ Tile tile, const Sorted<T> sorted,
                 const Columns<const T> cotangent) {
  for_each_item(tile, sorted.spans, sorted.team_bits, [&](int64_t part, uint32_t span) {
    const uint32_t first = span * kSpan;
    if (!sorted.starts_span(tile, part, first)) return;
    for_each_vector<Count>(tile.width, sorted.team_bits, [&](uint32_t channel) {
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

// Adds the cell whose samples start at `first` to its corners.
template <class T, int Rank, int Count>
__device__ __forceinline__ void add_cell(const Tile& tile, int64_t part, const Sorted<T>& sorted,
                                         uint32_t first, const Columns<const T>& cotangent,
                                         Wide<T>* x_gradient) {
  using Values = Vector<Wide<T>, Count>;
  const int32_t number = sorted.cell(tile, part, first);
  for_each_vector<Count>(tile.width, sorted.team_bits, [&](uint32_t channel) {
    CellSum<T, Rank, Count> sum;
    for (uint32_t i = first; i < tile.samples && sorted.cell(tile, part, i) == number;) {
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
    const SampleId id = sorted.id(tile, part, first);
    const Sample<Rank, Wide<T>> head(tile, part, id);
    const Cell<Rank> cell(tile, head);
    JAX_DCN_UNROLL
    for (int corner = 0; corner < 1 << Rank; ++corner) {
      const int32_t pixel = cell.pixel(tile, head, corner);
      if (!cell.exists || pixel < 0) continue;
      Wide<T>* to = row_at(x_gradient + id.group * tile.width + channel, pixel, tile.channels);
      sum.corners[corner].add(Values::load(to));
      sum.corners[corner].store(to);
    }
  });
}

// Takes the cells numbered from `first_cell` to before `end_cell`, which have one colour.
template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, 1)
    gather_kernel(const __grid_constant__ Tile tile, const Sorted<T> sorted,
                  const Columns<const T> cotangent, const int32_t first_cell,
                  const int32_t end_cell, Wide<T>* __restrict__ x_gradient) {
  const uint32_t team = (blockIdx.x * kBlockThreads + threadIdx.x) >> sorted.team_bits;
  const uint32_t teams = (gridDim.x * kBlockThreads) >> sorted.team_bits;
  for (int64_t part = blockIdx.y; part < tile.parts; part += gridDim.y) {
    const uint32_t end = sorted.find(tile, part, end_cell);
    for (uint32_t run = sorted.find(tile, part, first_cell) + team * kRun; run < end;
         run += teams * kRun) {
      // The search for a cell's start is a loop of its own, so that the teams of a warp then sum
      // their cells side by side.
      const uint32_t stop = min(run + kRun, end);
      for (uint32_t i = run;; ++i) {
        while (i < stop && i > 0 && sorted.cell(tile, part, i - 1) == sorted.cell(tile, part, i))
          ++i;
        if (i >= stop) break;
        add_cell<T, Rank, Count>(tile, part, sorted, i, cotangent, x_gradient + part * tile.x_size);
      }
    }
  }
}

}  // namespace jax_dcn::cuda
