// Puts work on XLA's stream. Nothing here allocates on the device or synchronises, so the calls can
// be captured in command buffers.
#pragma once

#include <atomic>
#include <vector>

#include "common/call.h"
#include "cuda/tile.cuh"

namespace jax_dcn::cuda {

constexpr int kBlocksPerProcessor = 32;
constexpr int kMaxGridHeight = 65535;

// If not negative, it overrides each kernel's limit on the lanes in a team.
inline std::atomic<int> team_bits_limit{-1};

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
inline const bool kIsListed =
    (all_kernels().push_back(reinterpret_cast<const void*>(Kernel)), true);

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

  // Calls `function(count, team_bits)`, where 2^team_bits lanes share `width` channels, and each
  // moves `count` at a time.
  template <class T, class Function>
  void with_teams(int width, bool aligned, int max_team_bits, Function&& function) const {
    constexpr int kFull = kVectorBytes / sizeof(T);
    const bool full = aligned && width % kFull == 0;
    const int vectors = full ? width / kFull : width;
    if (!full) max_team_bits = kWarpBits;
    if (const int limit = team_bits_limit; limit >= 0) max_team_bits = std::min(limit, kWarpBits);
    int team_bits = 0;
    while (team_bits < max_team_bits && (1 << team_bits) < vectors) ++team_bits;
    full ? function(Constant<kFull>{}, team_bits) : function(Constant<1>{}, team_bits);
  }

  template <auto Kernel, class... Arguments>
  void launch(int64_t threads, int64_t parts, const Arguments&... arguments) const {
    static_cast<void>(kIsListed<Kernel>);
    int device = 0, processors = 0;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    const int64_t blocks = (threads + kBlockThreads - 1) / kBlockThreads;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(std::min<int64_t>(blocks, processors * kBlocksPerProcessor),
                          std::min<int64_t>(parts, kMaxGridHeight));
    config.blockDim = dim3(kBlockThreads);
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, Kernel, arguments...));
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
