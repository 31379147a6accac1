// A parallel loop on XLA's thread pool.
#pragma once

#include <cstdint>

namespace xla::ffi {
class ThreadPool;
}

namespace jax_dcn::cpu {

class Workers {
 public:
  Workers(xla::ffi::ThreadPool& pool, int64_t most);

  int count() const { return count_; }

  // Calls `body(task, worker)` for each task, starting them in order, and returns when all are
  // done. No two run at once with the same `worker`, which is below `count()`. Must not throw.
  template <class Body>
  void run(int64_t tasks, const Body& body) const {
    dispatch(tasks, &body, [](const void* erased, int64_t task, int worker) {
      (*static_cast<const Body*>(erased))(task, worker);
    });
  }

 private:
  void dispatch(int64_t tasks, const void* body, void (*call)(const void*, int64_t, int)) const;

  xla::ffi::ThreadPool& pool_;
  int count_;
};

}  // namespace jax_dcn::cpu
