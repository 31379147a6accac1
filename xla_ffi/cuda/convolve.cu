// The custom call of a whole convolution's forward pass.

#include <numeric>

#include "cuda/convolve.cuh"
#include "cuda/launch.cuh"

namespace jax_dcn::cuda {
namespace {

SumOrder sum_order(const Tile& tile, uint32_t count) {
  const uint32_t pixel_vectors = tile.channels / count, group_vectors = tile.width / count;
  const uint32_t span = std::gcd(group_vectors, kStepVectors);
  const uint32_t range = pixel_vectors % kStepVectors ? pixel_vectors : kStepVectors;
  const uint32_t vectors = index_product({tile.grid.taps, pixel_vectors});
  return {ceil_div(vectors, kStepVectors), bits_to_hold(span), pixel_vectors,
          Divisor::of(range / span),       tile.tap_count,     Divisor::of(group_vectors)};
}

template <class T, int Features>
void convolve(Launcher& on, uint32_t features) {
  constexpr int kCount = kVectorBytes / sizeof(T);
  const Buffers& call = on.call;
  const Tile& tile = on.tile;
  const SumOrder order = sum_order(tile, kCount);
  const int32_t weight_vectors = index_product({order.steps, kStepVectors, Features});
  const T* x = on.channels<T>("x", call.x_shape);
  const T* kernel = on.channels<T>("kernel", {call.grid.taps, call.channels, features});
  T* result = on.channels<T>("result", {call.rows, features});
  auto* packed = reinterpret_cast<uint4*>(on.channels<T>("packed", {weight_vectors, kCount}));
  // XLA aligns every buffer at least so far.
  require(is_aligned(x) && is_aligned(packed), "x and packed must be aligned to 16 bytes");
  index_product({tile.images, tile.grid.pixels, order.pixel_vectors});

  on.launch_blocks<pack_kernel<T, Features>>({uint32_t(weight_vectors / kBlockThreads)}, order,
                                             kernel, features, packed);
  with_rank(call.grid.rank, [&](auto rank) {
    constexpr int kRank = decltype(rank)::value, kWarps = kConvolveWarps<kRank>;
    SharedLayout shared;
    const uint32_t held_spans = std::max(2, kStepVectors >> order.span_bits);
    const ConvolvePlan<kRank> plan{
        Bands::of(tile, convolve_band_bits()),
        order,
        held_spans,
        SharedStencils<kRank, float>::in(shared, kWarps * kWarpRows * held_spans),
        shared.add<uint4>(2 * Features * kStepVectors),
        features,
        features % 8 == 0 && is_aligned(result)};
    on.launch_blocks<convolve_kernel<T, kRank, Features>>(
        {ceil_div(tile.rows, kWarps * kWarpRows), shared.bytes, 1, kWarps * kWarpLanes}, plan, x,
        packed, result);
  });
}

struct ConvolveCall {
  static constexpr Vocabulary kKnown = {"", "x origin offsets mask offsets_tangent kernel",
                                        "result packed"};

  template <class T>
  static void run(Launcher& on) {
    const int64_t features = on.call.shape("kernel", 3)[2];
    require(sizeof(T) < 8, "the tensor cores take no float64");
    require(on.tile.width * sizeof(T) % kVectorBytes == 0, "a group must fill 16-byte vectors");
    require(!on.call.grid.nearest, "a convolution has no nearest samples");
    require(features <= 128, "kernel has more than 128 features");
    if constexpr (sizeof(T) < 8)
      (features <= 64 ? convolve<T, 64> : convolve<T, 128>)(on, features);
  }
};

}  // namespace
}  // namespace jax_dcn::cuda

JAX_DCN_CUDA_HANDLER(jax_dcn_cuda_convolve_v1, on_tile<jax_dcn::cuda::ConvolveCall>);
