// Threads that share a kernel's tasks, and that give up their cores when others need them.
//
// OpenMP lends the threads, which are then also PyTorch's. But its barriers wait for every thread and spin for
// milliseconds, so two threads on one core would lose a time slice at each. A team has one OpenMP region for any number
// of kernels. Its leader hands out tasks, works on them too, and waits only for those that another has begun.
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <vector>

#include "team.h"

namespace foredraft {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpinning = 200us;  // outlasts the usual wait, which is not worth a time slice to a busy neighbour
constexpr auto kYielding = 10ms;
// A thread that wakes takes the core from whoever has it, so naps grow with the wait, of which they add a small part.
constexpr int kWaitPerNap = 16;
constexpr std::chrono::nanoseconds kLongestNap = 2ms;
constexpr int kSpinsPerLook = 64;  // at the clock

void relax() {
#if defined(FOREDRAFT_X86)
  __builtin_ia32_pause();
#elif defined(FOREDRAFT_ARM)
  asm volatile("yield");
#endif
}

template <class Condition>
void wait_until(Condition holds) {
  const auto spin = [&] {
    for (int turn = 0; turn < kSpinsPerLook; ++turn, relax())
      if (holds()) return true;
    return false;
  };
  if (spin()) return;
  const auto start = std::chrono::steady_clock::now();
  while (!spin()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kYielding)
      std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / kWaitPerNap, kLongestNap));
    else if (waited > kSpinning)
      std::this_thread::yield();
  }
}

class Team {
 public:
  explicit Team(int threads) : threads(threads) {}

  void lead(Index count, Task task, const void* context) {
    count_ = count;
    task_ = task;
    context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count, std::memory_order_release);
    work(0);
    wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
  }

  void serve(Index member) {
    while (!dismissed_.load(std::memory_order_relaxed)) {
      work(member);
      wait_until([&] { return has_tasks() || dismissed_.load(std::memory_order_relaxed); });
    }
  }

  void dismiss() { dismissed_.store(true, std::memory_order_relaxed); }

  const int threads;

 private:
  bool has_tasks() const { return unclaimed_.load(std::memory_order_relaxed) > 0; }

  // A job cannot end while a claimed task is unfinished. So after a claim, however late, the fields are that job's.
  void work(Index member) {
    while (has_tasks()) {
      const Index left = unclaimed_.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) return;
      task_(context_, count_ - left, member);
      unfinished_.fetch_sub(1, std::memory_order_release);
    }
  }

  alignas(64) std::atomic<Index> unclaimed_{0};
  std::atomic<bool> dismissed_{false};
  Index count_ = 0;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<Index> unfinished_{0};
};

thread_local Team* led_team = nullptr;

// A claim stalls its thread's stream, so only the last part of a run is open to others, and a claim takes half of what
// is left of it.
constexpr Index kStepsPerOpenStep = 4;
constexpr Index kRunsHelped = 3;  // by one thread. Each look takes a cache line from a thread that is still at work.

// The open part of a run. Its owner claims steps from the front and helpers from the back, all out of one count, so
// the two never cross. Between jobs the count is at most zero.
struct alignas(128) Tail {
  std::atomic<Index> unclaimed{0}, end{0};
};

// Returns whether the owner had to take every step itself.
bool take_own(const Runs& runs, Index run, Tail& tail) {
  const Index length = runs.length(runs.context, run);
  Index left = length / kStepsPerOpenStep, next = length - left;
  tail.end.store(length, std::memory_order_relaxed);
  tail.unclaimed.store(left, std::memory_order_release);
  runs.take(runs.context, run, 0, next);
  while (left > 0) {
    const Index wanted = (left + 1) / 2, found = tail.unclaimed.fetch_sub(wanted, std::memory_order_relaxed);
    const Index steps = std::clamp<Index>(found, 0, wanted);
    runs.take(runs.context, run, next, next + steps);
    next += steps;
    left = found - wanted;
  }
  return next == length;
}

void help(const Runs& runs, Index run, Tail& tail) {
  for (Index left = tail.unclaimed.load(std::memory_order_relaxed); left > 0;) {
    const Index steps = (left + 1) / 2;
    if (!tail.unclaimed.compare_exchange_weak(left, left - steps, std::memory_order_acquire, std::memory_order_relaxed))
      continue;
    const Index end = tail.end.fetch_sub(steps, std::memory_order_relaxed);
    runs.take(runs.context, run, end - steps, end);
    left -= steps;
  }
}

}  // namespace

void run_in_team(int threads, void (*body)(const void*), const void* context) {
  if (led_team || threads == 1) return body(context);
  Team team(threads);
  std::exception_ptr failure;  // none may leave an OpenMP region
#pragma omp parallel num_threads(threads)
  if (const int member = omp_get_thread_num()) {
    team.serve(member);
  } else {
    led_team = &team;
    try {
      body(context);
    } catch (...) {
      failure = std::current_exception();
    }
    led_team = nullptr;
    team.dismiss();
  }
  if (failure) std::rethrow_exception(failure);
}

void run_tasks(int threads, Index count, Task task, const void* context) {
  // A larger team has members for which the caller has no scratch memory.
  if (count <= 1 || threads == 1 || (led_team && led_team->threads > threads)) {
    for (Index index = 0; index < count; ++index) task(context, index, 0);
    return;
  }
  in_team(threads, [&] { led_team->lead(count, task, context); });
}

void run_evenly(int threads, const Runs& runs) {
  if (runs.count == 1) return runs.take(runs.context, 0, 0, runs.length(runs.context, 0));
  thread_local std::vector<Tail> kept;
  if (Index(kept.size()) < runs.count) kept = std::vector<Tail>(runs.count);
  for_each_task(runs.count, threads, [runs, tails = kept.data()](Index run, Index) {
    if (!take_own(runs, run, tails[run])) return;  // one that was helped is among the last, and others wait for it
    for (Index ahead = 1; ahead < runs.count && ahead <= kRunsHelped; ++ahead) {
      const Index other = (run + ahead) % runs.count;
      help(runs, other, tails[other]);
    }
  });
}

}  // namespace foredraft
