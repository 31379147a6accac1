// The samples of each position and group, summed over the taps, and the gradients of that sum.
//
// A team of lanes shares the group's channels. In each *round*, every lane of the team locates
// another tap. The team then takes those taps in turn.
#pragma once

#include "cuda/fields.cuh"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace jax_dcn::cuda {

template <int Rank, class Real>
struct SumsPlan {
  Bands bands;
  Teams teams;
  uint32_t warp_teams;  // The lanes that these leave over are idle.
  // A warp's stencils lie tap by tap. An odd pitch spreads each team's over the memory banks.
  uint32_t pitch;
  SharedStencils<Rank, Real> stencils;
  Launcher::Blocks blocks;

  static SumsPlan of(const Tile& tile, uint32_t vectors) {
    const Teams teams = Teams::of(vectors, kWarpLanes);
    const uint32_t warp_teams = kWarpLanes / teams.lanes.value, pitch = warp_teams | 1;
    SharedLayout shared;
    const auto stencils =
        SharedStencils<Rank, Real>::in(shared, kBlockWarps * teams.lanes.value * pitch);
    const uint32_t blocks = ceil_div(tile.rows * tile.groups.value, kBlockWarps * warp_teams);
    return {Bands::of(tile, sums_band_bits()),   teams, warp_teams, pitch, stencils,
            {blocks, shared.bytes, teams.ranges}};
  }
};

// A lane's place in its team, and the position and group that the team has.
template <int Rank, class Real>
struct TeamMember {
  const Tile& tile;
  const SumsPlan<Rank, Real>& plan;
  uint32_t lane, row, group, first_stencil;
  bool is_active;

  __device__ __forceinline__ TeamMember(const Tile& tile, const SumsPlan<Rank, Real>& plan)
      : tile(tile), plan(plan) {
    uint32_t team = warp_lane();
    lane = plan.teams.lanes.pop(team);
    uint32_t number = (blockIdx.x * kBlockWarps + block_warp()) * plan.warp_teams + team;
    is_active = team < plan.warp_teams && number < tile.rows * tile.groups.value;
    if (!is_active) number = 0;
    group = tile.groups.pop(number);
    row = plan.bands.row(number);
    first_stencil = block_warp() * plan.teams.lanes.value * plan.pitch + team;
  }

  // The index of the stencil of a round's `turn`-th tap.
  __device__ __forceinline__ uint32_t stencil(uint32_t turn) const {
    return first_stencil + turn * plan.pitch;
  }

  // Calls `body(first_tap, turns, sample)` for each round, with the sample that this lane has
  // located. All lanes of the warp must call this.
  template <class Body>
  __device__ __forceinline__ void for_each_round(Body body) const {
    const uint32_t part = tile.part(), taps = tile.tap_count.value, lanes = plan.teams.lanes.value;
    const auto own = [&](uint32_t first) {
      return SampleId{row, min(first + lane, taps - 1), group};
    };
    const Position<Rank> position(tile, part, row);
    Fetched<Rank, Real> fetched(tile, part, own(0));
    for (uint32_t first = 0; first < taps; first += lanes) {
      const Sample<Rank, Real> sample(tile, part, own(first), position, fetched);
      fetched = {tile, part, own(first + lanes)};
      __syncwarp();
      if (is_active) plan.stencils.put(stencil(lane), sample);
      __syncwarp();
      body(first, min(lanes, taps - first), sample);
    }
  }
};

// `weights` is null, or a depthwise kernel `(parts, taps, channels)`.
template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, (kResidentBlocks<T, Rank>))
    sums_kernel(const __grid_constant__ Tile tile,
                const __grid_constant__ SumsPlan<Rank, Wide<T>> plan, const T* __restrict__ x,
                const T* __restrict__ weights, T* __restrict__ sums) {
  using Values = Vector<Wide<T>, Count>;
  const int64_t part = tile.part();
  const TeamMember member(tile, plan);
  for (uint32_t range = blockIdx.z; range < plan.teams.ranges; range += gridDim.z) {
    const uint32_t within = (range * plan.teams.lanes.value + member.lane) * Count;
    const uint32_t channel = member.group * tile.width + within;
    const bool blends = member.is_active && within < tile.width;
    const T* first = pinned(x + part * tile.x_size + channel);
    const auto blend = [&](uint32_t turn, Values added_to) {
      const auto stencil = plan.stencils[member.stencil(turn)];
      return Corners<T, Rank, Count>(stencil, first, tile.channels).blend(stencil, added_to);
    };
    Values sum;
    member.for_each_round([&](uint32_t first_tap, uint32_t turns, const auto&) {
      if (!blends) return;
      if (!weights) {
        JAX_DCN_UNROLL_BY(Rank == 0 ? 4 : 2)
        for (uint32_t turn = 0; turn < turns; ++turn) sum = blend(turn, sum);
        return;
      }
      const T* scales = weights + part * tile.tap_count.value * tile.channels + channel;
      for (uint32_t turn = 0; turn < turns; ++turn) {
        Values value = blend(turn, {});
        value.multiply(Values::load(row_at(scales, first_tap + turn, tile.channels)));
        sum.add(value);
      }
    });
    if (blends) sum.store(sums + (part * tile.rows + member.row) * tile.channels + channel);
  }
}

