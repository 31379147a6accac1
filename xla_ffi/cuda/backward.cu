// The custom call that pulls back a tile's cotangent.

#include "cuda/columns.cuh"
#include "cuda/scatter.cuh"
#include "cuda/sums.cuh"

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
    const FieldGradients gradients{on.field("offsets_gradient", call.offsets_shape()),
                                   on.field("mask_gradient", call.mask_shape())};
    SampleResults<T> results{{}, gradients};
    if (call.has("columns")) {
      results.columns = on.columns<T>("columns");
      require(results.columns.groups == cotangent.groups &&
                  results.columns.taps == cotangent.taps &&
                  results.columns.group_size == cotangent.group_size,
              "columns and cotangent differ in shape");
    }
    // The scatter goes first, because the columns may overwrite the cotangent.
    if (call.has("x_gradient")) launch_scatter(on, cotangent, on.running_x_gradient<Wide<T>>());
    if (!results.columns.data) {
      if (!gradients.offsets.data && !gradients.mask.data) return;
      if (try_sum_gradients(on, x, cotangent, gradients)) return;
    }
    launch_columns<true>(on, x, cotangent, results);
  }
};

}  // namespace
}  // namespace jax_dcn::cuda

JAX_DCN_CUDA_HANDLER(jax_dcn_cuda_backward_v1, on_tile<jax_dcn::cuda::BackwardCall>);
