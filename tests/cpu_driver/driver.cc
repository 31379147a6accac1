// Runs the CPU kernels with no XLA, for processors that only an emulator offers, and writes every
// result to standard output.

#include <cstdio>
#include <random>
#include <vector>

#include "cpu/problem.h"

namespace xla::ffi {
class ThreadPool {};
}  // namespace xla::ffi

namespace jax_dcn::cpu {

namespace JAX_DCN_VARIANT {
extern const Kernels kKernels;
}

Workers::Workers(xla::ffi::ThreadPool& pool, int64_t most, Rehearsal*)
    : pool_(pool), rehearsal_(nullptr), count_(most) {}

void Workers::announce(const Plan&) const {}

void Workers::dispatch(int64_t tasks, const void* work, void (*call)(const void*, Turn&)) const {
  struct OneTask final : Turn {
    bool advance() override { return false; }
  } turn;
  for (; turn.task < tasks; ++turn.task) call(work, turn);
}

}  // namespace jax_dcn::cpu

int main() {
  using namespace jax_dcn::cpu;
  std::minstd_rand random;
  xla::ffi::ThreadPool pool;
  const Workers workers(pool, 2);
  const jax_dcn::Axis rows{6, 3, 1, 1, 1, jax_dcn::Border::kZeros};
  const jax_dcn::Axis columns{7, 3, 1, 1, 1, jax_dcn::Border::kWrap};
  const jax_dcn::Grid grid{2, 1, {rows, columns}, {{{6, 7}, 0, 9}}, false, false, 42, 9, 42};
  for (Operator op : {Operator::kConv, Operator::kAggregate}) {
    for (int channels : {2, 6, 8, 16, 46}) {
      const int features = op == Operator::kConv ? 21 : channels;
      std::vector<std::vector<float>> arrays;
      const auto array = [&](int size) {
        for (float& value : arrays.emplace_back(size)) value = int(random() % 512) / 128.f - 2;
        return arrays.back().data();
      };
      ProblemOf<float> p{grid, op, 1, channels, 2, features, 1, 1 << 20, {2, 9}, {2, 9}};
      p.x = array(42 * channels), p.x_gradient = array(42 * channels);
      p.offsets = array(42 * 36), p.offsets_gradient = array(42 * 36);
      p.mask = array(42 * 18), p.mask_gradient = array(42 * 18);
      if (op == Operator::kConv) {
        p.kernel = array(9 * channels * features);
        p.kernel_gradient = array(9 * channels * features);
      }
      p.result = array(42 * features);
      JAX_DCN_VARIANT::kKernels.solve_float(p, workers);
      p.cotangent = array(42 * features);
      JAX_DCN_VARIANT::kKernels.solve_float(p, workers);

      // Six boxes of 2 x 3 bins, pooled adaptively, and then pulled back.
      jax_dcn::Bins<float> bins{};
      bins.rank = 2, bins.map_count = bins.stacked = 1, bins.images = 1;
      bins.rows = bins.image_rows = bins.bin_count = 6, bins.channels = channels;
      bins.bins[0] = 1, bins.bins[1] = 2, bins.bins[2] = 3;
      bins.maps[0] = {{1, 6, 7}, p.x, array(42 * channels)};
      float* boxes = array(24);
      for (int i = 0; i < 24; ++i) boxes[i] += i % 4 < 2 ? 1.003f : 5;
      bins.boxes = boxes, bins.boxes_gradient = array(24), bins.result = array(36 * channels);
      const auto pool_boxes = std::get<0>(JAX_DCN_VARIANT::kKernels.separable);
      pool_boxes(bins, workers);
      bins.cotangent = bins.result, bins.result = nullptr;
      pool_boxes(bins, workers);
      for (const auto& values : arrays) fwrite(values.data(), sizeof(float), values.size(), stdout);
    }
  }
}
