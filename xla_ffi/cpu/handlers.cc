// Checks a call's buffers, and runs it with the best kernels for this processor.

#include "cpu/handlers.h"

#include <atomic>
#include <numeric>

#include "common/separable_calls.h"
#include "cpu/huge_pages.h"
#include "cpu/problem.h"
#include "cpu/widened.h"

namespace jax_dcn::cpu {

// clang-format off
namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
// clang-format on

namespace {

// Less work than this, in multiplications, is done before another thread would wake.
constexpr double kWorkPerThread = 2e6;
std::atomic<double> work_per_thread{kWorkPerThread};

std::mutex rehearsal_mutex;
std::shared_ptr<Rehearsal> current_rehearsal;

using Variant = std::pair<const char*, Kernels>;

const std::vector<Variant>& supported() {
  static const auto found = [] {
    std::vector<Variant> all;
#ifdef JAX_DCN_X86_VARIANTS
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
#ifdef JAX_DCN_BFLOAT_VARIANT
        if (__builtin_cpu_supports("avx512bf16")) {
          all.emplace_back("AVX-512 with BF16", avx512::kKernels);
          all.back().second.solve_bfloat = avx512_bf16::kKernels.solve_bfloat;
        }
#endif
        all.emplace_back("AVX-512", avx512::kKernels);
      }
      all.emplace_back("AVX2", avx2::kKernels);
    }
#endif
#ifdef __aarch64__
    all.emplace_back("NEON", baseline::kKernels);
#else
    all.emplace_back("baseline", baseline::kKernels);
#endif
    return all;
  }();
  return found;
}

std::atomic<const Kernels*> chosen{&supported().front().second};

// ThreadSanitizer cannot see that XLA starts a call only after those whose results it reads. It
// does see this counter, which orders calls that do not overlap.
void show_order_of_calls() {
#ifdef __SANITIZE_THREAD__
  static std::atomic<int64_t> counter;
  ++counter;
#endif
}

// Calls `body` with as many workers as the work is worth.
template <class Body>
void with_workers(double work, ffi::ThreadPool& pool, const Body& body) {
  std::unique_lock<std::mutex> lock(rehearsal_mutex);
  const std::shared_ptr<Rehearsal> rehearsal = current_rehearsal;
  lock.unlock();
  show_order_of_calls();
  body(Workers(pool, static_cast<int64_t>(std::min(work / work_per_thread, 1e6)), rehearsal.get()));
  show_order_of_calls();
}

// A field has all groups and taps, or one that the others share.
FieldShape field_shape(const Buffers& buffers, const char* name, size_t rank) {
  if (!buffers.has(name)) return {1, 1};
  const Shape shape = buffers.shape(name, rank);
  return {shape[1] == 1 ? 1 : buffers.groups, shape[2] == 1 ? 1 : buffers.grid.taps};
}

template <class T, class S, class SolvePart>
void solve(const Buffers& buffers, bool backward, ffi::ThreadPool& pool, SolvePart solve_part) {
  const Grid& grid = buffers.grid;
  const int64_t rows = buffers.rows, channels = buffers.channels;
  require(rows == buffers.images * grid.positions, "offsets needs a row for each output position");
  ProblemOf<T, S> problem{grid, Operator::kConv, buffers.images, channels, buffers.groups, 0, 1};
  problem.workspace_bytes = buffers.attribute<int64_t>("workspace_bytes");
  problem.offsets_shape = field_shape(buffers, "offsets", 4);
  problem.mask_shape = field_shape(buffers, "mask", 3);
  const Shape offsets = {rows, problem.offsets_shape.groups, problem.offsets_shape.taps, grid.rank};
  const Shape mask = {rows, problem.mask_shape.groups, problem.mask_shape.taps};

  const auto name = buffers.attribute<std::string_view>("operator");
  Shape kernel, result = {rows, channels};
  if (name == "conv") {
    kernel = buffers.shape("kernel", 3);
    kernel[0] = grid.taps;
    problem.features = result[1] = kernel[2];
    problem.feature_groups = channels / kernel[1];
    require(channels % kernel[1] == 0 && problem.features % problem.feature_groups == 0,
            "kernel does not fit the channels of x");
    if (kernel[1] == 1 && problem.features == channels) problem.op = Operator::kDepthwise;
  } else {
    require(name == "sample" || name == "aggregate", "operator is unknown");
    for (const char* unwanted : {"kernel", "kernel_gradient", "kernel_tangent"}) {
      require(!buffers.has(unwanted), "only conv has a kernel");
    }
    problem.op = name == "sample" ? Operator::kSample : Operator::kAggregate;
    if (name == "sample") result = {rows, grid.taps, channels};
  }

  const int32_t* origins = buffers.origins();
  for (int64_t part = 0; part < buffers.parts; ++part) {
    const auto find = [&](auto*& pointer, const char* name, const Shape& shape,
                          bool required = false) {
      using Element = std::decay_t<decltype(*pointer)>;
      if (!required && !buffers.has(name)) return;
      const auto dtype = std::is_same_v<Element, S> ? buffers.dtype("x") : ffi::F32;
      const auto size =
          std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
      pointer = buffers.data<Element>(name, dtype, shape) + part * size;
    };
    for (int axis = 0; origins && axis < grid.rank; ++axis) {
      const Axis& whole = grid.axes[axis];
      problem.grid.axes[axis].pad_low =
          whole.pad_low - whole.origin(origins[part * grid.rank + axis]);
    }
    find(problem.x, "x", buffers.x_shape);
    find(problem.offsets, "offsets", offsets);
    find(problem.offsets_tangent, "offsets_tangent", offsets);
    find(problem.mask, "mask", mask);
    find(problem.kernel, "kernel", kernel);
    if (backward) {
      find(problem.cotangent, "cotangent", result, true);
      find(problem.x_gradient, "x_gradient", buffers.x_shape);
      find(problem.offsets_gradient, "offsets_gradient", offsets);
      find(problem.mask_gradient, "mask_gradient", mask);
      find(problem.kernel_gradient, "kernel_gradient", kernel);
    } else {
      find(problem.x_tangent, "x_tangent", buffers.x_shape);
      find(problem.mask_tangent, "mask_tangent", mask);
      find(problem.kernel_tangent, "kernel_tangent", kernel);
      find(problem.result, "result", result, true);
    }
    with_workers(problem.work(), pool, [&](const Workers& all) { solve_part(problem, all); });
  }
}

