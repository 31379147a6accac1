// The loops over a run of channels, for a block of located samples.
#pragma once

#include "cpu/samples.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// A run of channels for each row and tap.
template <class T>
struct Runs {
  T* data;
  int64_t row_stride, tap_stride;

  T* at(int64_t row, int64_t tap) const { return data + row * row_stride + tap * tap_stride; }
};

// Short runs get loops of a fixed `Length`, since the loop would cost as much as its body. A
// `Length` of 0 stands for any.
template <class T, int Rank, int Length>
struct ChannelLoops {
  static constexpr int kCorners = 1 << Rank;
  static constexpr int kWidest = Length && Length < kLanes<T> ? Length : kLanes<T>;
  using Block = Located<T, Rank>;

  struct Sample {
    int64_t origin;
    T weights[kCorners];

    JAX_DCN_INLINE Sample(const Block& block, int64_t index)
        : origin(block.cells[index] * block.width) {
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        weights[corner] = block.weights[corner * block.stride + index];
      }
    }

    template <int Lanes>
    JAX_DCN_INLINE Vector<T, Lanes> blend(const Block& block, const T* plane) const {
      auto sum = weights[0] * load<Lanes>(plane + origin);
      JAX_DCN_UNROLL
      for (int corner = 1; corner < kCorners; ++corner) {
        sum += weights[corner] * load<Lanes>(plane + block.corner_step[corner] + origin);
      }
      return sum;
    }
  };

  template <class Body>
  JAX_DCN_INLINE static void for_each_channel(int64_t length, const Body& body) {
    for_each_vector<kWidest>(Length ? Length : length, body);
  }

  template <class Body>
  JAX_DCN_INLINE static void for_each_sample(const Block& block, const Body& body) {
    for (int64_t row = 0, index = 0; row < block.rows; ++row) {
      for (int64_t tap = 0; tap < block.taps; ++tap, ++index) body(row, tap, index);
    }
  }

  static void sample(const Block block, const T* plane, int64_t length, const Runs<T> columns) {
    for_each_sample(block, [&](int64_t row, int64_t tap, int64_t index) JAX_DCN_INLINE_LAMBDA {
      const Sample sample(block, index);
      T* column = columns.at(row, tap);
      for_each_channel(length, [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
        store(column + c, sample.template blend<decltype(lanes)::value>(block, plane + c));
      });
    });
  }

  // Sums over the taps, after multiplying by a depthwise kernel if `scales` has one.
  static void sum(const Block block, const T* plane, int64_t length, const Runs<const T> scales,
                  const Runs<T> sums) {
    for (int64_t row = 0; row < block.rows; ++row) {
      for_each_channel(length, [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
        constexpr int kCount = decltype(lanes)::value;
        Vector<T, kCount> total = {};
        for (int64_t tap = 0; tap < block.taps; ++tap) {
          const Sample sample(block, row * block.taps + tap);
          const auto value = sample.template blend<kCount>(block, plane + c);
          total += scales.data ? value * load<kCount>(scales.at(0, tap) + c) : value;
        }
        store(sums.at(row, 0) + c, total);
      });
    }
  }

  // Sets or adds to `dots`, and writes the columns too unless they are null.
  static void dot(const Block block, const T* plane, int64_t length, const Runs<const T> cotangent,
                  const Runs<T> columns, T* dots, bool add) {
    for_each_sample(block, [&](int64_t row, int64_t tap, int64_t index) JAX_DCN_INLINE_LAMBDA {
      const Sample sample(block, index);
      Vector<T, kWidest> wide[kCorners] = {};
      T narrow[kCorners] = {}, sums[kCorners];
      for_each_channel(length, [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
        constexpr int kCount = decltype(lanes)::value;
        const auto incoming = load<kCount>(cotangent.at(row, tap) + c);
        JAX_DCN_UNROLL
        for (int corner = 0; corner < kCorners; ++corner) {
          const auto pixel = load<kCount>(plane + c + block.corner_step[corner] + sample.origin);
          if constexpr (kCount == kWidest) {
            wide[corner] += pixel * incoming;
          } else {
            narrow[corner] += fold<1, T>(pixel * incoming);
          }
        }
        if (columns.data) {
          store(columns.at(row, tap) + c, sample.template blend<kCount>(block, plane + c));
        }
      });
      T* to = dots + index * kCorners;
      if (!add && (Length || length % kWidest == 0)) return sum_each<kCorners>(wide, to);
      sum_each<kCorners>(wide, sums);
      JAX_DCN_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        to[corner] = (add ? to[corner] : 0) + sums[corner] + narrow[corner];
      }
    });
  }

  static void scatter(const Block block, T* plane, int64_t length, const Runs<const T> cotangent) {
    for_each_sample(block, [&](int64_t row, int64_t tap, int64_t index) JAX_DCN_INLINE_LAMBDA {
      const Sample sample(block, index);
      for_each_channel(length, [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
        constexpr int kCount = decltype(lanes)::value;
        const auto incoming = load<kCount>(cotangent.at(row, tap) + c);
        JAX_DCN_UNROLL
        for (int corner = 0; corner < kCorners; ++corner) {
          T* pixel = plane + c + block.corner_step[corner] + sample.origin;
          store(pixel, load<kCount>(pixel) + sample.weights[corner] * incoming);
        }
      });
    });
  }
};

template <class T, int Rank>
struct ChannelFunctions {
  using Any = ChannelLoops<T, Rank, 0>;
  decltype(&Any::sample) sample;
  decltype(&Any::sum) sum;
  decltype(&Any::dot) dot;
  decltype(&Any::scatter) scatter;

  template <int Length = (sizeof(T) == 4 ? 32 : 0)>
  static ChannelFunctions for_length(int64_t length) {
    if constexpr (Length > 0) {
      if (length != Length) return for_length<(Length > 4 ? Length / 2 : 0)>(length);
    }
    using Loops = ChannelLoops<T, Rank, Length>;
    return {Loops::sample, Loops::sum, Loops::dot, Loops::scatter};
  }
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
