// The gradient of x. Samples that lie in one cell are summed in registers, and so share their
// atomic additions.
//
// A block takes the samples of one group and one level, for a patch of positions. It sorts them in
// shared memory by *bin*, which is a hash of their cell. Each team of lanes then walks a run of the
// sorted samples. It sums the cell's corners in registers, and adds them to memory when the cell
// changes. Only the speed depends on the order, so cells may share a bin.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace jax_dcn::cuda {

// The pixels of a sample's corners, in eight bytes.
template <int Rank>
struct alignas(8) PackedCell {
  int32_t pixel;  // Of the first corner, which may lie just outside the image.
  // Bits 0 to 7 say which corners exist. Each axis then has two bits for the step from the low
  // pixel to the high one, which a border rule may change: 1, 0, -1, or back to the start.
  uint32_t bits;

  static constexpr int kStepsShift = 8, kBinShift = 16;
  static constexpr uint32_t kWraps = 3;

  // Neighbouring lines of cells lie `pitch` bins apart. With 0, a cell's pixel is its hash.
  template <class Real>
  __device__ __forceinline__ static PackedCell of(const Tile& tile, const Level& map,
                                                  const Sample<Rank, Real>& sample,
                                                  uint32_t pitch) {
    uint32_t bits = 0, pixel = 0, hash = 0;
    JAX_DCN_UNROLL
    for (int corner = 0; corner < 1 << Rank; ++corner) {
      bits |= uint32_t{sample.pixels[corner] >= 0} << corner;
    }
    JAX_DCN_UNROLL
    for (int axis = 0; axis < kMostAxes<Rank>; ++axis) {
      if (axis >= axis_count<Rank>(tile)) continue;
      const int32_t low = sample.low[axis], high = sample.high[axis];
      pixel = pixel * map.sizes[axis] + low;
      hash = (axis ? hash * pitch : sample.image * map.sizes[0]) + low;
      const uint32_t shortfall = (low | high) < 0 ? 0 : low + 1 - high;
      bits |= min(shortfall, kWraps) << (kStepsShift + 2 * axis);
    }
    pixel += sample.image * tile.grid.pixels + map.first_pixel;
    return {int32_t(pixel), bits | (pitch ? hash : pixel) % kBins << kBinShift};
  }

  __device__ __forceinline__ bool is_outside() const { return bits % (1 << kStepsShift) == 0; }
  __device__ __forceinline__ uint32_t bin() const { return bits >> kBinShift; }

  __device__ __forceinline__ PerCorner<Rank, int32_t> pixels(const Level& map) const {
    int32_t steps[kMostAxes<Rank>], stride = 1;
    JAX_DCN_UNROLL
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const int32_t shortfall = bits >> (kStepsShift + 2 * axis) & 3;
      steps[axis] = stride * (1 - (shortfall == kWraps ? map.sizes[axis] : shortfall));
      stride *= map.sizes[axis];
    }
    PerCorner<Rank, int32_t> found;
    JAX_DCN_UNROLL
    for (int corner = 0; corner < 1 << Rank; ++corner) {
      int32_t own = pixel;
      JAX_DCN_UNROLL
      for (int axis = 0; axis < Rank; ++axis) own += is_high<Rank>(corner, axis) ? steps[axis] : 0;
      found[corner] = bits >> corner & 1 ? own : -1;
    }
    return found;
  }
};

template <int Rank, class Real>
struct ScatterPlan {
  Bands bands;
  Teams teams;
  Divisor levels, level_taps[kMaxLevels];
  uint32_t block_samples[kMaxLevels];
  uint32_t pitch;  // See `PackedCell::of`.
  // These three have an entry for each of the block's samples. A line is the cotangent's.
  SharedArray<PackedCell<Rank>> cells;
  SharedArray<PerCorner<Rank, Real>> weights;
  SharedArray<uint32_t> lines;
  SharedArray<uint16_t> order;  // The samples that touch the image, bin by bin.
  SharedArray<uint32_t> bins;   // Each bin's count, and later its next place. Then their total.
};

// Turns the bins' counts into their first places. Each warp keeps its bins in order, and reserves
// the places for all of them at once.
__device__ __forceinline__ void allot_places(const SharedArray<uint32_t>& bins) {
  using Counts = PerCorner<3, uint32_t>;
  static_assert(kBins * sizeof(uint32_t) == kBlockThreads * sizeof(Counts));
  Counts& own = SharedArray<Counts>{bins.offset}[threadIdx.x];
  Counts counts = own;
  uint32_t end = 0;
  for (uint32_t count : counts.values) end += count;
  JAX_DCN_UNROLL
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const uint32_t before = __shfl_sync(kWholeWarp, end, warp_lane() - distance);
    if (warp_lane() >= distance) end += before;
  }
  const uint32_t reserved = warp_lane() == kWarpLanes - 1 ? atomicAdd(&bins[kBins], end) : 0;
  end += __shfl_sync(kWholeWarp, reserved, kWarpLanes - 1);
  JAX_DCN_UNROLL
  for (int i = 7; i >= 0; --i) counts[i] = end -= counts[i];
  own = counts;
}

