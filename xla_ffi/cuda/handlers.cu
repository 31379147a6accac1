// What all handlers share: the stage that loads the kernels, and the module's settings.

#include <mutex>
#include <set>

#include "cuda/handlers.h"
#include "cuda/queue.cuh"

namespace jax_dcn::cuda {
namespace {

// CUDA loads a kernel at its first launch, and may then wait for all work on the card. If that work
// is a collective which waits for this card, the job hangs. So every kernel is loaded in XLA's
// initialize stage, before a program's work begins. XLA repeats that stage at each execution.
void load_kernels() {
  static std::mutex mutex;
  static std::set<int> loaded_devices;
  int device = 0;
  check(cudaGetDevice(&device));
  if (std::lock_guard lock(mutex); loaded_devices.count(device)) return;
  // One card's loading does not hold the lock, since it may wait for work on another.
  const uint32_t shared_bytes = Card::current().shared_bytes;
  for (const void* kernel : all_kernels()) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  std::lock_guard lock(mutex);
  loaded_devices.insert(device);
}

ffi::Error initialize(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return guarded(load_kernels);
}

}  // namespace

void override_shapes(const std::map<std::string, int>& values) {
  overrides = {values.begin(), values.end()};
}

std::pair<int, int> cuda_versions() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return {CUDART_VERSION / 1000, driver / 1000};
}

}  // namespace jax_dcn::cuda

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_dcn_cuda_initialize, jax_dcn::cuda::initialize,
    xla::ffi::Ffi::BindInitialize().RemainingArgs().RemainingRets().Attrs(),
    {xla::ffi::Traits::kCmdBufferCompatible});