constexpr Vocabulary kForward = {
    "operator workspace_bytes",
    "x offsets origin mask kernel x_tangent offsets_tangent mask_tangent kernel_tangent", "result"};
constexpr Vocabulary kBackward = {"operator workspace_bytes",
                                  "x offsets origin mask kernel offsets_tangent cotangent",
                                  "x_gradient offsets_gradient mask_gradient kernel_gradient"};

template <bool Backward>
ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attributes) {
  return guarded([&] {
    const Buffers buffers(args, rets, attributes, Backward ? kBackward : kForward);
    const HugePages huge_pages(rets);
    const Kernels& kernels = *chosen;
    const ffi::DataType dtype = buffers.dtype("x");
    if (dtype == ffi::F32) return solve<float, float>(buffers, Backward, pool, kernels.solve_float);
    if (dtype == ffi::F64) {
      return solve<double, double>(buffers, Backward, pool, kernels.solve_double);
    }
    require(dtype == ffi::BF16, "x is not bfloat16, float32 or float64");
    solve<float, Bfloat>(buffers, Backward, pool, [&](const auto& problem, const Workers& workers) {
      if (kernels.solve_bfloat && suits_words(problem))
        return kernels.solve_bfloat(problem, workers);
      solve_widened(problem, workers, kernels.solve_float);
    });
  });
}

template <class Problem>
void run_separable(const Problem& problem, ffi::ThreadPool& pool) {
  // A footprint's size may depend on the data, so this is only a guess.
  const double entries = 1.0 * problem.rows * problem.bin_count * (problem.channels + 16);
  const double work = entries * kWorkPerColumnEntry * (1 << problem.rank);
  const auto run = std::get<Run<Problem>>(chosen.load()->separable);
  with_workers(work, pool, [&](const Workers& workers) {
    clear_slopes(problem, [](auto* gradient, int64_t count) { std::fill_n(gradient, count, 0); });
    run(problem, workers);
  });
}

template <class SeparableCall>
ffi::Error handle_separable(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                            ffi::Dictionary attributes) {
  return guarded([&] {
    const SeparableCall call(args, rets, attributes);
    const HugePages huge_pages(rets);
    if (call.dtype("x") == ffi::F32) return run_separable(call.template problem<float>(), pool);
    require(call.dtype("x") == ffi::F64, "x is not float32 or float64");
    run_separable(call.template problem<double>(), pool);
  });
}

auto binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace

std::vector<std::string> variants() {
  std::vector<std::string> names;
  for (const Variant& variant : supported()) names.emplace_back(variant.first);
  return names;
}

bool reads_bfloat16() { return supported().front().second.solve_bfloat != nullptr; }

void use_variant(size_t index) { chosen = &supported().at(index).second; }

void divide_small_calls(bool divides) { work_per_thread = divides ? 1 : kWorkPerThread; }

void set_rehearsal(std::shared_ptr<Rehearsal> rehearsal) {
  const std::lock_guard<std::mutex> lock(rehearsal_mutex);
  current_rehearsal = std::move(rehearsal);
}

}  // namespace jax_dcn::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_dcn_cpu_forward_v1, jax_dcn::cpu::handle<false>,
                              jax_dcn::cpu::binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_dcn_cpu_backward_v1, jax_dcn::cpu::handle<true>,
                              jax_dcn::cpu::binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_dcn_cpu_pool_v1,
                              jax_dcn::cpu::handle_separable<jax_dcn::PoolCall>,
                              jax_dcn::cpu::binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_dcn_cpu_cubic_v1,
                              jax_dcn::cpu::handle_separable<jax_dcn::CubicCall>,
                              jax_dcn::cpu::binding());