// Fills the plan's arrays, and returns the length of `order`.
template <int Rank, class T>
__device__ __forceinline__ uint32_t sort_samples(const Tile& tile,
                                                 const ScatterPlan<Rank, Wide<T>>& plan,
                                                 const Columns<const T>& cotangent, uint32_t patch,
                                                 uint32_t level, uint32_t group) {
  const uint32_t part = tile.part();
  const Level& map = tile.grid.levels[level];
  const Divisor taps = plan.level_taps[level];
  const uint32_t first = patch * plan.block_samples[level], all = tile.rows * taps.value;
  const uint32_t count = min(plan.block_samples[level], all - min(first, all));
  if (count == 0) return 0;
  const auto sample_at = [&](uint32_t i) {
    uint32_t number = first + min(i, count - 1);
    const uint32_t tap = map.end_tap - taps.value + taps.pop(number);
    return SampleId{plan.bands.row(number), tap, group};
  };
  SampleId id = sample_at(threadIdx.x);
  Fetched<Rank, Wide<T>> fetched(tile, part, id);
  for (uint32_t bin = threadIdx.x; bin <= kBins; bin += kBlockThreads) plan.bins[bin] = 0;
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < count; i += kBlockThreads) {
    const SampleId next_id = sample_at(i + kBlockThreads);
    const Fetched<Rank, Wide<T>> next(tile, part, next_id);
    const Sample<Rank, Wide<T>> sample(tile, part, id, {tile, part, id.row}, fetched);
    const auto cell = PackedCell<Rank>::of(tile, map, sample, plan.pitch);
    plan.cells[i] = cell;
    plan.weights[i] = sample.weights;
    plan.lines[i] = cotangent.line(id);
    if (!cell.is_outside()) atomicAdd(&plan.bins[cell.bin()], 1u);
    id = next_id;
    fetched = next;
  }
  __syncthreads();
  allot_places(plan.bins);
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < count; i += kBlockThreads) {
    const PackedCell<Rank> cell = plan.cells[i];
    if (!cell.is_outside()) plan.order[atomicAdd(&plan.bins[cell.bin()], 1u)] = i;
  }
  __syncthreads();  // The walk reads what other warps have placed.
  return plan.bins[kBins];
}

// One lane's channels of the gradients of a cell's corners.
template <int Rank, class Real, int Count>
struct CornerSums {
  Vector<Real, Count> sums[1 << Rank];
  PackedCell<Rank> cell = {};
  PerCorner<Rank, int32_t> pixels;

  __device__ __forceinline__ explicit CornerSums(const Level& map) : pixels(cell.pixels(map)) {}

  // Adds the sums to `gradient`, which is this lane's channels of the first pixel, and starts on
  // the next cell. A step to the right keeps the pixels that the two cells share.
  __device__ __forceinline__ void move_to(PackedCell<Rank> next, const Level& map, Real* gradient,
                                          uint32_t channels) {
    const auto next_pixels = next.pixels(map);
    const auto flush = [&](int corner, int32_t pixel) {
      if (pixel >= 0) sums[corner].add_atomically(row_at(gradient, pixel, channels));
    };
    JAX_DCN_UNROLL
    for (int left = 0; left < 1 << Rank; left += 2) {
      const int right = Rank > 0 ? left + 1 : left;
      const bool is_shared = Rank > 0 && pixels[right] == next_pixels[left];
      flush(left, pixels[left]);
      if (Rank > 0) flush(right, is_shared ? -1 : pixels[right]);
      JAX_DCN_UNROLL
      for (int i = 0; i < Count; ++i) sums[left].values[i] = is_shared ? sums[right].values[i] : 0;
      sums[right] = {};
    }
    cell = next;
    pixels = next_pixels;
  }
};

