// What is computed for each sample apart: the columns, and the gradients of the offsets and mask.
//
// Each lane of a warp locates one sample. The warp then takes its samples in turns, with a team of
// lanes for each one's channels.
#pragma once

#include "cuda/fields.cuh"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace jax_dcn::cuda {

// Where a sample's channels lie in the columns.
struct alignas(8) Slot {
  uint32_t line, first_channel;
};

template <int Rank, class Real>
struct ColumnsPlan {
  Divisor lanes;  // Of a team. For gradients, they are a power of two.
  uint32_t warp_samples;
  bool has_extra_rows;
  SharedStencils<Rank, Real> stencils;
  SharedArray<Slot> slots;
  SharedArray<PerCorner<Rank, Real>> dots;  // Of each corner with the cotangent.
};

// Results that are null are not computed. `columns` may be the cotangent's own buffer.
template <class T>
struct SampleResults {
  Columns<T> columns;
  FieldGradients gradients;
};

// Rows after the tile's let a product over the rows be split evenly, and must add nothing to it.
template <int Count, class T>
__device__ __forceinline__ void clear_extra_rows(const Tile& tile, const Columns<T>& columns) {
  const int64_t used = int64_t{tile.rows} * columns.taps * columns.width.value;
  constexpr int64_t kBlockEntries = kBlockThreads * Count;
  const int64_t first = used + blockIdx.x * kBlockEntries + threadIdx.x * Count;
  for (int64_t i = first; i < columns.group_size; i += gridDim.x * kBlockEntries) {
    for (int32_t group = 0; group < columns.groups; ++group) {
      Stored<T, Count>{}.store(columns.at(tile.part(), 0, 0) + group * columns.group_size + i);
    }
  }
}

// `layout` is the cotangent if `Pulls`, and otherwise the columns. The two have one shape.
template <class T, int Rank, int Count, bool Pulls>
__global__ void __launch_bounds__(kBlockThreads, (kResidentBlocks<T, Rank>))
    columns_kernel(const __grid_constant__ Tile tile, const ColumnsPlan<Rank, Wide<T>> plan,
                   const T* __restrict__ x, const Columns<const T> layout,
                   const SampleResults<T> results) {
  using Real = Wide<T>;
  using Values = Vector<Real, Count>;
  const uint32_t part = tile.part();
  const uint32_t first = (blockIdx.x * kBlockWarps + block_warp()) * plan.warp_samples;
  const uint32_t count = min(plan.warp_samples, tile.samples - min(first, tile.samples));
  const bool owns_sample = warp_lane() < count;
  const SampleId id = SampleId::of(tile, owns_sample ? first + warp_lane() : 0);
  const Fetched<Rank, Real> fetched(tile, part, id);
  const Sample<Rank, Real> sample(tile, part, id, {tile, part, id.row}, fetched);
  const Slot own_slot = {layout.line(id), id.group * tile.width};
  x = pinned(x + part * tile.x_size);
  const T* first_line = pinned(layout.data + part * layout.part_size());

  const uint32_t lanes = plan.lanes.value;
  // Blends one lane's share of a sample, and returns its corners' products with the cotangent.
  const auto blend = [&](const Stencil<Rank, Real>& stencil, Slot slot, uint32_t lane) {
    PerCorner<Rank, Real> dots = {};
    const T* line = row_at(first_line, slot.line, layout.width.value);
    const uint32_t end = slot.first_channel + tile.width;
    JAX_DCN_UNROLL_BY((kColumnsUnrolling<Rank, Count>))
    for (uint32_t channel = slot.first_channel + lane * Count; channel < end;
         channel += lanes * Count) {
      const T* entry = line + (layout.groups > 1 ? layout.within_line(channel) : channel);
      const Values incoming = Pulls ? Values::load(entry) : Values{};
      const Corners<T, Rank, Count> corners(stencil, pinned(x + channel), tile.channels);
      JAX_DCN_UNROLL
      for (int corner = 0; corner < 1 << Rank; ++corner) {
        dots[corner] = corners[corner].dot(incoming, dots[corner]);
      }
      if (!Pulls) corners.blend(stencil).store(const_cast<T*>(entry));
      if (Pulls && results.columns.data)
        corners.blend(stencil).store(results.columns.data + (entry - layout.data));
    }
    return dots;
  };
  PerCorner<Rank, Real> dots;
  if (lanes == 1) {
    if (owns_sample) dots = blend(sample, own_slot, 0);
  } else {
    plan.stencils.put(threadIdx.x, sample);
    plan.slots[threadIdx.x] = own_slot;
    __syncwarp();
    const uint32_t first_owner = block_warp() * kWarpLanes;
    for (uint32_t turn = 0; turn < count * lanes; turn += kWarpLanes) {
      uint32_t owner = turn + warp_lane();
      const uint32_t lane = plan.lanes.pop(owner), i = first_owner + owner;
      dots = {};
      if (owner < count) dots = blend(plan.stencils[i], plan.slots[i], lane);
      if constexpr (Pulls) write_team_sums(lanes, dots.values, plan.dots[i].values);
    }
    if constexpr (Pulls) {
      __syncwarp();
      dots = plan.dots[threadIdx.x];
    }
  }
  if (__builtin_expect(plan.has_extra_rows, false)) clear_extra_rows<Count>(tile, results.columns);
  if (Pulls && owns_sample) results.gradients.write(tile, id.in_mask(tile, part), sample, dots);
}

template <bool Pulls, class T>
void launch_columns(Launcher& on, const T* x, const Columns<const T>& layout,
                    const SampleResults<T>& results) {
  const Tile& tile = on.tile;
  on.specialize<T>([&](auto rank, auto count) {
    constexpr int kRank = decltype(rank)::value, kCount = decltype(count)::value;
    const uint32_t lanes = columns_lanes(tile.width / kCount, tile.width * sizeof(T), Pulls);
    SharedLayout shared;
    const ColumnsPlan<kRank, Wide<T>> plan{
        Divisor::of(lanes),
        columns_warp_samples(tile.parts * tile.samples, lanes, on.card.processors),
        results.columns.data &&
            layout.group_size > int64_t{tile.rows} * layout.taps * layout.width.value,
        SharedStencils<kRank, Wide<T>>::in(shared, kBlockThreads),
        shared.add<Slot>(kBlockThreads),
        shared.add<PerCorner<kRank, Wide<T>>>(Pulls ? kBlockThreads : 0)};
    const uint32_t blocks = ceil_div(tile.samples, kBlockWarps * plan.warp_samples);
    on.launch_blocks<columns_kernel<T, kRank, kCount, Pulls>>({blocks, shared.bytes}, plan, x,
                                                              layout, results);
  });
}

}  // namespace jax_dcn::cuda
