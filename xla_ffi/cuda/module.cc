#include "common/module.h"

#include <pybind11/stl.h>

#include "cuda/handlers.h"

#define JAX_DCN_TARGET(name) \
  { #name, name, jax_dcn_cuda_initialize }

PYBIND11_MODULE(JAX_DCN_MODULE, module) {
  jax_dcn::export_handlers(
      module, {JAX_DCN_TARGET(jax_dcn_cuda_sample_v1), JAX_DCN_TARGET(jax_dcn_cuda_backward_v1),
               JAX_DCN_TARGET(jax_dcn_cuda_cells_v1), JAX_DCN_TARGET(jax_dcn_cuda_gather_v1),
               JAX_DCN_TARGET(jax_dcn_cuda_pool_v1), JAX_DCN_TARGET(jax_dcn_cuda_cubic_v1),
               JAX_DCN_TARGET(jax_dcn_cuda_convolve_v1)});
  module.attr("architectures") = JAX_DCN_ARCHITECTURES;
  module.def("cuda_versions", jax_dcn::cuda::cuda_versions);
  module.def("override_shapes", jax_dcn::cuda::override_shapes, pybind11::arg("values"));
#ifdef JAX_DCN_HAS_CARDS  // The tests' host build has none.
  module.def("card_error", jax_dcn::cuda::card_error, pybind11::arg("ordinal"));
#endif
}
