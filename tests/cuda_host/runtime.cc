// Runs a launch warp by warp. Each lane is a fibre, so that it can wait for the others at a
// shuffle.

#include <ucontext.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "cuda_runtime.h"

thread_local dim3 threadIdx, blockIdx, gridDim;

namespace cuda_host {
namespace {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 256 << 10;
constexpr uintptr_t kSectorBytes = 32;
std::atomic<unsigned> order_seed{0};
std::atomic<bool> counting{false};
std::atomic<uint64_t> atomic_bytes{0}, atomic_sector_bytes{0};
std::mutex loading;
std::multiset<const void*> loaded;  // A kernel stands here once for each query.

// Much cheaper than swapcontext, which makes a system call. The sanitizers must not see the jump.
using Context = void* [5];
#define UNSEEN __attribute__((noinline, no_sanitize("address", "undefined")))
UNSEEN void jump(Context to) { __builtin_longjmp(to, 1); }
UNSEEN void switch_to(Context from, Context to, const ucontext_t* fresh = nullptr) {
  if (__builtin_setjmp(from)) return;
  if (fresh) setcontext(fresh);
  jump(to);
}

struct Lane {
  std::unique_ptr<char[]> stack;
  Context context;
  bool waiting;
  unsigned mask;
  int source, kind;
  std::vector<uintptr_t> sectors;  // Of its atomics since it last waited.
  double sent, received;
};

struct Warp {
  Lane lanes[kLanes];
  Context scheduler;
  const std::function<void()>* kernel;
};
thread_local Warp warp;

Lane& this_lane() { return warp.lanes[threadIdx.x % kLanes]; }

void lane_main() {
  for (;;) {
    (*warp.kernel)();
    this_lane().waiting = false;
    switch_to(this_lane().context, warp.scheduler);
  }
}

void resume(Lane& lane) {
  if (lane.stack) return switch_to(warp.scheduler, lane.context);
  lane.stack.reset(new char[kStackBytes]);
  ucontext_t fresh;
  getcontext(&fresh);
  fresh.uc_stack.ss_sp = lane.stack.get();
  fresh.uc_stack.ss_size = kStackBytes;
  fresh.uc_link = nullptr;
  makecontext(&fresh, lane_main, 0);
  switch_to(warp.scheduler, lane.context, &fresh);
}

// The lanes' n-th atomics are one instruction, as long as no lane skips a corner.
void count_sectors() {
  for (size_t n = 0;; ++n) {
    std::set<uintptr_t> touched;
    for (const Lane& lane : warp.lanes) {
      if (n < lane.sectors.size()) touched.insert(lane.sectors[n]);
    }
    if (touched.empty()) break;
    atomic_sector_bytes += touched.size() * kSectorBytes;
  }
  for (Lane& lane : warp.lanes) lane.sectors.clear();
}

cudaError_t run_warp(unsigned first_thread, const std::vector<unsigned>& lane_order) {
  for (;;) {
    int waiting = 0;
    for (unsigned lane : lane_order) {
      threadIdx = dim3(first_thread + lane, 0);
      resume(warp.lanes[lane]);
      waiting += warp.lanes[lane].waiting;
    }
    if (counting) count_sectors();
    if (waiting == 0) return cudaSuccess;
    for (int i = 0; i < kLanes; ++i) {
      Lane& lane = warp.lanes[i];
      if (waiting < kLanes || lane.mask != ~0u || lane.kind != warp.lanes[0].kind) {
        for (Lane& abandoned : warp.lanes) abandoned.stack.reset();
        return "the lanes of a warp did not all reach the same shuffle";
      }
      lane.received = warp.lanes[lane.source % kLanes].sent;
    }
  }
}

}  // namespace

double exchange(unsigned mask, double value, int source, int kind) {
  Lane& lane = this_lane();
  lane.waiting = true;
  lane.mask = mask;
  lane.source = source;
  lane.kind = kind;
  lane.sent = value;
  switch_to(lane.context, warp.scheduler);
  return lane.received;
}

void load(const void* kernel) {
  std::lock_guard lock(loading);
  loaded.insert(kernel);
}

bool is_loaded(const void* kernel) {
  std::lock_guard lock(loading);
  return loaded.count(kernel);
}

void count_atomic(const void* address, size_t bytes) {
  if (!counting) return;
  atomic_bytes += bytes;
  this_lane().sectors.push_back(reinterpret_cast<uintptr_t>(address) / kSectorBytes);
}

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  const dim3 grid = config.gridDim;
  const unsigned threads = config.blockDim.x, warps = threads / kLanes;
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y < 1 || grid.y > 65535 || threads < 1 ||
      threads > 1024 || threads % kLanes != 0) {
    return "invalid configuration argument";
  }
  const unsigned seed = order_seed;
  std::minstd_rand random(seed);
  const auto order = [&](size_t count) {
    std::vector<unsigned> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (seed) std::shuffle(numbers.begin(), numbers.end(), random);
    return numbers;
  };
  gridDim = grid;
  warp.kernel = &kernel;
  // With no barriers in the kernels, the warps of all blocks may come in any order.
  for (unsigned number : order(size_t{grid.x} * grid.y * warps)) {
    blockIdx = dim3(number / warps % grid.x, number / warps / grid.x);
    if (cudaError_t error = run_warp(number % warps * kLanes, order(kLanes))) return error;
  }
  return cudaSuccess;
}

// XLA's CPU runtime has no initialize stage, so these handlers run both stages of a call in turn.
XLA_FFI_Handler* stages[8][2];

template <int Slot>
XLA_FFI_Error* both_stages(XLA_FFI_CallFrame* frame) {
  XLA_FFI_CallFrame early = *frame;
  early.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = stages[Slot][0](&early)) return error;
  return stages[Slot][1](frame);
}

}  // namespace cuda_host

extern "C" __attribute__((visibility("default"))) XLA_FFI_Handler* cuda_host_both_stages(
    int slot, XLA_FFI_Handler* initialize, XLA_FFI_Handler* execute) {
  using namespace cuda_host;
  static constexpr XLA_FFI_Handler* kHandlers[] = {both_stages<0>, both_stages<1>, both_stages<2>,
                                                   both_stages<3>, both_stages<4>, both_stages<5>,
                                                   both_stages<6>, both_stages<7>};
  stages[slot][0] = initialize, stages[slot][1] = execute;
  return kHandlers[slot];
}

extern "C" __attribute__((visibility("default"))) int cuda_host_count_loads() {
  std::lock_guard lock(cuda_host::loading);
  return cuda_host::loaded.size();
}

// Seed 0 runs blocks and threads in order; any other shuffles them.
extern "C" __attribute__((visibility("default"))) void cuda_host_shuffle(unsigned seed) {
  cuda_host::order_seed = seed;
}

// Starts or stops counting. Returns the bytes of the sectors that the warps' atomics have touched
// since the last call, for each byte that they added.
extern "C" __attribute__((visibility("default"))) double cuda_host_count_sectors(bool on) {
  cuda_host::counting = on;
  return 1.0 * cuda_host::atomic_sector_bytes.exchange(0) / cuda_host::atomic_bytes.exchange(0);
}
