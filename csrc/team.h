// How kernels share their work among threads. No result may depend on which thread takes a task.
#pragma once

#include "kernels.h"

namespace foredraft {

using Task = void (*)(const void* context, Index index, Index member);

// Work that lies in runs of steps. A run is fastest from end to end, but its steps may be taken in any order.
struct Runs {
  Index count;
  Index (*length)(const void* context, Index run);
  void (*take)(const void* context, Index run, Index begin, Index end);
  const void* context;
};

void run_in_team(int threads, void (*body)(const void*), const void* context);
void run_tasks(int threads, Index count, Task task, const void* context);

// Each run is a task. A thread that has finished its own takes steps from the ends of others.
void run_evenly(int threads, const Runs& runs);

namespace {

// Runs `body()` on this thread, with the others standing by for its tasks. Within a team it only runs it.
template <class Body>
inline void in_team(int threads, const Body& body) {
  run_in_team(threads, [](const void* context) { (*static_cast<const Body*>(context))(); }, &body);
}

// Runs `body(index, member)` for each index below `count`. Tasks that run at once differ in `member`, below `threads`.
template <class Body>
inline void for_each_task(Index count, int threads, const Body& body) {
  const Task task = [](const void* context, Index index, Index member) {
    (*static_cast<const Body*>(context))(index, member);
  };
  run_tasks(threads, count, task, &body);
}

// The same for short tasks, which are claimed in one run for each thread.
template <class Body>
inline void for_each_in_runs(Index count, int threads, const Body& body) {
  const Index runs = count < threads ? count : threads;
  for_each_task(runs, threads, [&](Index run, Index member) {
    for (Index index = count * run / runs; index < count * (run + 1) / runs; ++index) body(index, member);
  });
}

}  // namespace
}  // namespace foredraft
