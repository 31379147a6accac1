// The custom call that samples a tile.

#include "cuda/forward.cuh"
#include "cuda/launch.cuh"

namespace jax_dcn::cuda {
namespace {

struct SampleCall {
  static constexpr Vocabulary kKnown = {
      "image_positions", "x start origin offsets mask offsets_tangent weights", "columns sums"};

  template <class T>
  static void run(Launcher& on) {
    const Buffers& call = on.call;
    const T* x = on.channels<T>("x", call.x_shape);
    if (call.has("columns")) {
      require(!call.has("sums") && !call.has("weights"), "columns excludes sums and weights");
      const Columns<T> columns = on.columns<T>("columns");
      return on.specialize<T>(kLineTeamBits, [&](auto rank, auto count) {
        on.launch<columns_kernel<T, decltype(rank)::value, decltype(count)::value>>(on.tile.samples,
                                                                                    x, columns);
      });
    }
    const T* weights = on.channels<T>("weights", {call.grid.taps, call.channels}, true);
    T* sums = on.channels<T>("sums", {call.rows, call.channels});
    on.specialize<T>(kWarpBits, [&](auto rank, auto count) {
      constexpr int kRank = decltype(rank)::value;
      on.launch<sum_kernel<T, kRank, decltype(count)::value>>(
          call.rows * call.groups, x, weights, sums, TapReader<kRank>::suits(on.tile));
    });
  }
};

}  // namespace
}  // namespace jax_dcn::cuda

JAX_DCN_CUDA_HANDLER(jax_dcn_cuda_sample_v1, on_tile<jax_dcn::cuda::SampleCall>);
