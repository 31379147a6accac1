// The forward pass, and its JVP. A task samples a tile of the rows, and multiplies them by the
// kernel while they are in its cache.
//
// The JVP has up to two terms: the kernel times the samples' tangent, which reads x's tangent with
// the plain weights and x with the moved ones; and the kernel's tangent times the samples.
#pragma once

#include "cpu/pass.h"
#include "cpu/small_groups.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

template <class T, int Rank>
class Forward : Pass<T, Rank> {
  using Base = Pass<T, Rank>;
  using Base::kCorners, Base::layout_, Base::plan_, Base::problem_, Base::order_, Base::x_;
  using S = Stored<T>;

 public:
  Forward(const Problem<T>& problem, const Workers& workers)
      : Base(problem, Planner<T>(problem, workers.count()).forward(), {0, problem.rows()},
             {0, problem.channels}),
        workers_(workers),
        x_tangent_(problem, plan_, problem.x_tangent, this->channels_) {
    workers.announce(plan_);
    if (problem.moves_samples()) add_term(problem.kernel, true);
    if (problem.kernel_tangent) add_term(problem.kernel_tangent, false);
    if (terms_.empty()) add_term(problem.kernel, false);
  }

  void run() {
    this->for_each_slab([&](Range images, Range rows) {
      const Range pixels{0, images.count * problem_.grid.pixels};
      x_.open(images.first, pixels, workers_);
      x_tangent_.open(images.first, pixels, workers_);
      const auto run_tile = [&](int64_t tile, WorkerMemory& memory) {
        const Range own = rows.piece(tile, plan_.tile_rows);
        sample(memory, images, own);
        if (problem_.op == Operator::kConv) multiply(memory, images, own);
      };
      const auto make = [&] { return WorkerMemory(*this); };
      workers_.run(rows.pieces(plan_.tile_rows), make, run_tile);
    });
  }

 private:
  using Loops = ChannelLoops<T, kCorners, 0, false>;

  struct Term {
    const S* kernel;
    bool moved;
    decltype(&Loops::sample) sample;
    decltype(&Loops::sum) sum;
    std::unique_ptr<ForwardFilter<T>> product;
  };

  struct WorkerMemory {
    explicit WorkerMemory(const Forward& pass)
        : samples(pass.problem_, pass.plan_),
          columns(pass.terms_[0].product ? pass.terms_.size() * pass.columns_size() : 0),
          sums(pass.plan_.tile_rows, pass.problem_.features, pass.plan_.reorders_rows) {}

    Samples<T, Rank> samples;
    Scratch<S> columns;
    Sums<T> sums;
  };

  void add_term(const S* kernel, bool moved) {
    const auto make = [&](auto loops) {
      Term term{kernel, moved, loops.sample, loops.sum, {}};
      term.product = small_groups<ForwardFilter<T>, T>(problem_, kernel);
      if (!term.product && problem_.op == Operator::kConv) {
        term.product = std::make_unique<ForwardProduct<T>>(problem_, kernel, workers_);
      }
      return term;
    };
    if constexpr (kPerWord == 1) {
      if (moved && problem_.x_tangent && problem_.moves_weights()) {
        return terms_.push_back(loops_for<T, 2 * kCorners>(plan_, layout_.run, make));
      }
    }
    terms_.push_back(loops_for<T, kCorners>(problem_.grid, plan_, layout_.run, make));
  }

  // The two sets lie one after the other, so a `Located` that starts at the first has both.
  Located<T> corners(const Term& term, Samples<T, Rank>& samples, int64_t group) const {
    if (!term.moved) return samples.in(x_, group, Set::kPlain);
    Located<T> located{};
    if (problem_.moves_weights()) located = samples.in(x_, group, Set::kMoved);
    return problem_.x_tangent ? samples.in(x_tangent_, group, Set::kPlain) : located;
  }

  int64_t columns_size() const { return plan_.tile_rows * layout_.row_stride; }

  S* columns(const Term& term, const WorkerMemory& memory) const {
    return &memory.columns[(&term - terms_.data()) * columns_size()];
  }

  void sample(WorkerMemory& memory, Range images, Range rows) {
    const int64_t channels = problem_.channels;
    const auto on_located = [&](int64_t row, int64_t group) {
      for (const Term& term : terms_) {
        const bool keeps_taps =
            !term.kernel && (problem_.op == Operator::kSample || problem_.grid.taps == 1);
        const auto samples_of = [&](int64_t channel) {
          return term.product ? layout_.runs(columns(term, memory), row - rows.first, channel)
                              : layout_.runs(problem_.result, row, channel);
        };
        if constexpr (kPerWord == 1) {
          if (problem_.width() == 1 && !term.moved && (term.product || keeps_taps)) {
            memory.samples.blend_scalars(memory.samples.in(x_, group, Set::kPlain),
                                         samples_of(group));
            continue;
          }
        }
        const Located<T> located = corners(term, memory.samples, group);
        this->for_each_run(group, [&](Range run, int64_t channel) {
          if (term.product || keeps_taps) {
            term.sample(located, run, samples_of(channel));
          } else {
            const Runs<S> sums{problem_.result + row * channels + channel, channels, 0};
            term.sum(located, run, layout_.runs(term.kernel, 0, channel), sums,
                     &term != &terms_[0]);
          }
        });
      }
    };
    this->locate_each(memory.samples, images, rows, on_located);
  }

  void multiply(const WorkerMemory& memory, Range images, Range rows) {
    Lookahead lookahead;
    this->foresee(images, rows, nullptr, lookahead);
    const auto compute = [&](T* sums, int64_t stride) {
      for (const Term& term : terms_) {
        term.product->apply(columns(term, memory), layout_.row_stride, rows.count, sums, stride,
                            &term != &terms_[0], lookahead);
      }
    };
    const int64_t features = problem_.features;
    const Sums<T>& sums = memory.sums;
    if (!plan_.reorders_rows) {
      return sums.into(problem_.result + rows.first * features, features, rows.count, compute);
    }
    compute(sums.data(), sums.stride());
    order_.for_each_segment(rows, [&](int64_t row, Range positions) {
      narrow<T>(problem_.result + positions.first * features, features,
                sums.data() + (row - rows.first) * sums.stride(), sums.stride(), positions.count,
                features);
    });
  }

  const Workers& workers_;
  Pixels<const S> x_tangent_;
  std::vector<Term> terms_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
