// Built once for each instruction set, into the namespace JAX_DCN_VARIANT.

#include "cpu/passes.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

template <class T>
void solve(const Problem<T>& problem, const Workers& workers) {
  with_rank(problem.geometry.rank, [&](auto rank) {
    if (problem.cotangent) {
      Backward<T, decltype(rank)::value>(problem, workers).run();
    } else {
      Forward<T, decltype(rank)::value>(problem, workers).run();
    }
  });
}

extern const Kernels kKernels = {solve<float>, solve<double>};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
