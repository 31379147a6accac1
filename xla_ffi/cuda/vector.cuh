// A run of channels in registers, moved 16 bytes at a time.
#pragma once

#include "cuda/sample.cuh"

namespace jax_dcn::cuda {

// `Count` is 1, or fills whole words of 4, 8 or 16 bytes; the launcher checks the alignment for
// those.
template <class T, int Count>
struct Stored {
  static constexpr int kBytes = sizeof(T) * Count;
  using Word = std::conditional_t<
      Count == 1, T,
      std::conditional_t<kBytes == 4, uint1, std::conditional_t<kBytes == 8, uint2, uint4>>>;
  static constexpr int kWords = kBytes / sizeof(Word);
  Word words[kWords];

  __device__ __forceinline__ static Stored load(const T* from) {
    Stored stored;
    JAX_DCN_UNROLL
    for (int i = 0; i < kWords; ++i) stored.words[i] = reinterpret_cast<const Word*>(from)[i];
    return stored;
  }

  __device__ __forceinline__ void store(T* to) const {
    JAX_DCN_UNROLL
    for (int i = 0; i < kWords; ++i) reinterpret_cast<Word*>(to)[i] = words[i];
  }
};

// Only Hopper and later add several channels in one atomic instruction.
template <class Real>
constexpr bool kHasVectorAtomics =
#if __CUDA_ARCH__ >= 900
    std::is_same_v<Real, float>;
#else
    false;
#endif

template <class Real, int Count>
struct Vector {
  Real values[Count] = {};

  template <class T>
  __device__ __forceinline__ static Vector of(const Stored<T, Count>& stored) {
    // A bfloat16 is the upper half of a float32. The library's conversion would first unpack a
    // pair.
    constexpr bool kIsPaired = std::is_same_v<T, __nv_bfloat16> && Count > 1;
    std::conditional_t<kIsPaired, uint32_t[(Count + 1) / 2], T[Count]> narrow;
    memcpy(static_cast<void*>(narrow), &stored, sizeof narrow);
    Vector vector;
    JAX_DCN_UNROLL
    for (int i = 0; i < Count; ++i) {
      if constexpr (kIsPaired) {
        vector.values[i] =
            __uint_as_float(i % 2 ? narrow[i / 2] & 0xffff0000u : narrow[i / 2] << 16);
      } else {
        vector.values[i] = static_cast<Real>(narrow[i]);
      }
    }
    return vector;
  }

  template <class T>
  __device__ __forceinline__ static Vector load(const T* from) {
    return of(Stored<T, Count>::load(from));
  }

  template <class T>
  __device__ __forceinline__ Stored<T, Count> narrowed() const {
    T narrow[Count];
    JAX_DCN_UNROLL
    for (int i = 0; i < Count; ++i) narrow[i] = static_cast<T>(values[i]);
    Stored<T, Count> stored;
    memcpy(static_cast<void*>(&stored), narrow, sizeof narrow);
    return stored;
  }

  template <class T>
  __device__ __forceinline__ void store(T* to) const {
    narrowed<T>().store(to);
  }

  __device__ __forceinline__ void add(const Vector& other, Real scale = 1) {
    JAX_DCN_UNROLL
    for (int i = 0; i < Count; ++i) values[i] += scale * other.values[i];
  }

  __device__ __forceinline__ void multiply(const Vector& other) {
    JAX_DCN_UNROLL
    for (int i = 0; i < Count; ++i) values[i] *= other.values[i];
  }

  __device__ __forceinline__ Real dot(const Vector& other, Real sum = 0) const {
    JAX_DCN_UNROLL
    for (int i = 0; i < Count; ++i) sum += values[i] * other.values[i];
    return sum;
  }

  __device__ __forceinline__ void add_atomically(Real* to, Real scale = 1) const {
    static_assert(Count == 1 || Count == 2 || Count == 4);
    const auto at = [&](int i) { return scale * values[i]; };
#if __CUDA_ARCH__ >= 900
    if constexpr (Count > 1 && kHasVectorAtomics<Real>) {
      if constexpr (Count == 2) atomicAdd(reinterpret_cast<float2*>(to), float2{at(0), at(1)});
      if constexpr (Count == 4)
        atomicAdd(reinterpret_cast<float4*>(to), float4{at(0), at(1), at(2), at(3)});
    } else
#endif
    {
      JAX_DCN_UNROLL
      for (int i = 0; i < Count; ++i) atomicAdd(to + i, at(i));
    }
  }
};

// The pixels around a sample. All loads are issued before the first is used, and a corner outside
// the image is never read: a clamped read times zero would leak NaN pixels.
template <class T, int Rank, int Count>
struct Corners {
  using Values = Vector<Wide<T>, Count>;
  using Weighted = Stencil<Rank, Wide<T>>;
  Stored<T, Count> pixels[1 << Rank] = {};

  // `first` is the wanted channels of the first pixel, and pixels lie `pitch` elements apart.
  __device__ __forceinline__ Corners(const Weighted& stencil, const T* first, uint32_t pitch) {
    JAX_DCN_UNROLL
    for (int corner = 0; corner < 1 << Rank; ++corner) {
      if (stencil.pixels[corner] < 0) continue;
      pixels[corner] = Stored<T, Count>::load(row_at(first, stencil.pixels[corner], pitch));
    }
  }

  __device__ __forceinline__ Values operator[](int corner) const {
    return Values::of(pixels[corner]);
  }

  __device__ __forceinline__ Values blend(const Weighted& stencil, Values sum = {}) const {
    JAX_DCN_UNROLL
    for (int corner = 0; corner < 1 << Rank; ++corner) {
      sum.add((*this)[corner], stencil.weights[corner]);
    }
    return sum;
  }
};

}  // namespace jax_dcn::cuda
