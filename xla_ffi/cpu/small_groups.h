// The products for feature groups of 2, 4 or 8 channels and as many features, as ResNeXt has.
//
// As matrices they would leave most lanes idle. Here a vector holds several whole groups. Channel c
// meets the features c ^ 0, c ^ 1, ... of its group in turn, so each *swap* k is a depthwise
// product and a fixed exchange of lanes.
#pragma once

#include "cpu/backward_filter.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

template <int Swap, class V, size_t... Lanes>
JAX_DCN_INLINE V swapped(V vector, std::index_sequence<Lanes...>) {
  return V{vector[Lanes ^ Swap]...};
}

// `Size` is the channels of a group. Weights and totals are (vectors of channels, taps, swaps,
// lanes).
template <class T, int Size>
class SmallGroups final : public ForwardFilter<T>, public SharedKernel<T> {
  using S = Stored<T>;
  static constexpr int kCount = kLanes<T>;

 public:
  SmallGroups(const Problem<T>& problem, const S* kernel)
      : SharedKernel<T>(problem, problem.kernel_size()),
        problem_(problem),
        taps_(problem.grid.taps),
        weights_(problem.kernel_size()) {
    for_each_weight([&](int64_t own, int64_t index) { weights_[own] = load<1>(kernel + index); });
  }

  void apply(const S* columns, int64_t stride, int64_t rows, T* sums, int64_t sums_stride, bool add,
             Lookahead& lookahead) const override {
    const int64_t channels = problem_.channels, taps = taps_;
    for (int64_t c = 0; c < channels; c += kCount) {
      const T* const weights = &weights_[start(c, 0)];
      for (int64_t row = 0; row < rows; ++row) {
        lookahead.advance(kPrefetchedLines);
        Vector<T> products[Size] = {};
        for (int64_t tap = 0; tap < taps; ++tap) {
          const auto values = load<kCount>(columns + row * stride + tap * channels + c);
          JAX_DCN_UNROLL
          for (int k = 0; k < Size; ++k) products[k] += values * vector_at(weights, tap * Size + k);
        }
        T* const to = sums + row * sums_stride + c;
        Vector<T> sum = add ? load<kCount>(to) : Vector<T>{};
        for_each_swap([&](int k, auto swap) JAX_DCN_INLINE_LAMBDA { sum += swap(products[k]); });
        store<kCount>(to, sum);
      }
    }
  }

  std::unique_ptr<BackwardFilter<T>> filter(Range channel_range, int64_t,
                                            T* totals) const override {
    return std::make_unique<Job>(*this, channel_range, totals);
  }

  void write(T* gradient, const Workers&) const override {
    for_each_weight([&](int64_t own, int64_t index) { gradient[index] = this->totals()[own]; });
  }

 private:
  // For each row of a vector of channels: about what the next tile is the first to read.
  static constexpr int64_t kPrefetchedLines = 2;

  class Job final : public BackwardFilter<T> {
   public:
    Job(const SmallGroups& kernel, Range channel_range, T* totals)
        : kernel_(kernel),
          channel_range_(channel_range),
          stride_(ColumnLayout(kernel.problem_, channel_range).row_stride),
          totals_(totals) {
      if (totals)
        std::fill(totals + kernel.start(channel_range.first, 0),
                  totals + kernel.start(channel_range.end(), 0), 0);
    }

    void pull(const S* cotangent, int64_t rows, S* pulled, Lookahead& lookahead) override {
      const int64_t taps = kernel_.taps_, width = channel_range_.count;
      for (int64_t c = 0; c < width; c += kCount) {
        const T* const weights = &kernel_.weights_[kernel_.start(channel_range_.first + c, 0)];
        for (int64_t row = 0; row < rows; ++row) {
          lookahead.advance(kPrefetchedLines);
          Vector<T> incoming[Size];
          swap_all(cotangent, row, c, incoming);
          S* const to = pulled + row * stride_ + c;
          for (int64_t tap = 0; tap < taps; ++tap) {
            Vector<T> sum = incoming[0] * vector_at(weights, tap * Size);
            JAX_DCN_UNROLL
            for (int k = 1; k < Size; ++k) sum += incoming[k] * vector_at(weights, tap * Size + k);
            store<kCount>(to + tap * width, sum);
          }
        }
      }
    }

