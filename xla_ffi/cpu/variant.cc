// Built once for each instruction set, into the namespace JAX_DCN_VARIANT.

#include "cpu/forward.h"
#include "cpu/jobs.h"
#include "cpu/separable.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

template <class T>
void solve(const Problem<T>& problem, const Workers& workers) {
  with_rank(problem.grid.rank, [&](auto rank) {
    if (problem.cotangent) {
      run_backward<T, decltype(rank)::value>(problem, workers);
    } else {
      Forward<T, decltype(rank)::value>(problem, workers).run();
    }
  });
}

template <class Separable>
void run(const Separable& problem, const Workers& workers) {
  SeparablePass<Separable>(problem, workers).run();
}

#ifdef JAX_DCN_BFLOAT
extern const Kernels kKernels = {nullptr, nullptr, solve<float>, {}};
#else
extern const Kernels kKernels = {
    solve<float>,
    solve<double>,
    nullptr,
    {run<Bins<float> >, run<Bins<double> >, run<CubicSamples<float> >, run<CubicSamples<double> >}};
#endif

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