template <class T>
void launch_sums(Launcher& on, const T* x, const T* weights, T* sums) {
  on.specialize<T>([&](auto rank, auto count) {
    constexpr int kRank = decltype(rank)::value, kCount = decltype(count)::value;
    const auto plan = SumsPlan<kRank, Wide<T>>::of(on.tile, on.tile.width / kCount);
    on.launch_blocks<sums_kernel<T, kRank, kCount>>(plan.blocks, plan, x, weights, sums);
  });
}

// A team's lanes are a power of two, and hold the whole of the group's cotangent.
template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, (kResidentBlocks<T, Rank>))
    sum_gradients_kernel(const __grid_constant__ Tile tile,
                         const __grid_constant__ SumsPlan<Rank, Wide<T>> plan,
                         const T* __restrict__ x, const Columns<const T> cotangent,
                         const FieldGradients gradients) {
  using Real = Wide<T>;
  const uint32_t part = tile.part();
  const TeamMember member(tile, plan);
  const uint32_t channel = member.group * tile.width + member.lane * Count;
  const T* first = pinned(x + part * tile.x_size + channel);
  const auto incoming = Vector<Real, Count>::load(cotangent.at(part, member.row, channel));
  // The dots take the place of the weights, which they do not need.
  const auto& all_dots = plan.stencils.weights;
  member.for_each_round([&](uint32_t first_tap, uint32_t turns, const Sample<Rank, Real>& sample) {
    for (uint32_t turn = 0; turn < turns; ++turn) {
      Real dots[1 << Rank] = {};
      if (member.is_active) {
        const Corners<T, Rank, Count> corners({plan.stencils.pixels[member.stencil(turn)], {}},
                                              first, tile.channels);
        JAX_DCN_UNROLL
        for (int corner = 0; corner < 1 << Rank; ++corner)
          dots[corner] = corners[corner].dot(incoming);
      }
      write_team_sums(plan.teams.lanes.value, dots, all_dots[member.stencil(turn)].values);
    }
    __syncwarp();
    if (!member.is_active || member.lane >= turns) return;
    const SampleId id{member.row, first_tap + member.lane, member.group};
    const auto dots = all_dots[member.stencil(member.lane)];
    gradients.write(tile, id.in_mask(tile, part), sample, dots);
  });
}

// Returns whether the tile suits that kernel, which reads a cotangent once for all taps. On an
// H100, it takes two thirds to three quarters of the time of the kernel in columns.cuh.
template <class T>
bool try_sum_gradients(Launcher& on, const T* x, const Columns<const T>& cotangent,
                       const FieldGradients& gradients) {
  constexpr int kCount = kVectorBytes / sizeof(T);
  const uint32_t vectors = on.tile.width / kCount;
  if constexpr (sizeof(T) < 8) {
    if (cotangent.taps > 1 || on.call.grid.taps == 1 || on.call.grid.nearest ||
        !on.moves_whole(kCount) || vectors > kWarpLanes || (vectors & (vectors - 1)))
      return false;
    with_rank(on.call.grid.rank, [&](auto rank) {
      constexpr int kRank = decltype(rank)::value;
      const auto plan = SumsPlan<kRank, Wide<T>>::of(on.tile, vectors);
      on.launch_blocks<sum_gradients_kernel<T, kRank, kCount>>(plan.blocks, plan, x, cotangent,
                                                               gradients);
    });
  }
  return sizeof(T) < 8;
}

}  // namespace jax_dcn::cuda