    void accumulate(const S* cotangent, const S* columns, int64_t rows,
                    Lookahead& lookahead) override {
      Vector<T> incoming[kCachedRows][Size];
      for (int64_t c = 0; c < channel_range_.count; c += kCount) {
        for (int64_t first = 0; first < rows; first += kCachedRows) {
          const int64_t count = std::min(kCachedRows, rows - first);
          for (int64_t row = 0; row < count; ++row)
            swap_all(cotangent, first + row, c, incoming[row]);
          for (int64_t tap = 0; tap < kernel_.taps_; ++tap) {
            lookahead.advance(kPrefetchedLines * count / kernel_.taps_);
            const S* const from = columns + first * stride_ + tap * channel_range_.count + c;
            Vector<T> sums[Size] = {};
            for (int64_t row = 0; row < count; ++row) {
              const auto values = load<kCount>(from + row * stride_);
              JAX_DCN_UNROLL
              for (int k = 0; k < Size; ++k) sums[k] += values * incoming[row][k];
            }
            T* const to = totals_ + kernel_.start(channel_range_.first + c, tap);
            JAX_DCN_UNROLL
            for (int k = 0; k < Size; ++k)
              store<kCount>(to + k * kCount, vector_at(to, k) + sums[k]);
          }
        }
      }
    }

   private:
    static constexpr int64_t kCachedRows = 32;

    JAX_DCN_INLINE void swap_all(const S* cotangent, int64_t row, int64_t c, Vector<T>* to) const {
      const auto own =
          load<kCount>(cotangent + row * kernel_.problem_.features + channel_range_.first + c);
      for_each_swap([&](int k, auto swap) JAX_DCN_INLINE_LAMBDA { to[k] = swap(own); });
    }

    const SmallGroups& kernel_;
    const Range channel_range_;
    const int64_t stride_;
    T* const totals_;
  };

  // Calls `body(k, swap)`, where `swap(vector)` exchanges each lane c with lane c ^ k.
  template <int K = 0, class Body>
  JAX_DCN_INLINE static void for_each_swap(const Body& body) {
    body(K, [](Vector<T> vector) JAX_DCN_INLINE_LAMBDA {
      return swapped<K>(vector, std::make_index_sequence<kCount>());
    });
    if constexpr (K + 1 < Size) for_each_swap<K + 1>(body);
  }

  JAX_DCN_INLINE static Vector<T> vector_at(const T* vectors, int64_t index) {
    return load<kCount>(vectors + index * kCount);
  }

  // Of a tap's weights for the vector that starts at `channel`.
  int64_t start(int64_t channel, int64_t tap) const {
    return (channel * taps_ + tap * kCount) * Size;
  }

  // Calls `body(index in our layout, index in the kernel)`.
  template <class Body>
  void for_each_weight(const Body& body) const {
    for (int64_t first = 0, own = 0; first < problem_.channels; first += kCount) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        for (int k = 0; k < Size; ++k) {
          for (int64_t c = first; c < first + kCount; ++c) {
            body(own++, (tap * Size + c % Size) * problem_.features + (c ^ k));
          }
        }
      }
    }
  }

  const Problem<T>& problem_;
  const int64_t taps_;
  Scratch<T> weights_;
};

// As a `Base`, or null if the problem's groups are not small.
template <class Base, class T, int Size = std::min(kLargestSmallGroup, kLanes<T>)>
std::unique_ptr<Base> small_groups(const Problem<T>& problem, const Stored<T>* kernel) {
  if (!has_small_groups(problem)) return nullptr;
  if constexpr (Size > 2) {
    if (problem.channels / problem.feature_groups < Size) {
      return small_groups<Base, T, Size / 2>(problem, kernel);
    }
  }
  return std::make_unique<SmallGroups<T, Size>>(problem, kernel);
}

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
