// The loops over a run of channels, for the samples that have been located.
#pragma once

#include "cpu/samples.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// `run` is the channels within their offset group. Short runs get loops of a fixed `Length`, since
// the loop would cost as much as its body. A `Length` of 0 stands for any.
template <class T, int Corners, int Length, bool InPlanes>
struct ChannelLoops {
  using S = Stored<T>;
  static constexpr int kWidest = Length && Length < kLanes<T> ? Length : kLanes<T>;

  template <class E>
  struct Sample {
    E* pixels[Corners];
    T weights[Corners];

    JAX_DCN_INLINE Sample(const Located<T>& located, int64_t index, int64_t channel) {
      JAX_DCN_UNROLL
      for (int corner = 0; corner < Corners; ++corner) {
        pixels[corner] = located.template pixel<E, InPlanes>(corner, index) + channel;
        // In a plane, the two corners of a line lie side by side. Saying so saves a register.
        if (InPlanes && Length && corner % 2) pixels[corner] = pixels[corner - 1] + Length;
        weights[corner] = located.weights[corner * located.stride + index];
      }
    }

    template <int Lanes>
    JAX_DCN_INLINE Vector<T, Lanes> blend(int64_t c) const {
      auto sum = weights[0] * load<Lanes>(pixels[0] + c);
      JAX_DCN_UNROLL
      for (int corner = 1; corner < Corners; ++corner) {
        sum += weights[corner] * load<Lanes>(pixels[corner] + c);
      }
      return sum;
    }
  };

  template <class Body>
  JAX_DCN_INLINE static void for_each_channel(Range run, const Body& body, int64_t first = 0) {
    for_each_vector<kWidest>(Length ? Length : run.count, body, first);
  }

  // Calls `body(index, at)`, where `at(runs)` is that sample's run.
  template <class Body>
  JAX_DCN_INLINE static void for_each_sample(const Located<T>& located, const Body& body) {
    const auto visit = [&](int64_t row, int64_t tap, int64_t index) JAX_DCN_INLINE_LAMBDA {
      body(index, [&](const auto& runs) JAX_DCN_INLINE_LAMBDA { return runs.at(row, tap); });
    };
    if (Length && Length <= 4 && located.taps == 1) {
      for (int64_t row = 0; row < located.rows; ++row) visit(row, 0, row);
      return;
    }
    for (int64_t row = 0, index = 0; row < located.rows; ++row) {
      for (int64_t tap = 0; tap < located.taps; ++tap, ++index) visit(row, tap, index);
    }
  }

  static void sample(const Located<T> located, const Range run, const Runs<S> columns) {
    for_each_sample(located, [&](int64_t index, const auto& at) JAX_DCN_INLINE_LAMBDA {
      const Sample<const S> sample(located, index, run.first);
      S* column = at(columns);
      for_each_channel(run, [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
        constexpr int kCount = decltype(lanes)::value;
        store<kCount>(column + c, sample.template blend<kCount>(c));
      });
    });
  }

