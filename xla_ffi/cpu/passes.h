// The forward and backward passes: how their work is cut into tasks.
//
// Images are taken a *slab* at a time, and copied into planes. A forward task samples a few rows
// (output positions) and multiplies them by the kernel while they are in its cache.
//
// The backward pass takes a slab's rows a *chunk* at a time, in two steps. First, tasks that own
// rows work out their columns, the columns' cotangent, and the offset and mask gradients. Then
// tasks that own channels of x's gradient, or a panel of the kernel's, go through the chunk in
// order. No sum is shared between tasks, so gradients have the same bits in every run.
#pragma once

#include <optional>
#include <vector>

#include "cpu/filter.h"

namespace jax_dcn::cpu::JAX_DCN_VARIANT {

// For each worker.
constexpr int64_t kSlabBytes = 2 << 20, kChunkBytes = 1 << 20, kTaskBytes = 256 << 10;
// Fewer rows would not pay for a pass over a large kernel, or over its gradient.
constexpr int64_t kFewestTaskRows = 96, kFewestChunkRows = 192;

template <class T, int Rank>
class Pass {
 protected:
  Pass(const Problem<T>& problem, const Workers& workers)
      : problem_(problem),
        workers_(workers),
        layout_(problem),
        loops_(ChannelFunctions<T, Rank>::for_length(layout_.run)),
        width_(problem.channels / problem.groups),
        row_bytes_(layout_.row_stride * sizeof(T)) {
    const int64_t image_bytes = PlaneLayout(problem.geometry).cells * problem.channels * sizeof(T);
    const int64_t most = std::max<int64_t>(1, workers.count() * kSlabBytes / image_bytes);
    slab_images_ = ceil_div(problem.images, ceil_div(problem.images, most));
    samples_.reserve(workers.count());
    for (int worker = 0; worker < workers.count(); ++worker) samples_.emplace_back(problem);
  }

  // Calls `body(images, rows)`.
  template <class Body>
  void for_each_slab(const Body& body) const {
    const Range all{0, problem_.images};
    const int64_t positions = problem_.geometry.positions;
    for (int64_t index = 0; index < all.pieces(slab_images_); ++index) {
      const Range images = all.piece(index, slab_images_);
      body(images, Range{images.first * positions, images.count * positions});
    }
  }

  int64_t slab_rows() const { return slab_images_ * problem_.geometry.positions; }

  // Cuts `rows` into tasks of at most `most` rows, as many for each worker.
  int64_t task_rows(int64_t rows, int64_t most) const {
    most = std::min(most, std::max(kFewestTaskRows, kTaskBytes / row_bytes_));
    const int64_t tasks = round_up(ceil_div(rows, most), workers_.count());
    return std::min(most, round_up(ceil_div(rows, tasks), kBlockRows));
  }

  // Calls `body(located, plane, row, channel)` for each run of each block of `rows`, and then
  // `after(block, group)`.
  template <class Body, class After>
  void for_each_run(int worker, const Planes<T>& planes, Range images, Range rows, const Body& body,
                    const After& after) {
    samples_[worker].for_each_block(rows, {0, problem_.groups}, images.first,
                                    [&](Range block, int64_t group, const auto& located) {
                                      for (int64_t c = 0; c < width_; c += layout_.run) {
                                        body(located, planes.group(group) + c, block.first,
                                             group * width_ + c);
                                      }
                                      after(block, group);
                                    });
  }

  const Problem<T>& problem_;
  const Workers& workers_;
  const ColumnLayout layout_;
  const ChannelFunctions<T, Rank> loops_;
  const int64_t width_, row_bytes_;
  int64_t slab_images_;
  std::vector<Samples<T, Rank>> samples_;
};

template <class T, int Rank>
class Forward : Pass<T, Rank> {
  using Base = Pass<T, Rank>;
  using Base::layout_, Base::loops_, Base::problem_, Base::workers_;

 public:
  Forward(const Problem<T>& problem, const Workers& workers)
      : Base(problem, workers), planes_(problem, this->slab_images_) {
    int64_t most = this->slab_rows();
    if (problem.op == Operator::kConv) {
      most = std::max<int64_t>(1, problem.workspace_bytes / workers.count() / this->row_bytes_);
      product_.emplace(problem, workers);
    }
    task_rows_ = this->task_rows(this->slab_rows(), most);
    if (product_) columns_ = Buffer<T>(workers.count() * task_rows_ * layout_.row_stride);
  }

