// Checks a call's buffers, and runs it with the best kernels for this processor.

#include "cpu/handlers.h"

#include <atomic>
#include <numeric>

#include "common/call.h"
#include "cpu/problem.h"

namespace jax_dcn::cpu {

// clang-format off
namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
// clang-format on

namespace {

// Less work than this, in multiplications, is done before another thread would wake.
constexpr double kWorkPerThread = 2e6;
constexpr double kWorkPerColumnEntry = 32;

using Variant = std::pair<const char*, const Kernels*>;

const std::vector<Variant>& supported() {
  static const auto found = [] {
    std::vector<Variant> all;
#ifdef JAX_DCN_X86_VARIANTS
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
        all.emplace_back("AVX-512", &avx512::kKernels);
      }
      all.emplace_back("AVX2", &avx2::kKernels);
    }
#endif
#ifdef __aarch64__
    all.emplace_back("NEON", &baseline::kKernels);
#else
    all.emplace_back("baseline", &baseline::kKernels);
#endif
    return all;
  }();
  return found;
}

std::atomic<const Kernels*> chosen{supported().front().second};

template <class T>
void solve(const Call& call, bool backward, ffi::ThreadPool& pool,
           void (*solve_part)(const Problem<T>&, const Workers&)) {
  require(call.rows == call.images * call.geometry.positions,
          "offsets needs a row for each output position");
  Problem<T> problem{call.geometry, Operator::kConv, call.images, call.channels, call.groups};
  problem.workspace_bytes = call.attribute<int64_t>("workspace_bytes");

  const auto name = call.attribute<std::string_view>("operator");
  Shape kernel, result = {call.rows, call.channels};
  if (name == "conv") {
    kernel = call.shape("kernel", 3);
    kernel[0] = call.geometry.taps;
    problem.features = result[1] = kernel[2];
    problem.feature_groups = call.channels / kernel[1];
    require(call.channels % kernel[1] == 0 && problem.features % problem.feature_groups == 0,
            "kernel does not fit the channels of x");
    if (kernel[1] == 1 && problem.features == call.channels) problem.op = Operator::kDepthwise;
  } else {
    require(name == "sample" || name == "aggregate", "operator is unknown");
    require(!call.has("kernel") && !call.has("kernel_gradient"), "only conv has a kernel");
    problem.op = name == "sample" ? Operator::kSample : Operator::kAggregate;
    if (name == "sample") result = {call.rows, call.geometry.taps, call.channels};
  }

  const double entries = 1.0 * call.rows * call.geometry.taps * call.channels;
  const double products = kernel.empty() ? 0 : problem.features / problem.feature_groups;
  const double work = entries * (kWorkPerColumnEntry + products);
  const Workers workers(pool, static_cast<int64_t>(std::min(work / kWorkPerThread, 1e6)));

  for (int64_t part = 0; part < call.parts; ++part) {
    const auto find = [&](const char* name, const Shape& shape, bool required = false) -> T* {
      if (!required && !call.has(name)) return nullptr;
      const auto size =
          std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
      return call.data<T>(name, call.dtype("x"), shape) + part * size;
    };
    problem.x = find("x", call.x_shape());
    problem.offsets = find("offsets", call.offsets_shape());
    problem.mask = find("mask", call.mask_shape());
    problem.kernel = find("kernel", kernel);
    if (backward) {
      problem.cotangent = find("cotangent", result, true);
      problem.x_gradient = find("x_gradient", call.x_shape());
      problem.offsets_gradient = find("offsets_gradient", call.offsets_shape());
      problem.mask_gradient = find("mask_gradient", call.mask_shape());
      problem.kernel_gradient = find("kernel_gradient", kernel);
    } else {
      problem.result = find("result", result, true);
    }
    solve_part(problem, workers);
  }
}

template <bool Backward>
ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attributes) {
  return guarded([&] {
    const Call call(args, rets, attributes);
    const Kernels& kernels = *chosen;
    if (call.dtype("x") == ffi::F32) return solve(call, Backward, pool, kernels.solve_float);
    require(call.dtype("x") == ffi::F64, "x is not float32 or float64");
    solve(call, Backward, pool, kernels.solve_double);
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

void use_variant(size_t index) { chosen = supported().at(index).second; }

}  // namespace jax_dcn::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_dcn_cpu_forward_v1, jax_dcn::cpu::handle<false>,
                              jax_dcn::cpu::binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_dcn_cpu_backward_v1, jax_dcn::cpu::handle<true>,
                              jax_dcn::cpu::binding());
