// The custom call that pulls back a tile's cotangent.

#include "cuda/backward.cuh"
#include "cuda/launch.cuh"

namespace jax_dcn::cuda {
namespace {

struct BackwardCall {
  static constexpr Vocabulary kKnown = {
      "image_positions", "x start origin offsets mask offsets_tangent cotangent x_total",
      "x_gradient offsets_gradient mask_gradient columns"};

  template <class T>
  static void run(Launcher& on) {
    const Buffers& call = on.call;
    const T* x = on.channels<T>("x", call.x_shape);
    const auto cotangent = on.columns<const T>("cotangent", true);
    Gradients<T> gradients{nullptr,
                           on.field("offsets_gradient", call.offsets_shape()),
                           on.field("mask_gradient", call.mask_shape()),
                           {}};
    if (call.has("columns")) {
      gradients.columns = on.columns<T>("columns");
      require(gradients.columns.groups == cotangent.groups &&
                  gradients.columns.taps == cotangent.taps &&
                  gradients.columns.group_size == cotangent.group_size,
              "columns and cotangent differ in shape");
    }
    if (call.has("x_gradient")) gradients.x = on.running_x_gradient<Wide<T>>();
    on.specialize<T>(kLineTeamBits, [&](auto rank, auto count) {
      on.launch<backward_kernel<T, decltype(rank)::value, decltype(count)::value>>(
          on.tile.samples, x, cotangent, gradients);
    });
  }
};

}  // namespace
}  // namespace jax_dcn::cuda

JAX_DCN_CUDA_HANDLER(jax_dcn_cuda_backward_v1, on_tile<jax_dcn::cuda::BackwardCall>);
