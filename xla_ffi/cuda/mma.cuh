// One product on the tensor cores: sums (16 x 8) += a (16 x 8 words) . b (8 words x 8).
//
// A word holds two half-precision numbers, or one float32. Lane 4 r + q of the warp, where r is 0
// to 7 and q is 0 to 3, holds these entries:
//
//                                              column r
//                                            +----------+
//                                 word q     |   b[0]   |
//                                 word q + 4 |   b[1]   |
//                                            +----------+
//               word q   word q + 4           column 2 q   column 2 q + 1
//             +--------+------------+       +------------+----------------+
//   row r     |  a[0]  |    a[2]    |       |  sums[0]   |    sums[1]     |
//   row r + 8 |  a[1]  |    a[3]    |       |  sums[2]   |    sums[3]     |
//             +--------+------------+       +------------+----------------+
//
// Cards before sm_80 lack the instruction. They and the tests' host build imitate it with shuffles,
// in full float32. Such a card meets it only in a program that was exported elsewhere.
#pragma once

#include "cuda/vector.cuh"

namespace jax_dcn::cuda {

#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800

// The tensor cores would cut a float32 off, which loses twice as much as rounding does.
template <class T>
__device__ __forceinline__ uint32_t as_factor(uint32_t word) {
  if constexpr (sizeof(T) == 4)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
  return word;
}

template <class T>
__device__ __forceinline__ float4 multiply_add(float4 sums, uint4 a, uint2 b) {
#define JAX_DCN_MMA(shape, type)                                   \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)     \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, float>) JAX_DCN_MMA("m16n8k8", "tf32");
  if constexpr (std::is_same_v<T, __half>) JAX_DCN_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, __nv_bfloat16>) JAX_DCN_MMA("m16n8k16", "bf16");
#undef JAX_DCN_MMA
  return sums;
}

#else

template <class T>
__device__ __forceinline__ uint32_t as_factor(uint32_t word) {
  return word;
}

template <class T>
__device__ __attribute__((noinline)) float4 multiply_add(float4 sums, uint4 a, uint2 b) {
  constexpr int kCount = 8 / sizeof(T);
  const auto words_of = [](int lane, uint32_t first, uint32_t second) {
    const uint2 words = {__shfl_sync(kWholeWarp, first, lane),
                         __shfl_sync(kWholeWarp, second, lane)};
    return Vector<float, kCount>::of(Stored<T, kCount>{{words}});
  };
  const int row = warp_lane() / 4, column = 2 * (warp_lane() % 4);
  for (int q = 0; q < 4; ++q) {
    const auto upper = words_of(4 * row + q, a.x, a.z), lower = words_of(4 * row + q, a.y, a.w);
    const auto left = words_of(4 * column + q, b.x, b.y);
    const auto right = words_of(4 * (column + 1) + q, b.x, b.y);
    sums = {sums.x + upper.dot(left), sums.y + upper.dot(right), sums.z + lower.dot(left),
            sums.w + lower.dot(right)};
  }
  return sums;
}

#endif

template <class T, int Count>
__device__ __forceinline__ uint4 as_factors(const Vector<float, Count>& values) {
  const uint4 words = values.template narrowed<T>().words[0];
  return {as_factor<T>(words.x), as_factor<T>(words.y), as_factor<T>(words.z),
          as_factor<T>(words.w)};
}

}  // namespace jax_dcn::cuda