  // Sets or adds to the sums over the taps, with a depthwise kernel if `scales` has one.
  static void sum(const Located<T> located, const Range run, const Runs<const S> scales,
                  const Runs<S> sums, bool add) {
    // Several vectors share the reading of a sample's corners and weights.
    constexpr int kTogether = Length ? (Length + kWidest - 1) / kWidest : Corners == 1 ? 8 : 4;
    const auto sum_vectors = [&](auto vectors, auto lanes, int64_t row,
                                 int64_t c) JAX_DCN_INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value, kCount = decltype(lanes)::value;
      Vector<T, kCount> totals[kVectors] = {};
      for (int64_t tap = 0; tap < located.taps; ++tap) {
        const Sample<const S> sample(located, row * located.taps + tap, run.first + c);
        JAX_DCN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const auto value = sample.template blend<kCount>(v * kCount);
          totals[v] +=
              scales.data ? value * load<kCount>(scales.at(0, tap) + c + v * kCount) : value;
        }
      }
      JAX_DCN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        S* to = sums.at(row, 0) + c + v * kCount;
        store<kCount>(to, add ? totals[v] + load<kCount>(to) : totals[v]);
      }
    };
    const int64_t length = Length ? Length : run.count;
    for (int64_t row = 0; row < located.rows; ++row) {
      int64_t first = 0;
      for (; first + kTogether * kWidest <= length; first += kTogether * kWidest) {
        sum_vectors(Constant<kTogether>{}, Constant<kWidest>{}, row, first);
      }
      if constexpr (Length == 0) {
        const auto rest = [&](auto lanes, int64_t c)
                              JAX_DCN_INLINE_LAMBDA { sum_vectors(Constant<1>{}, lanes, row, c); };
        for_each_vector<kWidest>(length, rest, first);
      }
    }
  }

  // Sets or adds to `dots`, and writes the columns too unless they are null.
  static void dot(const Located<T> located, const Range run, const Runs<const S> cotangent,
                  const Runs<S> columns, T* dots, bool add) {
    for_each_sample(located, [&](int64_t index, const auto& at) JAX_DCN_INLINE_LAMBDA {
      const Sample<const S> sample(located, index, run.first);
      Vector<T, kWidest> wide[Corners] = {};
      T narrow[Corners] = {}, sums[Corners];
      int64_t done = 0;
      if constexpr (Corners == 1) {  // A single sum would wait for each of its own additions.
        Vector<T, kWidest> parts[4] = {};
        for (; !columns.data && done + 4 * kWidest <= run.count; done += 4 * kWidest) {
          JAX_DCN_UNROLL
          for (int i = 0; i < 4; ++i) {
            const int64_t c = done + i * kWidest;
            parts[i] += load<kWidest>(sample.pixels[0] + c) * load<kWidest>(at(cotangent) + c);
          }
        }
        wide[0] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
      }
      const auto multiply = [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
        constexpr int kCount = decltype(lanes)::value;
        const auto incoming = load<kCount>(at(cotangent) + c);
        JAX_DCN_UNROLL
        for (int corner = 0; corner < Corners; ++corner) {
          const auto product = load<kCount>(sample.pixels[corner] + c) * incoming;
          if constexpr (Length == kWidest && kCount == kWidest) {
            wide[corner] = product;
          } else if constexpr (kCount == kWidest) {
            wide[corner] += product;
          } else {
            narrow[corner] += sum_halves<1, T>(product);
          }
        }
        if (columns.data) store<kCount>(at(columns) + c, sample.template blend<kCount>(c));
      };
      for_each_channel(run, multiply, done);
      T* to = dots + index * (Corners == 1 ? located.corners : Corners);
      if (!add && (Length || run.count % kWidest == 0)) return sum_each<Corners>(wide, to);
      sum_each<Corners>(wide, sums);
      JAX_DCN_UNROLL
      for (int corner = 0; corner < Corners; ++corner) {
        to[corner] = (add ? to[corner] : 0) + sums[corner] + narrow[corner];
      }
    });
  }

  // Corners may be one pixel, so each is stored before the next is loaded.
  static void scatter(const Located<T> located, const Range run, const Runs<const S> cotangent) {
    for_each_sample(located, [&](int64_t index, const auto& at) JAX_DCN_INLINE_LAMBDA {
      const Sample<T> sample(located, index, run.first);
      for_each_channel(run, [&](auto lanes, int64_t c) JAX_DCN_INLINE_LAMBDA {
        constexpr int kCount = decltype(lanes)::value;
        const auto incoming = load<kCount>(at(cotangent) + c);
        JAX_DCN_UNROLL
        for (int corner = 0; corner < Corners; ++corner) {
          T* pixel = sample.pixels[corner] + c;
          store<kCount>(pixel, load<kCount>(pixel) + sample.weights[corner] * incoming);
        }
      });
    });
  }
};

// Calls `pick(loops)` with the `ChannelLoops` for runs of `length`, and returns what it does.
template <class T, int Corners, int Length = (sizeof(T) == 4 ? 32 : 0), class Pick>
auto loops_for(const Plan& plan, int64_t length, const Pick& pick) {
  if constexpr (Length > 0) {
    constexpr int kNext = Length > 4 ? Length / 2 : Length == 4 ? 3 : Length == 3 ? 1 : 0;
    if (length != Length) return loops_for<T, Corners, kNext>(plan, length, pick);
  }
  return plan.has_planes ? pick(ChannelLoops<T, Corners, Length, true>{})
                         : pick(ChannelLoops<T, Corners, Length, false>{});
}

// The same, but a long run of a nearest sample leaves out all corners but the first, which are
// outside the image. Their `dots` keep their initial zeros.
template <class T, int Corners, class Pick>
auto loops_for(const Grid& grid, const Plan& plan, int64_t length, const Pick& pick) {
  if (grid.nearest && length > 32) return pick(ChannelLoops<T, 1, 0, false>{});
  return loops_for<T, Corners>(plan, length, pick);
}

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
