// A block's shared memory, which the host lays out before a launch.
#pragma once

#include "cuda/tile.cuh"

extern __shared__ uint4 jax_dcn_shared_memory[];

namespace jax_dcn::cuda {

template <class E>
struct SharedArray {
  uint32_t offset;  // In bytes.

  __device__ __forceinline__ E& operator[](uint32_t i) const {
    return reinterpret_cast<E*>(reinterpret_cast<char*>(jax_dcn_shared_memory) + offset)[i];
  }
};

struct SharedLayout {
  uint32_t bytes = 0;

  template <class E>
  SharedArray<E> add(uint32_t count) {
    const SharedArray<E> array{bytes};
    bytes += ceil_div(count * sizeof(E), kVectorBytes) * kVectorBytes;
    return array;
  }
};

}  // namespace jax_dcn::cuda
