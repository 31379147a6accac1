// The CUDA custom calls. docs/contributing.md lists their buffers and attributes.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Handler jax_dcn_cuda_sample_v1, jax_dcn_cuda_convolve_v1, jax_dcn_cuda_backward_v1,
    jax_dcn_cuda_cells_v1, jax_dcn_cuda_gather_v1, jax_dcn_cuda_pool_v1, jax_dcn_cuda_cubic_v1;
// The initialize stage of every call.
XLA_FFI_Handler jax_dcn_cuda_initialize;
}

namespace jax_dcn::cuda {

// The major versions of CUDA that this module needs, and that the driver has (0 with no driver).
std::pair<int, int> cuda_versions();

// Why this module's code does not load on a card, in CUDA's words. Empty if it does.
std::string card_error(int ordinal);

// For tuning: replaces the named values of shapes.cuh, and restores all others. No call may be
// running.
void override_shapes(const std::map<std::string, int>& values);

}  // namespace jax_dcn::cuda