  void run() {
    this->for_each_slab([&](Range images, Range rows) {
      planes_.fill(problem_.x, images, workers_);
      workers_.run(rows.pieces(task_rows_), [&](int64_t task, int worker) {
        compute(worker, images, rows.piece(task, task_rows_));
      });
    });
  }

 private:
  void compute(int worker, Range images, Range rows) {
    const int64_t channels = problem_.channels, stride = layout_.row_stride;
    T* columns = product_ ? &columns_[worker * task_rows_ * stride] : nullptr;
    const auto sample = [&](const auto& located, const T* plane, int64_t row, int64_t channel) {
      if (product_) {
        loops_.sample(located, plane, layout_.run,
                      layout_.runs(columns, row - rows.first, channel));
      } else if (problem_.op == Operator::kSample) {
        loops_.sample(located, plane, layout_.run, layout_.runs(problem_.result, row, channel));
      } else {
        loops_.sum(located, plane, layout_.run, layout_.runs(problem_.kernel, 0, channel),
                   {problem_.result + row * channels + channel, channels, 0});
      }
    };
    this->for_each_run(worker, planes_, images, rows, sample, [](Range, int64_t) {});
    if (!product_) return;
    T* result = problem_.result + rows.first * problem_.features;
    product_->apply(columns, stride, rows.count, result, after(images, rows));
  }

  // What this worker's next task will probably read.
  Lookahead after(Range images, Range rows) const {
    const int64_t positions = problem_.geometry.positions;
    const int64_t first = rows.first + workers_.count() * task_rows_;
    const int64_t count = std::min(task_rows_, images.end() * positions - first);
    const int64_t samples = problem_.groups * problem_.geometry.taps;
    Lookahead lookahead;
    if (count <= 0) return lookahead;
    planes_.foresee({first - images.first * positions, count}, lookahead);
    if (problem_.mask) lookahead.add(problem_.mask + first * samples, count * samples);
    lookahead.add(problem_.offsets + first * samples * Rank, count * samples * Rank);
    return lookahead;
  }

  Planes<T> planes_;
  std::optional<ForwardProduct<T>> product_;
  int64_t task_rows_;
  Buffer<T> columns_;
};

template <class T, int Rank>
class Backward : Pass<T, Rank> {
  using Base = Pass<T, Rank>;
  using Base::layout_, Base::loops_, Base::problem_, Base::samples_, Base::width_, Base::workers_;

 public:
  Backward(const Problem<T>& problem, const Workers& workers)
      : Base(problem, workers),
        dots_(problem.offsets_gradient || problem.mask_gradient),
        reads_x_(dots_ || problem.kernel_gradient),
        planes_(problem, reads_x_ ? this->slab_images_ : 0),
        gradient_planes_(problem, problem.x_gradient ? this->slab_images_ : 0),
        chunk_rows_(this->slab_rows()) {
    if (!problem.kernel) return;
    const int64_t wanted = std::max(kFewestChunkRows, kChunkBytes / this->row_bytes_);
    const int64_t allowed = std::max<int64_t>(1, problem.workspace_bytes / 2 / this->row_bytes_);
    const int64_t most = std::min(workers.count() * wanted, allowed);
    chunk_rows_ = ceil_div(chunk_rows_, ceil_div(chunk_rows_, most));
    const bool pulls = dots_ || problem.x_gradient;
    if (pulls) pulled_ = Buffer<T>(chunk_rows_ * layout_.row_stride);
    if (problem.kernel_gradient) columns_ = Buffer<T>(chunk_rows_ * layout_.row_stride);
    if (problem.op == Operator::kDepthwise) {
      filter_ = std::make_unique<BackwardDepthwise<T>>(problem);
    } else {
      filter_ = std::make_unique<BackwardProduct<T>>(problem, chunk_rows_, pulls, workers);
    }
  }

  void run() {
    this->for_each_slab([&](Range images, Range rows) {
      if (reads_x_) planes_.fill(problem_.x, images, workers_);
      if (problem_.x_gradient) gradient_planes_.fill(nullptr, images, workers_);
      for (int64_t index = 0; index < rows.pieces(chunk_rows_); ++index) {
        run_chunk(images, rows.piece(index, chunk_rows_));
      }
      if (problem_.x_gradient) gradient_planes_.drain(problem_.x_gradient, images, workers_);
    });
    if (problem_.kernel_gradient) filter_->finish(workers_);
  }

 private:
  struct Chunk {
    Range images, rows;
    const T *cotangent, *pulled;  // Of the result and of the columns, from the chunk's first row.
  };

