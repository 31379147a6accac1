// The shapes of all launches. The times are microseconds on an H100, in bfloat16 unless they are a
// warp's, on the cases of `python -m benchmarks.gpu`. Each set of times is from one run, while
// version 0.4.0 was tuned.
#pragma once

#include <map>
#include <string>

#include "cuda/tile.cuh"

namespace jax_dcn::cuda {

// For the benchmark's `--sweep`: values that replace those of this file, by name.
inline std::map<std::string, int, std::less<>> overrides;

inline uint32_t tuned(std::string_view name, uint32_t value) {
  const auto found = overrides.find(name);
  return found == overrides.end() ? value : found->second;
}

// Sets the register budget of the kernels that sample or scatter. Four blocks spill a few
// registers, but train edvr_batch32 in 1,001 where three take 1,125, and five 1,283. 3D and float64
// hold twice the values.
template <class T, int Rank>
constexpr int kResidentBlocks = Rank == 3 || sizeof(T) == 8 ? 2 : 4;

// For the kernels of ordered.cuh and separable.cuh, which loop over what their grid leaves. Not
// tuned.
constexpr int kBlocksPerProcessor = 32;

// ---- sums.cuh

// Bands of 8 lines gain 2% over rows in the 56x56 aggregation.
inline uint32_t sums_band_bits() { return tuned("sums_band_bits", 3); }

// ---- columns.cuh

// This kernel takes the positions in rows. With bands, a warp of 64 channels took 109 and not 96.

// The vectors that a lane has in flight. Four in 3D take so many registers that a one-channel
// volume took 442 and not 319.
template <int Rank, int Count>
constexpr int kColumnsUnrolling = Rank == 0 || (Count == 1 && Rank < 3) ? 4 : 1;

// c4_batch16's columns take 164 with 16 lanes, 170 with 8 and 160 with 32; RAFT's correlation 101,
// 92 and 131. The gradients of a three-channel warp take 388 with one lane, and 481 with four. For
// gradients the lanes are rounded down: groups of five vectors take 310 with four, and 370 with
// eight.
inline uint32_t columns_lanes(uint32_t vectors, size_t group_bytes, bool pulls) {
  const uint32_t most = tuned("columns_lanes", group_bytes < 16 ? 1 : 16);
  return pulls ? std::min(most, (1u << bits_to_hold(vectors + 1)) / 2)
               : Teams::of(vectors, most).lanes.value;
}

// A warp takes fewer samples until each multiprocessor has 64 warps. With 16, c5_batch16's columns
// take 92 and not 80.
inline uint32_t columns_warp_samples(int64_t samples, uint32_t lanes, int processors) {
  const int64_t warps = tuned("columns_warps", 64) * processors;
  uint32_t count = kWarpLanes;
  while (count * lanes > kWarpLanes && samples / count < warps) count /= 2;
  return count;
}

// ---- scatter.cuh

// Enough for a patch of 32x32 positions, with six pixels around it.
constexpr uint32_t kBins = 2048;
// Three such blocks fit a multiprocessor of an H100.
constexpr uint32_t kScatterSharedBytes = 74 << 10;
// Eight, with the registers of three blocks, gain 5% to 9% on wide groups and lose as much on
// edvr_batch32.
constexpr int kLinesAhead = 4;

// With 16 lanes c3_batch16 takes 605, and 588 with 32.
inline uint32_t scatter_lanes() { return tuned("scatter_lanes", kWarpLanes); }

// A compact patch does well with about 1,000 samples: edvr_batch32 takes 269, against 311 with
// 2,048 and 323 with 512. Free points need more to share cells: the attention encoder takes 300
// with 2,304, and 326 with 1,024. A small call gets smaller blocks, since c4_batch16 takes 359 and
// not 291 if a multiprocessor may have as few as two.
inline uint32_t scatter_block_samples(int64_t samples, bool is_compact, int processors) {
  const int64_t blocks = tuned("scatter_blocks", 6) * processors;
  uint32_t count = tuned("scatter_samples", is_compact ? 1152 : 2304);
  while (count >= 2 * kBlockThreads && samples / count < blocks) count /= 2;
  return count;
}

// A patch is about square. A three-channel warp takes 535 with 8x256 positions, and 423 with 32x64.
inline uint32_t scatter_band_bits(uint32_t positions) {
  return tuned("scatter_band_bits", std::min(bits_to_hold(positions) / 2, 5u));
}

// The side of the square of cells that `kBins` holds, or a little more than that of the cube.
inline uint32_t scatter_pitch(int rank) { return tuned("scatter_pitch", rank == 3 ? 19 : 45); }

// ---- convolve.cuh

// With four warps, resnet50_c3 takes 82 and not 66, and edvr_batch32 304 and not 244, though
// centernet_batch32 gains 9%. In 3D, the stencils of eight would not fit every card's shared
// memory.
template <int Rank>
constexpr int kConvolveWarps = Rank == 3 ? 4 : 8;
// With three blocks, centernet_batch32 takes 505 and not 463.
constexpr int kConvolveResidentBlocks = 2;

// Bands of 4 or 16 lines are up to 3% slower than these of 8.
inline uint32_t convolve_band_bits() { return tuned("convolve_band_bits", 3); }

}  // namespace jax_dcn::cuda
