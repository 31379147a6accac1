#include "cpu/workers.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <memory>
#include <thread>

#include "cpu/rehearsal.h"
#include "xla/ffi/api/ffi.h"

namespace jax_dcn::cpu {
namespace {

// The last task of a loop usually ends sooner than a sleeping thread would wake.
constexpr std::chrono::microseconds kSpinTime(300);
// Waking a thread takes microseconds, so each worker wakes only a few others.
constexpr int kWokenByEach = 4;

using Call = void (*)(const void*, Turn&);

// Takes the tasks before `end` in order.
struct LoneTurn final : Turn {
  LoneTurn(int64_t first, int64_t end) : end(end) { task = first; }

  bool advance() override { return ++task < end; }

  const int64_t end;
};

// Shared, because a helper may start long after the loop has ended. It then finds no task to claim.
class Loop : public std::enable_shared_from_this<Loop> {
 public:
  Loop(xla::ffi::ThreadPool& pool, int workers, int64_t tasks, const void* work, Call call)
      : pool_(pool), tasks_(tasks), work_(work), call_(call), stretches_(workers) {}

  void join(int worker) {
    SharedTurn turn(*this, worker);
    if (!turn.advance()) return;
    // Only now, because the pool's handle is valid only while some task is unfinished.
    wake_helpers(worker);
    try {
      call_(work_, turn);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(mutex_);
      failure_ = std::current_exception();
      while (turn.advance()) continue;  // The other tasks are given up.
    }
    if ((done_ += turn.taken) == tasks_) {
      const std::lock_guard<std::mutex> lock(mutex_);
      all_done_.notify_one();
    }
  }

  void wait() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (done_ < tasks_ && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    std::unique_lock<std::mutex> lock(mutex_);
    all_done_.wait(lock, [&] { return done_ == tasks_; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct alignas(64) Stretch {
    std::atomic<int64_t> claimed{0};
  };

  struct SharedTurn final : Turn {
    SharedTurn(Loop& loop, int worker) : loop(loop), worker(worker) {}

    bool advance() override {
      for (const int64_t workers = loop.stretches_.size(); emptied < workers; ++emptied) {
        const int64_t stretch = (worker + emptied) % workers;
        const int64_t first = loop.tasks_ * stretch / workers;
        const int64_t end = loop.tasks_ * (stretch + 1) / workers;
        std::atomic<int64_t>& claimed = loop.stretches_[stretch].claimed;
        // Reading first spares the cache line of an empty stretch.
        if (first + claimed < end && (task = first + claimed++) < end) return ++taken;
      }
      return false;
    }

    Loop& loop;
    const int worker;
    int64_t emptied = 0, taken = 0;
  };

  void wake_helpers(int worker) {
    const int first = kWokenByEach * worker + 1;
    const int end = std::min<int>(first + kWokenByEach, stretches_.size());
    try {
      for (int helper = first; helper < end; ++helper) {
        auto help = [loop = shared_from_this(), helper] { loop->join(helper); };
#ifdef __SANITIZE_THREAD__
        std::thread(help).detach();  // ThreadSanitizer cannot see how XLA's pool hands work over.
#else
        pool_.Schedule(std::move(help));
#endif
      }
    } catch (const std::bad_alloc&) {
      // The workers that are running will take the other tasks.
    }
  }

  xla::ffi::ThreadPool& pool_;
  const int64_t tasks_;
  const void* const work_;
  const Call call_;
  std::vector<Stretch> stretches_;
  std::atomic<int64_t> done_{0};
  std::mutex mutex_;
  std::condition_variable all_done_;
  std::exception_ptr failure_;
};

}  // namespace

Workers::Workers(xla::ffi::ThreadPool& pool, int64_t most, Rehearsal* rehearsal)
    : pool_(pool), rehearsal_(rehearsal) {
  const int64_t threads = rehearsal && rehearsal->workers ? rehearsal->workers : pool.num_threads();
  count_ = std::max<int64_t>(1, std::min(most, threads));
}

void Workers::announce(const Plan& plan) const {
  if (!rehearsal_) return;
  const std::lock_guard<std::mutex> lock(rehearsal_->mutex);
  rehearsal_->plans.push_back(plan);
}

// The caller is often a pool thread itself. It claims tasks too, and waits only for those that are
// already running, so a busy pool cannot deadlock it.
void Workers::dispatch(int64_t tasks, const void* work, Call call) const {
  const int workers = std::min<int64_t>(count_, tasks);
  if (workers > 1 && !rehearsal_) {
    const auto loop = std::make_shared<Loop>(pool_, workers, tasks, work, call);
    loop->join(0);
    return loop->wait();
  }
  for (int worker = 0; worker < workers; ++worker) {
    LoneTurn turn(tasks * worker / workers, tasks * (worker + 1) / workers);
    call(work, turn);
  }
}

}  // namespace jax_dcn::cpu