template <class T, int Rank, int Count>
__global__ void __launch_bounds__(kBlockThreads, (kResidentBlocks<T, Rank>))
    scatter_kernel(const __grid_constant__ Tile tile,
                   const __grid_constant__ ScatterPlan<Rank, Wide<T>> plan,
                   const Columns<const T> cotangent, Wide<T>* x_gradient) {
  using Real = Wide<T>;
  uint32_t patch = blockIdx.x, team = threadIdx.x;
  const uint32_t group = tile.groups.pop(patch), level = plan.levels.pop(patch);
  const uint32_t count = sort_samples<Rank>(tile, plan, cotangent, patch, level, group);
  const Level map = tile.grid.levels[level];
  const uint32_t lanes = plan.teams.lanes.value, lane = plan.teams.lanes.pop(team);
  // An odd length spreads the teams' places over the memory banks.
  const uint32_t run = ceil_div(count, kBlockThreads / lanes) | 1;
  const uint32_t begin = team * run, end = min(begin + run, count);
  if (begin >= end) return;

  for (uint32_t range = blockIdx.z; range < plan.teams.ranges; range += gridDim.z) {
    const uint32_t within = (range * lanes + lane) * Count, channel = group * tile.width + within;
    if (within >= tile.width) return;
    const T* first_line = pinned(cotangent.at(tile.part(), 0, channel));
    Real* gradient = pinned(x_gradient + tile.part() * tile.x_size + channel);
    // The cotangent is read `kLinesAhead` samples early.
    uint32_t samples[kLinesAhead];
    Stored<T, Count> lines[kLinesAhead];
    const auto fetch = [&](int slot, uint32_t place) {
      if (place >= end) return;
      samples[slot] = plan.order[place];
      const uint32_t line = plan.lines[samples[slot]];
      lines[slot] = Stored<T, Count>::load(row_at(first_line, line, cotangent.width.value));
    };
    JAX_DCN_UNROLL
    for (int slot = 0; slot < kLinesAhead; ++slot) fetch(slot, begin + slot);
    CornerSums<Rank, Real, Count> held(map);
    for (uint32_t place = begin; place < end;) {
      JAX_DCN_UNROLL
      for (int slot = 0; slot < kLinesAhead; ++slot, ++place) {
        if (place >= end) break;
        const PackedCell<Rank> cell = plan.cells[samples[slot]];
        const PerCorner<Rank, Real> weights = plan.weights[samples[slot]];
        if (cell.pixel != held.cell.pixel || cell.bits != held.cell.bits) {
          held.move_to(cell, map, gradient, tile.channels);
        }
        const auto incoming = Vector<Real, Count>::of(lines[slot]);
        JAX_DCN_UNROLL
        for (int corner = 0; corner < 1 << Rank; ++corner) {
          held.sums[corner].add(incoming, weights[corner]);
        }
        fetch(slot, place + kLinesAhead);
      }
    }
    held.move_to({}, map, gradient, tile.channels);
  }
}

template <class T, int Rank, int Count>
void launch_scatter(Launcher& on, const Columns<const T>& cotangent, Wide<T>* x_gradient) {
  using Weights = PerCorner<Rank, Wide<T>>;
  const Tile& tile = on.tile;
  const Grid& grid = tile.grid;
  ScatterPlan<Rank, Wide<T>> plan{};
  plan.teams = Teams::of(tile.width / Count, scatter_lanes());
  plan.levels = Divisor::of(grid.level_count);
  // A window's or a flow's samples lie close together, so their cells are hashed by coordinates.
  // Free points may lie anywhere, and are hashed by pixel.
  const Axis& last = grid.axes[grid.rank - 1];
  plan.pitch = last.stride || last.dilation ? scatter_pitch(grid.rank) : 0;
  SharedLayout shared;
  plan.bins = shared.add<uint32_t>(kBins + 1);
  constexpr uint32_t kSampleBytes = sizeof(PackedCell<Rank>) + sizeof(Weights) + 4 + 2;
  const uint32_t room =
      std::min(on.card.shared_bytes, kScatterSharedBytes) - shared.bytes - 4 * kVectorBytes;
  const uint32_t capacity = std::min(
      room / kSampleBytes, scatter_block_samples(tile.parts * tile.samples * plan.teams.ranges,
                                                 plan.pitch, on.card.processors));
  plan.cells = shared.add<PackedCell<Rank>>(capacity);
  plan.weights = shared.add<Weights>(capacity);
  plan.lines = shared.add<uint32_t>(capacity);
  plan.order = shared.add<uint16_t>(capacity);

  // All levels have as many patches as the one with the most taps needs.
  uint32_t taps[kMaxLevels] = {};
  for (int level = 0; level < grid.level_count; ++level) {
    taps[level] = grid.levels[level].end_tap - (level ? grid.levels[level - 1].end_tap : 0);
  }
  const uint32_t most_taps = *std::max_element(taps, taps + kMaxLevels);
  const uint32_t patches = ceil_div(tile.rows * most_taps, capacity);
  for (int level = 0; level < grid.level_count; ++level) {
    plan.level_taps[level] = Divisor::of(std::max(taps[level], 1u));
    plan.block_samples[level] = ceil_div(tile.rows * taps[level], patches);
  }
  plan.bands = Bands::of(tile, scatter_band_bits(ceil_div(capacity, most_taps)));
  const uint32_t blocks = index_product({patches, grid.level_count, tile.groups.value});
  on.launch_blocks<scatter_kernel<T, Rank, Count>>({blocks, shared.bytes, plan.teams.ranges}, plan,
                                                   cotangent, x_gradient);
}

template <class T>
void launch_scatter(Launcher& on, const Columns<const T>& cotangent, Wide<T>* x_gradient) {
  // A lane takes the channels of one atomic instruction, so that neighbouring lanes fill a sector.
  on.specialize<T, sizeof(T) < 8 ? 4 : 1>(
      [&](auto rank, auto count) {
        launch_scatter<T, decltype(rank)::value, decltype(count)::value>(on, cotangent, x_gradient);
      },
      on.card.has_vector_atomics);
}

}  // namespace jax_dcn::cuda
