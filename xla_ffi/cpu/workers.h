// A parallel loop on XLA's thread pool.
#pragma once

#include <cstdint>

#include "cpu/plan.h"

namespace xla::ffi {
class ThreadPool;
}

namespace jax_dcn::cpu {

struct Rehearsal;

// One worker's way through the tasks of a loop.
struct Turn {
  int64_t task = 0;
  // Moves on to another task, if one is left.
  virtual bool advance() = 0;
};

class Workers {
 public:
  Workers(xla::ffi::ThreadPool& pool, int64_t most, Rehearsal* rehearsal = nullptr);

  int count() const { return count_; }
  // For loops within a task of this one's.
  Workers team(int count) const { return Workers(pool_, count, rehearsal_); }
  // Shows the plan to a rehearsal, if this is one.
  void announce(const Plan& plan) const;

  // Calls `body(task)` for each task, and returns when all are done. Each worker goes through a
  // stretch of consecutive tasks, which read much the same memory, and then helps with the others'.
  // If any task throws, so does this.
  template <class Body>
  void run(int64_t tasks, const Body& body) const {
    run(
        tasks, [] { return 0; }, [&](int64_t task, int) { body(task); });
  }

  // The same with `body(task, memory)`, where each worker has its own `memory = make()`.
  template <class Make, class Body>
  void run(int64_t tasks, const Make& make, const Body& body) const {
    const auto work = [&](Turn& turn) {
      auto memory = make();
      do {
        body(turn.task, memory);
      } while (turn.advance());
    };
    dispatch(tasks, &work,
             [](const void* erased, Turn& turn) { (*static_cast<decltype(&work)>(erased))(turn); });
  }

 private:
  void dispatch(int64_t tasks, const void* work, void (*call)(const void*, Turn&)) const;

  xla::ffi::ThreadPool& pool_;
  Rehearsal* rehearsal_;
  int count_;
};

}  // namespace jax_dcn::cpu