  void run_chunk(Range images, Range rows) {
    const int64_t stride = filter_ ? problem_.features : layout_.row_stride;
    const T* cotangent = problem_.cotangent + rows.first * stride;
    const Chunk chunk{images, rows, cotangent, filter_ ? pulled_.data() : cotangent};

    const int64_t task_rows = this->task_rows(rows.count, rows.count);
    const int64_t row_tasks = filter_ || dots_ ? rows.pieces(task_rows) : 0;
    const auto row_task = [&](int64_t task, int worker) {
      by_rows(worker, chunk, rows.piece(task, task_rows));
    };

    // The scatter is cut by images, then by groups, then by channels: the first keep the most to
    // one task's cache. Slices of channels are whole cache lines, so no two tasks write to one.
    const int64_t positions = problem_.geometry.positions, first_image = rows.first / positions;
    const Range all_images{first_image, (rows.end() - 1) / positions - first_image + 1};
    const Range all_groups{0, problem_.groups}, all_channels{0, width_};
    const int64_t wanted = workers_.count();
    const int64_t image_size =
        ceil_div(all_images.count, std::min(wanted, ceil_div(rows.count, positions)));
    const int64_t by_image = all_images.pieces(image_size);
    const int64_t group_size = ceil_div(all_groups.count, ceil_div(wanted, by_image));
    const int64_t by_group = all_groups.pieces(group_size);
    const int64_t slice =
        round_up(ceil_div(width_, ceil_div(wanted, by_image * by_group)), kCacheLine / sizeof(T));
    const int64_t scatter_tasks =
        problem_.x_gradient ? by_image * by_group * all_channels.pieces(slice) : 0;
    const auto scatter_task = [&](int64_t task, int worker) {
      const Range own = all_images.piece(task % by_image, image_size);
      const int64_t first = std::max(rows.first, own.first * positions);
      const int64_t end = std::min(rows.end(), own.end() * positions);
      scatter(worker, chunk, {first, end - first},
              all_groups.piece(task / by_image % by_group, group_size),
              all_channels.piece(task / by_image / by_group, slice));
    };

    // Without a filter the scatter needs nothing of the first step, so they share one loop.
    if (filter_) workers_.run(row_tasks, row_task);
    const int64_t other_tasks = !filter_ ? row_tasks : columns_.data() ? filter_->tasks() : 0;
    workers_.run(scatter_tasks + other_tasks, [&](int64_t task, int worker) {
      if (task < scatter_tasks) return scatter_task(task, worker);
      if (!filter_) return row_task(task - scatter_tasks, worker);
      filter_->accumulate(task - scatter_tasks, worker, cotangent, columns_.data(), rows.count);
    });
  }

  void by_rows(int worker, const Chunk& chunk, Range rows) {
    const int64_t first = chunk.rows.first;
    if (filter_) filter_->pull(chunk.cotangent, {rows.first - first, rows.count}, pulled_.data());
    if (!reads_x_) return;
    const auto read = [&](const auto& located, const T* plane, int64_t row, int64_t channel) {
      const Runs<T> columns = layout_.runs(columns_.data(), row - first, channel);
      if (!dots_) return loops_.sample(located, plane, layout_.run, columns);
      loops_.dot(located, plane, layout_.run, layout_.runs(chunk.pulled, row - first, channel),
                 columns, samples_[worker].dots(), channel % width_ > 0);
    };
    this->for_each_run(worker, planes_, chunk.images, rows, read, [&](Range block, int64_t group) {
      if (dots_) samples_[worker].write_gradients(block, group);
    });
  }

  void scatter(int worker, const Chunk& chunk, Range rows, Range groups, Range channels) {
    samples_[worker].for_each_block(
        rows, groups, chunk.images.first, [&](Range block, int64_t group, const auto& located) {
          for (int64_t c = channels.first, length; c < channels.end(); c += length) {
            length = std::min(channels.end() - c, layout_.run - c % layout_.run);
            ChannelFunctions<T, Rank>::for_length(length).scatter(
                located, gradient_planes_.group(group) + c, length,
                layout_.runs(chunk.pulled, block.first - chunk.rows.first, group * width_ + c));
          }
        });
  }

  const bool dots_, reads_x_;
  Planes<T> planes_, gradient_planes_;
  int64_t chunk_rows_;
  Buffer<T> pulled_, columns_;
  std::unique_ptr<BackwardFilter<T>> filter_;
};

}  // namespace jax_dcn::cpu::JAX_DCN_VARIANT
