#include "common/module.h"

#include <pybind11/stl.h>

#include "cpu/handlers.h"

#define JAX_DCN_TARGET(name) \
  { #name, name, nullptr }

namespace {

namespace py = pybind11;
using namespace py::literals;
using jax_dcn::cpu::Rehearsal;

// Returns the plans of the calls that `run` makes. It must wait for them all.
py::list rehearse(int workers, const py::function& run) {
  const auto rehearsal = std::make_shared<Rehearsal>();
  rehearsal->workers = workers;
  jax_dcn::cpu::set_rehearsal(rehearsal);
  try {
    run();
  } catch (...) {
    jax_dcn::cpu::set_rehearsal(nullptr);
    throw;
  }
  jax_dcn::cpu::set_rehearsal(nullptr);
  const std::lock_guard<std::mutex> lock(rehearsal->mutex);
  py::list plans;
  for (const jax_dcn::cpu::Plan& plan : rehearsal->plans) {
    plans.append(
        py::dict("row_ranges"_a = plan.row_ranges, "channel_ranges"_a = plan.channel_ranges,
                 "line_ranges"_a = plan.line_ranges, "private_bytes"_a = plan.private_bytes,
                 "slab_images"_a = plan.slab_images, "tile_rows"_a = plan.tile_rows,
                 "groups_located_together"_a = plan.groups_located_together,
                 "reorders_rows"_a = plan.reorders_rows, "has_planes"_a = plan.has_planes));
  }
  return plans;
}

}  // namespace

PYBIND11_MODULE(JAX_DCN_MODULE, module) {
  jax_dcn::export_handlers(
      module, {JAX_DCN_TARGET(jax_dcn_cpu_forward_v1), JAX_DCN_TARGET(jax_dcn_cpu_backward_v1),
               JAX_DCN_TARGET(jax_dcn_cpu_pool_v1), JAX_DCN_TARGET(jax_dcn_cpu_cubic_v1)});
  module.attr("architectures") = jax_dcn::cpu::variants().front();
  module.attr("reads_bfloat16") = jax_dcn::cpu::reads_bfloat16();
  module.def("variants", jax_dcn::cpu::variants);
  module.def("use_variant", jax_dcn::cpu::use_variant);
  module.def("divide_small_calls", jax_dcn::cpu::divide_small_calls);
  module.def("rehearse", rehearse);
}
