// Asks Linux for huge pages for a call's results, while the call runs.
//
// XLA gives a large result fresh memory, and a page fault for every 4 KiB of it can take longer
// than the sampling. All of a result is written, so larger pages waste nothing. The request is
// withdrawn afterwards, because the allocator may reuse the addresses for anything.
#pragma once

#include <sys/mman.h>

#include <fstream>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jax_dcn::cpu {

class HugePages {
 public:
  explicit HugePages(const xla::ffi::RemainingRets& results) : results_(results) { advise(true); }
  HugePages(const HugePages&) = delete;
  ~HugePages() { advise(false); }

 private:
  // Linux has no advice that restores the default. "No huge pages" is the default only on a system
  // that grants them on request alone, and on any other a request is needless or futile.
  static bool are_granted_on_request() {
    std::string modes;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
    return modes.find("[madvise]") != std::string::npos;
  }

  void advise([[maybe_unused]] bool wanted) const {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kPage = 2 << 20;
    static const bool asks = are_granted_on_request();
    for (size_t index = 0; asks && index < results_.size(); ++index) {
      auto result = *results_.get<xla::ffi::AnyBuffer>(index);
      const auto start = reinterpret_cast<uintptr_t>(result->untyped_data());
      const uintptr_t first = (start + kPage - 1) & -kPage;
      const uintptr_t end = (start + result->size_bytes()) & -kPage;
      if (first + kPage >= end) continue;
      madvise(reinterpret_cast<void*>(first), end - first,
              wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    }
#endif
  }

  const xla::ffi::RemainingRets& results_;
};

}  // namespace jax_dcn::cpu
