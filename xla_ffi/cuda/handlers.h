// The CUDA custom calls. docs/contributing.md lists their buffers and attributes.
#pragma once

#include <utility>

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Handler jax_dcn_cuda_sample_v1, jax_dcn_cuda_backward_v1, jax_dcn_cuda_cells_v1,
    jax_dcn_cuda_gather_v1;
}

namespace jax_dcn::cuda {

// The major versions of CUDA that this module needs, and that the driver has (0 with no driver).
std::pair<int, int> cuda_versions();

}  // namespace jax_dcn::cuda
