// The CPU custom calls. docs/contributing.md lists their buffers and attributes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cpu/rehearsal.h"
#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Handler jax_dcn_cpu_forward_v1, jax_dcn_cpu_backward_v1, jax_dcn_cpu_pool_v1,
    jax_dcn_cpu_cubic_v1;
}

namespace jax_dcn::cpu {

// The instruction sets that this machine can run. The first is the best, and the one in use.
std::vector<std::string> variants();
// Whether the best of them reads bfloat16 where it lies. The others widen a copy to float32.
bool reads_bfloat16();

// For tests.
void use_variant(size_t index);
// For tests: a call then takes every worker, however little work it has.
void divide_small_calls(bool divides);
// For tests: calls that start from now on belong to this rehearsal, or to none if it is null.
void set_rehearsal(std::shared_ptr<Rehearsal> rehearsal);

}  // namespace jax_dcn::cpu
