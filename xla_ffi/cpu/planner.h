// Makes the `Plan` of a pass of linear or nearest sampling: how its rows and channels are divided
// among the workers, and how its workspace is spent. The sizes of vectors and of a product's blocks
// are chosen where they are used, and separable.h divides its own passes.
#pragma once

#include "cpu/filter.h"
#include "cpu/reach.h"
#include "cpu/row_order.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

template <class T>
struct PlannedPass {
  Problem<T> problem;
  Plan plan;
};

template <class T>
class Planner {
 public:
  Planner(const Problem<T>& problem, int64_t workers) : problem_(problem), workers_(workers) {}

  Plan forward() const {
    Plan plan = with_layout({}, workers_, problem_.workspace_bytes);
    const int64_t rows = plan.slab_images * problem_.grid.positions;
    int64_t most = cached_rows(plan);
    if (problem_.op == Operator::kConv) {
      const int64_t terms = problem_.moves_samples() && problem_.kernel_tangent ? 2 : 1;
      most = std::min(most, rows_in(plan, problem_.workspace_bytes / 2 / workers_ / terms));
    }
    plan.tile_rows = even_tile(rows, round_up(ceil_div(rows, most), workers_), most);
    return plan;
  }

  // One pass, or else two. If samples are scattered over a large image, every job needs a private
  // copy of that image's gradient, so few jobs fit in the memory. The gradients of the offsets and
  // the mask need no such copies, and then get a pass of their own on all workers.
  std::vector<PlannedPass<T>> backward(const ReachFinder<T>& finder) const {
    const Plan plan = quickest(finder);
    const bool can_split = problem_.x_gradient && problem_.has_dots() && !problem_.kernel;
    if (!can_split || 2 * plan.row_ranges * plan.channel_ranges > workers_)
      return {{problem_, plan}};
    Problem<T> fields = problem_, image = problem_;
    fields.x_gradient = image.offsets_gradient = image.mask_gradient = nullptr;
    return {{fields, Planner(fields, workers_).quickest(finder)},
            {image, Planner(image, workers_).quickest(finder)}};
  }

 private:
  // The sizes that one worker's slab of images and tile of columns aim at, to stay in its caches.
  static constexpr int64_t kSlabBytes = 2 << 20, kTileBytes = 256 << 10;
  // Copying x into planes (see planes.h) pays if samples read each pixel at least so many times.
  static constexpr int64_t kReadsForPlanes = 7;
  // Every tile reads the whole kernel, which fewer rows than these would not pay for.
  static constexpr int64_t kFewestTileRows = 96;
  // Three costs, in the units of `Problem::work`: clearing an entry of a private sum and adding it
  // to the gradient; reading an entry of the cotangent once more; and the extra for an entry of the
  // columns when a job reads only some of a pixel's channels.
  static constexpr double kWorkPerPrivateEntry = 40, kWorkPerRereadEntry = 16,
                          kWorkPerDividedEntry = 4;

  // Takes the division into jobs that should be quickest, among those that fit the memory.
  Plan quickest(const ReachFinder<T>& finder) const {
    Plan best;
    double least = 2 * problem_.work();
    for (int64_t channel_ranges = 1; channel_ranges <= workers_; ++channel_ranges) {
      if (!can_divide_channels(channel_ranges)) continue;
      const double work = 2 * problem_.work() + repeated_work(channel_ranges);
      for (int64_t row_ranges = std::min(workers_ / channel_ranges, problem_.rows());
           row_ranges > 0 && work / (row_ranges * channel_ranges) < least;
           row_ranges -= ceil_div(row_ranges, 8)) {
        Plan plan{row_ranges, channel_ranges};
        const int64_t entries = private_entries(plan, finder);
        plan.private_bytes = entries * sizeof(T);
        const double each = (work + kWorkPerPrivateEntry * entries) / (row_ranges * channel_ranges);
        if (each < least && plan.private_bytes <= private_room()) best = plan, least = each;
      }
    }
    const int64_t workspace = problem_.workspace_bytes / (best.row_ranges * best.channel_ranges);
    Plan plan = with_layout(best, 1, workspace);
    const int64_t rows = std::min(ceil_div(problem_.rows(), plan.row_ranges),
                                  plan.slab_images * problem_.grid.positions);
    plan.tile_rows = rows;
    if (!problem_.kernel) return plan;
    // A tile stays in the cache, unless the kernel is larger anyway.
    const int64_t kernel_bytes = problem_.kernel_size() / plan.channel_ranges * sizeof(Stored<T>);
    const int64_t most = std::min(std::max(cached_rows(plan), rows_in(plan, kernel_bytes)),
                                  rows_in(plan, workspace / 2));
    plan.tile_rows = even_tile(rows, ceil_div(rows, most), most);
    return plan;
  }

  int64_t rows_in(const Plan& plan, int64_t bytes) const {
    const ColumnLayout layout(problem_, {0, problem_.channels / plan.channel_ranges});
    return std::max<int64_t>(1, bytes / (layout.row_stride * sizeof(Stored<T>)));
  }

  int64_t cached_rows(const Plan& plan) const {
    return std::max(kFewestTileRows, rows_in(plan, kTileBytes)) / kBlockRows * kBlockRows;
  }

  static int64_t even_tile(int64_t rows, int64_t tiles, int64_t most) {
    return std::min(most, round_up(ceil_div(rows, tiles), kBlockRows));
  }

