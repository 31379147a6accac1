// The part of CUDA that xla_ffi/cuda uses, on the host, so that tests run those sources unchanged.
// It proves logic, bounds and alignment. It finds missing barriers, but says nothing of speed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>

#include "xla/ffi/api/ffi.h"

// The sanitized build stands for an older card, so that tests run both forms of the atomics.
#ifdef __SANITIZE_ADDRESS__
#define __CUDA_ARCH__ 800
#else
#define __CUDA_ARCH__ 900
#endif
#define CUDART_VERSION 13000
#define __global__
#define __grid_constant__
#define __device__
#define __shared__ thread_local
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct __attribute__((may_alias)) uint1 {
  uint32_t x;
};
struct __attribute__((aligned(8), may_alias)) float2 {
  float x, y;
};
struct __attribute__((aligned(8), may_alias)) uint2 {
  uint32_t x, y;
};
struct __attribute__((aligned(16), may_alias)) uint4 {
  uint32_t x, y, z, w;
};
struct __attribute__((aligned(16), may_alias)) float4 {
  float x, y, z, w;
};

using cudaError_t = const char*;
using cudaStream_t = struct HostStream*;
constexpr cudaError_t cudaSuccess = nullptr;
enum { cudaMemcpyDeviceToDevice, cudaFuncAttributeMaxDynamicSharedMemorySize };
// Each has the value that the host reports. One multiprocessor keeps grids small, so that small
// tests go round the grid-stride loops. The shared memory is the least of any card that we support.
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount = 1,
  cudaDevAttrComputeCapabilityMajor = __CUDA_ARCH__ / 100,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 64 << 10,
};
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace cuda_host {
// All lanes must wait with the same `kind`. Each gets the value of its `source`.
double exchange(unsigned mask, double value, int source, int kind);
void wait_for_block();
// Whether the variable CUDA_HOST_SKIPPED_BARRIER names this line, as "scatter.cuh:12" does.
bool skips(const char* path, int line);
void count_atomic(const void* address, size_t bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
void load(const void* kernel);
bool is_loaded(const void* kernel);
}  // namespace cuda_host

extern thread_local dim3 threadIdx, blockIdx, gridDim;

using std::max;
using std::min;

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return (uint64_t{a} * b) >> 32; }

template <class Real>
Real __shfl_xor_sync(unsigned mask, Real value, int distance) {
  return static_cast<Real>(cuda_host::exchange(mask, value, threadIdx.x ^ distance, distance));
}

template <class Value>
Value __shfl_sync(unsigned mask, Value value, int source) {
  return static_cast<Value>(cuda_host::exchange(mask, value, source, -1));
}

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

#define __syncwarp() \
  (cuda_host::skips(__FILE__, __LINE__) ? void() : void(cuda_host::exchange(~0u, 0, 0, 0)))
#define __syncthreads() \
  (cuda_host::skips(__FILE__, __LINE__) ? void() : cuda_host::wait_for_block())
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

// The threads of a launch take turns on one host thread.
template <class Real>
void atomicAdd(Real* to, Real value) {
  cuda_host::count_atomic(to, sizeof value);
  *to += value;
}
inline uint32_t atomicAdd(uint32_t* to, uint32_t value) { return (*to += value) - value; }
inline void atomicAdd(float2* to, float2 value) {
  cuda_host::count_atomic(to, sizeof value);
  *to = {to->x + value.x, to->y + value.y};
}
inline void atomicAdd(float4* to, float4 value) {
  cuda_host::count_atomic(to, sizeof value);
  *to = {to->x + value.x, to->y + value.y, to->z + value.z, to->w + value.w};
}

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaDriverGetVersion(int*) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int*) { return cudaSuccess; }

inline cudaError_t cudaFuncSetAttribute(const void*, int, int) { return cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute;
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  memset(to, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t) {
  memcpy(to, from, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel) {
  cuda_host::load(kernel);
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  if (!cuda_host::is_loaded(reinterpret_cast<const void*>(kernel))) {
    return "a kernel was launched that the initialize stage had not loaded";
  }
  return cuda_host::launch(*config, [&] { kernel(arguments...); });
}

// XLA's CPU runtime has no stream to hand out.
template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;

  template <class... Ignored>
  static std::optional<Type> Decode(Ignored&&...) {
    return Type{};
  }
};
