// For tests and benchmarks: calls are planned for any number of workers, but run on one thread,
// which records their plans. The benchmark's build also records when each task ends, from which
// benchmarks/replay.py simulates many cores.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "cpu/plan.h"

namespace jax_dcn::cpu {

class Rehearsal {
 public:
  // Lives as long as a call does. Rehearsed calls take turns, so that their events do not mix.
  class Call {
   public:
    Call() {
      ++running_calls_;
      if (!(rehearsal_ = current_)) return;
      rehearsal_->mutex_.lock();
      rehearsal_->record("call", 1);
    }
    ~Call() {
      if (rehearsal_) {
        rehearsal_->record("task");
        rehearsal_->record("end");
        rehearsal_->mutex_.unlock();
      }
      --running_calls_;
    }
    Rehearsal* rehearsal() const { return rehearsal_; }

   private:
    Rehearsal* rehearsal_;
  };

  // With 0 workers, calls are planned for the pool that they would have run on.
  explicit Rehearsal(int workers) : workers(workers) { current_ = this; }
  ~Rehearsal() { stop(); }

  void stop() {
    current_ = nullptr;
    while (running_calls_ > 0) std::this_thread::yield();
  }

  const int workers;
  std::vector<Plan> plans;

#ifdef JAX_DCN_SIMULATOR
  // What happened, the workers of a loop that began, and the time in seconds. A call and a loop
  // begin with their name, and end with "end". A task of the innermost loop ends with "task".
  std::vector<std::tuple<const char*, int, double>> events;

  void record(const char* what, int loop_workers = 0) {
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    events.emplace_back(what, loop_workers, std::chrono::duration<double>(now).count());
  }
#else
  void record(const char*, int = 0) {}
#endif

 private:
  static inline std::atomic<Rehearsal*> current_{nullptr};
  static inline std::atomic<int> running_calls_{0};
  std::mutex mutex_;
};

}  // namespace jax_dcn::cpu
