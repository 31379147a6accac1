// The custom calls of RoIAlign and cubic sampling.

#include "common/separable_calls.h"
#include "cuda/launch.cuh"
#include "cuda/separable.cuh"

namespace jax_dcn::cuda {
namespace {

template <class T, class Problem>
void run_separable(const Queue& queue, const Problem& problem) {
  bool aligned = is_aligned(problem.result) && is_aligned(problem.cotangent), spreads = false;
  clear_slopes(problem, [&](auto* gradient, int64_t count) { queue.clear(gradient, count); });
  for (int index = 0; index < problem.map_count; ++index) {
    const Map& map = problem.maps[index];
    aligned &= is_aligned(map.pixels) && is_aligned(map.gradient);
    if (!map.gradient) continue;
    spreads = true;
    queue.clear(static_cast<Wide<T>*>(map.gradient),
                problem.images * map.pixel_count() * problem.channels);
  }
  with_teams<T>(problem.channels, aligned, [&](auto count, int team_bits) {
    constexpr int kCount = decltype(count)::value;
    const int64_t threads = (problem.rows * problem.bin_count) << team_bits;
    if (problem.result) {
      queue.launch<blend_kernel<T, kCount, Problem>>(threads, 1, problem, team_bits);
    }
    if (spreads) queue.launch<spread_kernel<T, kCount, Problem>>(threads, 1, problem, team_bits);
    if (problem.wants_slopes()) {
      queue.launch<slopes_kernel<T, kCount, Problem>>(threads, 1, problem, team_bits);
    }
  });
}

template <class SeparableCall>
void on_footprints(const Queue& queue, ffi::RemainingArgs args, ffi::RemainingRets rets,
                   ffi::Dictionary attributes) {
  const SeparableCall call(args, rets, attributes);
  with_dtype(call.dtype("x"), [&](auto tag, Field::Type) {
    using T = typename decltype(tag)::type;
    run_separable<T>(queue, call.template problem<Wide<T>>());
  });
}

}  // namespace
}  // namespace jax_dcn::cuda

JAX_DCN_CUDA_HANDLER(jax_dcn_cuda_pool_v1, on_footprints<jax_dcn::PoolCall>);
JAX_DCN_CUDA_HANDLER(jax_dcn_cuda_cubic_v1, on_footprints<jax_dcn::CubicCall>);
