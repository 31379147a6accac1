// The custom call that samples a tile.

#include "cuda/columns.cuh"
#include "cuda/sums.cuh"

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
      return launch_columns<false>(on, x, columns.read_only(), {columns, {}});
    }
    const T* weights = on.channels<T>("weights", {call.grid.taps, call.channels}, true);
    T* sums = on.channels<T>("sums", {call.rows, call.channels});
    if (weights || call.grid.taps > 1) return launch_sums(on, x, weights, sums);
    // With one tap, the sums are the columns.
    const Columns<T> columns{sums, Divisor::of(call.channels), 1, 1,
                             int64_t{call.rows} * call.channels};
    launch_columns<false>(on, x, columns.read_only(), {columns, {}});
  }
};

}  // namespace
}  // namespace jax_dcn::cuda

JAX_DCN_CUDA_HANDLER(jax_dcn_cuda_sample_v1, on_tile<jax_dcn::cuda::SampleCall>);
