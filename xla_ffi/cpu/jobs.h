// Runs a backward pass as *jobs*. A job has one range of the rows and one range of the channels.
//
// One worker computes a job, so that its data stays in one core's cache. Spare workers only help to
// copy and clear its pixels. Where several jobs add to the same entries of a gradient, one adds to
// the gradient itself, and each of the others to a private array. The private arrays are added to
// the gradient at the end, in a fixed order, so gradients have the same bits in every run.
#pragma once

#include "cpu/backward.h"
#include "cpu/small_groups.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// The jobs' private arrays, and the arrays that they are added to at the end.
template <class T>
class Addends {
 public:
  // A private array for these `entries` of `array`. The caller must write all of it before
  // `add_up`.
  T* make(T* array, Range entries) {
    if (sums_.empty() || sums_.back().array != array) sums_.push_back({array, entries, {}});
    Sum& sum = sums_.back();
    const int64_t first = std::min(sum.entries.first, entries.first);
    sum.entries = {first, std::max(sum.entries.end(), entries.end()) - first};
    return sum.addends.emplace_back(entries, Scratch<T>(entries.count)).second.data();
  }

  void add_up(const Workers& workers) const {
    const int64_t parts = workers.count(), count = sums_.size();
    workers.run(parts * count, [&](int64_t task) {
      const Sum& sum = sums_[task % count];
      const Range own = sum.entries.part(task / count, parts);
      for (int64_t index = 0; index < own.pieces(kCachedEntries); ++index) {
        for (const auto& [entries, values] : sum.addends) {
          const Range some = own.piece(index, kCachedEntries).within(entries);
          for (int64_t i = some.first; i < some.end(); ++i) {
            sum.array[i] += values[i - entries.first];
          }
        }
      }
    });
  }

 private:
  static constexpr int64_t kCachedEntries = (32 << 10) / sizeof(T);

  struct Sum {
    T* array;
    Range entries;  // From the first that any addend has to the last.
    std::vector<std::pair<Range, Scratch<T>>> addends;
  };

  std::vector<Sum> sums_;
};

// For each channel range, the array to which it writes a field's gradient. Ranges within one offset
// group all write that group's entries, so each but the first gets a private array.
template <class T>
std::vector<T*> field_gradients(T* gradient, FieldShape shape, int64_t size, int64_t channel_ranges,
                                Addends<T>& addends) {
  std::vector<T*> places(channel_ranges, gradient);
  const int64_t in_group = ceil_div(channel_ranges, shape.groups);
  for (int64_t channel_range = 1; gradient && channel_range < channel_ranges; ++channel_range) {
    places[channel_range] = channel_range < in_group ? addends.make(gradient, {0, size})
                                                     : places[channel_range - in_group];
  }
  return places;
}

template <class T>
std::unique_ptr<SharedKernel<T>> shared_kernel(const Problem<T>& problem, const Plan& plan,
                                               const Workers& workers) {
  if (!problem.kernel) return nullptr;
  if (problem.op == Operator::kDepthwise) return std::make_unique<DepthwiseKernel<T>>(problem);
  if (auto small = small_groups<SharedKernel<T>, T>(problem, problem.kernel)) return small;
  return std::make_unique<TransposedKernel<T>>(
      problem, KernelMatrices<T>(problem, plan.channel_ranges), workers);
}

template <class T, int Rank>
void run_jobs(const Problem<T>& problem, const Plan& plan, const ReachFinder<T>& finder,
              const Workers& workers) {
  const int64_t jobs = plan.row_ranges * plan.channel_ranges, rows = problem.rows();
  workers.announce(plan);

  Addends<T> addends;
  std::vector<PlacedReach<T>> reaches;
  for (const Reach& reach : finder.reaches(problem, plan.row_ranges)) {
    T* const image = problem.x_gradient + reach.image * problem.image_size();
    const Range entries{reach.pixels.first * problem.channels,
                        reach.pixels.count * problem.channels};
    reaches.push_back(
        {reach, reach.is_private ? addends.make(image, entries) : image + entries.first});
  }
  const FieldShape offsets = problem.offsets_shape, mask = problem.mask_shape;
  const auto offsets_gradients =
      field_gradients(problem.offsets_gradient, offsets, rows * offsets.size() * Rank,
                      plan.channel_ranges, addends);
  const auto mask_gradients = field_gradients(problem.mask_gradient, mask, rows * mask.size(),
                                              plan.channel_ranges, addends);

  const auto kernel = shared_kernel<T>(problem, plan, workers);
  std::vector<T*> totals(plan.row_ranges, kernel ? kernel->totals() : nullptr);
  for (int64_t row_range = 1; problem.kernel_gradient && row_range < plan.row_ranges; ++row_range) {
    totals[row_range] = addends.make(totals[0], {0, kernel->size()});
  }

  const Workers team = workers.team(workers.count() / jobs);
  workers.run(jobs, [&](int64_t job) {
    const int64_t row_range = job / plan.channel_ranges, channel_range = job % plan.channel_ranges;
    const Range channels = Range{0, problem.channels}.part(channel_range, plan.channel_ranges);
    Problem<T> own = problem;
    own.offsets_gradient = offsets_gradients[channel_range],
    own.mask_gradient = mask_gradients[channel_range];
    const auto filter =
        kernel ? kernel->filter(channels, plan.tile_rows, totals[row_range]) : nullptr;
    Backward<T, Rank>(own, plan, Range{0, rows}.part(row_range, plan.row_ranges), channels,
                      filter.get())
        .run(reaches, team);
  });
  addends.add_up(workers);
  if (problem.kernel_gradient) kernel->write(problem.kernel_gradient, workers);
}

template <class T, int Rank>
void run_backward(const Problem<T>& problem, const Workers& workers) {
  const ReachFinder<T> finder(problem, workers);
  for (const PlannedPass<T>& pass : Planner<T>(problem, workers.count()).backward(finder)) {
    run_jobs<T, Rank>(pass.problem, pass.plan, finder, workers);
  }
}

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
