// For tests: calls are planned for any number of workers, but run on one thread, which records
// their plans.
#pragma once

#include <mutex>
#include <vector>

#include "cpu/plan.h"

namespace jax_dcn::cpu {

struct Rehearsal {
  int workers;  // With 0, calls are planned for the pool that they would have run on.
  std::vector<Plan> plans;
  std::mutex mutex;  // For `plans`, since XLA may run several calls at once.
};

}  // namespace jax_dcn::cpu