  // Completes a plan with the order of the rows, the layout of the pixels and the images of a slab,
  // for `workers` that share one slab and one `workspace`.
  Plan with_layout(Plan plan, int64_t workers, int64_t workspace) const {
    const int64_t channels = problem_.channels / plan.channel_ranges;
    int64_t image_bytes = problem_.grid.pixels * channels * sizeof(T);
    plan.reorders_rows = RowOrder::pays(problem_);
    const int64_t entries = channels / problem_.width() * Planes(problem_, 1).size;
    plan.has_planes = planes_pay(channels) &&
                      entries <= std::min<int64_t>(kMaxIndex - 1, workspace / 2 / sizeof(T));
    if (plan.has_planes) image_bytes = entries * sizeof(T);
    if (groups_go_together(channels)) {
      const int64_t groups = channels / problem_.width();
      plan.groups_located_together =
          std::clamp<int64_t>(2 * kLocatedSamples / problem_.grid.taps, 1, groups);
      while (groups % plan.groups_located_together) --plan.groups_located_together;
    }
    int64_t most = problem_.images;
    if (plan.has_planes || problem_.x_gradient) {
      const int64_t room = std::min(workers * kSlabBytes, workspace / 4);
      most = std::max<int64_t>(1, room / image_bytes);
    }
    plan.slab_images = ceil_div(problem_.images, ceil_div(problem_.images, most));
    return plan;
  }

  // Planes pay for narrow offset groups whose pixels are each read many times.
  bool planes_pay(int64_t channels) const {
    const Grid& grid = problem_.grid;
    const double corners = 1.0 * grid.positions * grid.taps * (1 << grid.rank);
    return !folds(grid) && ColumnLayout(problem_, {0, channels}).run == problem_.width() &&
           problem_.width() * int64_t{sizeof(T)} < 4 * kCacheLine &&
           corners >= kReadsForPlanes * (Planes(problem_, 1).size / problem_.width());
  }

  // Narrow offset groups are located together if the columns order their taps as the offsets do.
  // The offsets are then read in place, and each cache line of a pixel is fetched once.
  bool groups_go_together(int64_t channels) const {
    const ColumnLayout layout(problem_, {0, channels});
    const int64_t taps = problem_.grid.taps, samples = problem_.groups * taps;
    const bool has_mask = problem_.mask || problem_.mask_tangent || problem_.mask_gradient;
    return problem_.op == Operator::kConv && layout.run_stride == taps * problem_.width() &&
           layout.tap_stride == problem_.width() && problem_.width() * sizeof(T) <= kCacheLine &&
           problem_.offsets_shape.size() == samples &&
           (!has_mask || problem_.mask_shape.size() == samples);
  }

  // A channel range has whole groups or lies within one, for offset groups and feature groups
  // alike. Neighbouring ranges must share few cache lines, and no word of bfloat16 or vector of
  // small groups.
  bool can_divide_channels(int64_t channel_ranges) const {
    const auto nests = [&](int64_t groups) {
      return channel_ranges % groups == 0 || groups % channel_ranges == 0;
    };
    const int64_t channels = problem_.channels / channel_ranges, bytes = channels * sizeof(T);
    const int64_t unit = has_small_groups(problem_) ? kLanes<T> : 2;
    return channel_ranges == 1 ||
           (problem_.channels % channel_ranges == 0 && channels % unit == 0 &&
            nests(problem_.groups) && nests(problem_.feature_groups) &&
            (bytes % kCacheLine == 0 || bytes >= 4 * kCacheLine));
  }

  // The work that dividing the channels adds. Every range within an offset group locates that
  // group's samples, and every range within a feature group reads that group's cotangent.
  double repeated_work(int64_t channel_ranges) const {
    if (channel_ranges == 1) return 0;
    const double rows = problem_.rows(), samples = rows * problem_.grid.taps;
    const int64_t rereads = ceil_div(channel_ranges, problem_.feature_groups) - 1;
    return 2 * samples * std::max<int64_t>(0, channel_ranges - problem_.groups) *
               problem_.locating_work() +
           rows * problem_.features * rereads * kWorkPerRereadEntry +
           samples * problem_.channels * kWorkPerDividedEntry;
  }

  int64_t private_entries(const Plan& plan, const ReachFinder<T>& finder) const {
    int64_t entries = problem_.kernel_gradient ? (plan.row_ranges - 1) * problem_.kernel_size() : 0;
    for (const Reach& reach : finder.reaches(problem_, plan.row_ranges)) {
      if (reach.is_private) entries += reach.pixels.count * problem_.channels;
    }
    const auto field = [&](const T* gradient, FieldShape shape) {
      return gradient ? (ceil_div(plan.channel_ranges, shape.groups) - 1) * shape.size() : 0;
    };
    return entries + problem_.rows() * (field(problem_.offsets_gradient, problem_.offsets_shape) *
                                            problem_.grid.rank +
                                        field(problem_.mask_gradient, problem_.mask_shape));
  }

  // The memory bound is the workspace plus twice the operands. Private sums may take half of that.
  int64_t private_room() const {
    const int64_t row = problem_.offsets_shape.size() * problem_.grid.rank + problem_.result_row();
    const int64_t entries =
        problem_.images * problem_.image_size() + problem_.kernel_size() + problem_.rows() * row;
    return problem_.workspace_bytes / 2 + entries * sizeof(T);
  }

  const Problem<T>& problem_;
  const int64_t workers_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
