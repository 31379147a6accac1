// Puts work on XLA's stream. Nothing here allocates on the device or synchronises, so the calls can
// be captured in command buffers.
#pragma once

#include <vector>

#include "common/call.h"
#include "cuda/shapes.cuh"

namespace jax_dcn::cuda {

constexpr int64_t kMaxGridHeight = 65535;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(
      std::string(cudaGetErrorString(status)) +
      ". If the kernels were not built for this card (see `python -m jax_dcn`),"
      " rebuild them or set JAX_DCN_IMPLEMENTATION=jnp");
}

inline bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

// Every kernel that some handler may launch. The list is complete once the module is imported.
inline std::vector<const void*>& all_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

template <auto Kernel>
inline const bool kIsListed = (all_kernels().push_back(reinterpret_cast<const void*>(Kernel)),
                               true);

struct Card {
  int processors;
  uint32_t shared_bytes;  // The most that a block may ask for.
  bool has_vector_atomics;

  static Card current() {
    int device = 0;
    check(cudaGetDevice(&device));
    const auto attribute = [&](cudaDeviceAttr name) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, name, device));
      return value;
    };
    return {attribute(cudaDevAttrMultiProcessorCount),
            uint32_t(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)),
            attribute(cudaDevAttrComputeCapabilityMajor) >= 9};
  }
};

// Calls `function(count, team_bits)`, where 2^team_bits lanes share `width` channels, and each
// moves `count` at a time.
template <class T, class Function>
void with_teams(uint32_t width, bool aligned, Function&& function) {
  constexpr int kFull = kVectorBytes / sizeof(T);
  const bool full = aligned && width % kFull == 0;
  const int team_bits = std::min<int>(bits_to_hold(full ? width / kFull : width), kWarpBits);
  full ? function(Constant<kFull>{}, team_bits) : function(Constant<1>{}, team_bits);
}

class Queue {
 public:
  explicit Queue(cudaStream_t stream) : stream_(stream) {}

  template <class T>
  void clear(T* to, int64_t count) const {
    check(cudaMemsetAsync(to, 0, count * sizeof(T), stream_));
  }

  template <class T>
  void copy(T* to, const T* from, int64_t count) const {
    check(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDeviceToDevice, stream_));
  }

  template <auto Kernel, class... Arguments>
  void launch_grid(dim3 grid, uint32_t threads, uint32_t shared_bytes,
                   const Arguments&... arguments) const {
    static_cast<void>(kIsListed<Kernel>);
    cudaLaunchConfig_t config{};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, Kernel, arguments...));
  }

  // For a kernel that loops over whatever its grid leaves of the threads and the parts.
  template <auto Kernel, class... Arguments>
  void launch(int64_t threads, int64_t parts, const Arguments&... arguments) const {
    const int64_t blocks = (threads + kBlockThreads - 1) / kBlockThreads;
    const dim3 grid(std::min<int64_t>(blocks, Card::current().processors * kBlocksPerProcessor),
                    std::min(parts, kMaxGridHeight));
    launch_grid<Kernel>(grid, kBlockThreads, 0, arguments...);
  }

 private:
  cudaStream_t stream_;
};

template <auto Run>
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attributes) {
  return guarded([&] { Run(Queue(stream), args, rets, attributes); });
}

}  // namespace jax_dcn::cuda

#define JAX_DCN_CUDA_HANDLER(name, run)                                            \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, jax_dcn::cuda::handle<jax_dcn::cuda::run>,   \
                                xla::ffi::Ffi::Bind()                              \
                                    .Ctx<xla::ffi::PlatformStream<cudaStream_t>>() \
                                    .RemainingArgs()                               \
                                    .RemainingRets()                               \
                                    .Attrs(),                                      \
                                {xla::ffi::Traits::kCmdBufferCompatible})
