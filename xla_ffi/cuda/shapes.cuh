// The shapes of all launches.
#pragma once

#include <map>
#include <string>

#include "cuda/tile.cuh"

namespace jax_dcn::cuda {

// For `benchmarks/gpu_sweep.py`: values that replace those of this file, by name.
inline std::map<std::string, int, std::less<>> overrides;

inline uint32_t tuned(std::string_view name, uint32_t value) {
  const auto found = overrides.find(name);
  return found == overrides.end() ? value : found->second;
}

#ifndef RESIDENT
#define RESIDENT 4
#endif
#ifndef AHEAD
#define AHEAD 4
#endif
#ifndef WARPS128
#define WARPS128 8
#define RES128 2
#endif
#ifndef WARPS64
#define WARPS64 8
#define RES64 2
#endif

// Sets each kernel's register budget. Left to itself, the compiler spills to gain occupancy.
template <class T, int Rank>
constexpr int kResidentBlocks = Rank == 3 || sizeof(T) == 8 ? 2 : RESIDENT;

constexpr int kBlocksPerProcessor = 32;

inline uint32_t sums_band_bits() { return tuned("sums_band_bits", 3); }

inline uint32_t columns_band_bits(int64_t row_bytes) {
  return tuned("columns_band_bits", row_bytes >= 128 ? 2 : 0);
}
inline uint32_t columns_lanes(uint32_t vectors, size_t group_bytes, bool pulls) {
  const uint32_t most = tuned("columns_lanes", group_bytes < 16 ? 1 : 16);
  return pulls ? std::min(most, 1u << bits_to_hold(vectors)) : Teams::of(vectors, most).lanes.value;
}
inline uint32_t columns_warp_samples(int64_t samples, uint32_t lanes, int processors) {
  uint32_t count = kWarpLanes;
  while (count * lanes > kWarpLanes && samples / count < tuned("columns_warps", 64) * processors)
    count /= 2;
  return count;
}

constexpr uint32_t kBins = 2048;
constexpr uint32_t kScatterSharedBytes = 74 << 10;
constexpr int kLinesAhead = AHEAD;
inline uint32_t scatter_lanes() { return tuned("scatter_lanes", kWarpLanes); }
inline uint32_t scatter_block_samples(int64_t samples, bool is_compact, int processors) {
  uint32_t count = tuned("scatter_samples", is_compact ? 1152 : 2304);
  while (count >= 2 * kBlockThreads && samples / count < tuned("scatter_blocks", 4) * processors)
    count /= 2;
  return count;
}
inline uint32_t scatter_band_bits(uint32_t positions) {
  return tuned("scatter_band_bits", std::min(bits_to_hold(positions) / 2, 5u));
}
inline bool scatter_interleaves(size_t group_bytes) {
  return tuned("scatter_interleaves", group_bytes < 16);
}
inline uint32_t scatter_pitch(int rank) { return tuned("scatter_pitch", rank == 3 ? 19 : 45); }

template <int Features, int Rank>
constexpr int kConvolveWarps = Rank == 3         ? 4
                               : Features == 128 ? WARPS128
                                                 : WARPS64;
template <int Features, int Rank>
constexpr int kConvolveResidentBlocks = Rank == 3         ? 2
                                        : Features == 128 ? RES128
                                                          : RES64;
inline uint32_t convolve_band_bits() { return tuned("convolve_band_bits", 3); }

}  // namespace jax_dcn::cuda
