// Runs a launch block by block. Each lane is a fibre, so that it can wait for the others at a
// shuffle or a barrier. A lane runs as far ahead of the others as those allow, and so does a warp.

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "cuda_pipeline_primitives.h"
#include "cuda_runtime.h"

thread_local dim3 threadIdx, blockIdx, gridDim;
thread_local uint4 jax_dcn_shared_memory[cudaDevAttrMaxSharedMemoryPerBlockOptin / sizeof(uint4)];

namespace cuda_host {
namespace {

constexpr int kLanes = 32, kMostThreads = 256;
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

enum class State { kDone, kAtShuffle, kAtBarrier };

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Lane {
  std::unique_ptr<char[]> stack;
  Context context;
  State state;
  std::vector<Copy> copies;  // Those that have not arrived.
  unsigned mask;
  int source, kind;
  std::vector<uintptr_t> sectors;  // Of its atomics since it last waited.
  double sent, received;
};

struct Block {
  Lane lanes[kMostThreads];
  Context scheduler;
  const std::function<void()>* kernel;
};
thread_local Block block;

Lane& this_lane() { return block.lanes[threadIdx.x]; }

void wait(State state) {
  this_lane().state = state;
  switch_to(this_lane().context, block.scheduler);
}

void lane_main() {
  for (;;) {
    (*block.kernel)();
    wait(State::kDone);
  }
}

void resume(Lane& lane) {
  if (lane.stack) return switch_to(block.scheduler, lane.context);
  lane.stack.reset(new char[kStackBytes]);
  ucontext_t fresh;
  getcontext(&fresh);
  fresh.uc_stack.ss_sp = lane.stack.get();
  fresh.uc_stack.ss_size = kStackBytes;
  fresh.uc_link = nullptr;
  makecontext(&fresh, lane_main, 0);
  switch_to(block.scheduler, lane.context, &fresh);
}

// The lanes' n-th atomics are one instruction, as long as no lane skips a corner.
void count_sectors(Lane* warp) {
  for (size_t n = 0;; ++n) {
    std::set<uintptr_t> touched;
    for (int i = 0; i < kLanes; ++i) {
      if (n < warp[i].sectors.size()) touched.insert(warp[i].sectors[n]);
    }
    if (touched.empty()) break;
    atomic_sector_bytes += touched.size() * kSectorBytes;
  }
  for (int i = 0; i < kLanes; ++i) warp[i].sectors.clear();
}

// Until the warp ends, or reaches a barrier.
cudaError_t run_warp(unsigned first_thread, const std::vector<unsigned>& lane_order) {
  Lane* warp = &block.lanes[first_thread];
  for (;;) {
    for (unsigned lane : lane_order) {
      threadIdx = dim3(first_thread + lane, 0, 0);
      resume(warp[lane]);
    }
    if (counting) count_sectors(warp);
    const bool shuffles = warp->state == State::kAtShuffle;
    for (int i = 0; i < kLanes; ++i) {
      Lane& lane = warp[i];
      if (lane.state != warp->state ||
          (shuffles && (lane.mask != ~0u || lane.kind != warp->kind))) {
        return "the lanes of a warp did not all reach the same shuffle or barrier";
      }
      lane.received = warp[unsigned(lane.source) % kLanes].sent;
    }
    if (!shuffles) return cudaSuccess;
  }
}

// `order(count)` gives the numbers below `count`, in the order in which to run them.
template <class Order>
cudaError_t run_block(unsigned warps, Order order) {
  for (;;) {
    unsigned at_barrier = 0;
    for (unsigned warp : order(warps)) {
      if (cudaError_t error = run_warp(warp * kLanes, order(kLanes))) return error;
      at_barrier += block.lanes[warp * kLanes].state == State::kAtBarrier;
    }
    if (at_barrier == 0) return cudaSuccess;
    if (at_barrier < warps) return "the warps of a block did not all reach a barrier";
  }
}

}  // namespace

double exchange(unsigned mask, double value, int source, int kind) {
  Lane& lane = this_lane();
  lane.mask = mask;
  lane.source = source;
  lane.kind = kind;
  lane.sent = value;
  wait(State::kAtShuffle);
  return lane.received;
}

bool skips(const char* path, int line) {
  static const char* skipped = getenv("CUDA_HOST_SKIPPED_BARRIER");
  return skipped && skipped == strrchr(path, '/') + 1 + (":" + std::to_string(line));
}

void wait_for_block() { wait(State::kAtBarrier); }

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
  const unsigned threads = config.blockDim.x;
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y < 1 || grid.y > 65535 || grid.z < 1 ||
      grid.z > 65535 || config.dynamicSmemBytes > sizeof jax_dcn_shared_memory || threads < 1 ||
      threads > kMostThreads || threads % kLanes != 0) {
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
  block.kernel = &kernel;
  char* shared = reinterpret_cast<char*>(jax_dcn_shared_memory);
  const size_t used = config.dynamicSmemBytes, unused = sizeof jax_dcn_shared_memory - used;
  ASAN_POISON_MEMORY_REGION(shared + used, unused);
  cudaError_t error = cudaSuccess;
  for (unsigned number : order(size_t{grid.x} * grid.y * grid.z)) {
    blockIdx = dim3(number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y);
    memset(shared, 0xff, used);  // What no thread has written is NaN or -1.
    if ((error = run_block(threads / kLanes, order))) {
      for (Lane& abandoned : block.lanes) abandoned = {};
      break;
    }
  }
  ASAN_UNPOISON_MEMORY_REGION(shared + used, unused);
  return error;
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

void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  memset(to, 0xff, bytes);
  cuda_host::this_lane().copies.push_back({to, from, bytes});
}

void __pipeline_wait_prior(size_t pending) {
  if (pending) abort();
  auto& copies = cuda_host::this_lane().copies;
  for (const auto& [to, from, bytes] : copies) memcpy(to, from, bytes);
  copies.clear();
}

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

// Starts or stops counting. Gives the bytes that the warps' atomics have added since the last call,
// and those of the sectors that they touched.
extern "C" __attribute__((visibility("default"))) void cuda_host_count_atomics(bool on,
                                                                               uint64_t* counts) {
  cuda_host::counting = on;
  counts[0] = cuda_host::atomic_bytes.exchange(0);
  counts[1] = cuda_host::atomic_sector_bytes.exchange(0);
}
