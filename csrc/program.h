// Kernel calls, recorded once and then run any number of times, with no Python between them.
//
// A step keeps its arrays alive, and makes the same checked call at every run. A pass's plans are the exception:
// a step keeps only their place among the program's arguments, so each run brings, and is checked against, its own.
#pragma once

#include <chrono>
#include <functional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include "calls.h"
#include "team.h"

namespace foredraft {
namespace {

using Plan = std::variant<const Slots*, const Views*, const Scan*>;
using Plans = std::vector<Plan>;

// A tuple, because no other thread can take a plan out of one while the kernels run.
Plans plans_of(const nb::tuple& objects) {
  Plans plans;
  for (nb::handle object : objects) {
    if (nb::isinstance<Slots>(object))
      plans.emplace_back(&nb::cast<const Slots&>(object));
    else if (nb::isinstance<Views>(object))
      plans.emplace_back(&nb::cast<const Views&>(object));
    else if (nb::isinstance<Scan>(object))
      plans.emplace_back(&nb::cast<const Scan&>(object));
    else
      require(false, "a plan must be Slots, Views or a Scan");
  }
  return plans;
}

template <class Kind>
struct PlaceOf {
  size_t index;
};

template <class Argument>
auto kept(const Argument& argument, const Plans& plans) {
  if constexpr (std::is_constructible_v<Plan, const Argument*>) {
    const size_t index = std::find(plans.begin(), plans.end(), Plan(&argument)) - plans.begin();
    require(index < plans.size(), "a recorded call's plan must be an argument of the pass");
    return PlaceOf<Argument>{index};
  } else {
    return argument;
  }
}

template <class Argument>
const Argument& found(const Argument& argument, const Plans&) {
  return argument;
}

template <class Kind>
const Kind& found(const PlaceOf<Kind>& place, const Plans& plans) {
  require(place.index < plans.size() && std::holds_alternative<const Kind*>(plans[place.index]),
          "a program needs plans of the kinds that it was recorded with");
  return *std::get<const Kind*>(plans[place.index]);
}

struct Program {
  std::vector<std::function<void(const Kernels&, const Plans&)>> steps;
};

struct Recording {
  Plans plans;  // only their addresses are used
  Program program;
};

// Both are a thread's own, since threads share their kernels. A recording is never freed without the interpreter's lock.
thread_local Recording* recording = nullptr;
thread_local double seconds_in_kernels = 0;

// While it lives, other Python threads run, and the time counts as the kernels'.
class InKernels {
 public:
  ~InKernels() { seconds_in_kernels += std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  nb::gil_scoped_release released_;
  Clock::time_point start_ = Clock::now();
};

// Kernels divide their work by their number of threads, so those of a smaller team must know its size.
thread_local int thread_limit = kMaxThreads;

// While it lives, this thread's calls use no more threads than that.
class ThreadLimit {
 public:
  explicit ThreadLimit(int most) : outer_(std::exchange(thread_limit, std::min(thread_limit, most))) {}
  ~ThreadLimit() { thread_limit = outer_; }

 private:
  int outer_;
};

Kernels within_limit(const Kernels& kernels) { return kernels.with_at_most(thread_limit); }

// The function runs on the calling thread, which keeps the interpreter's lock. The others never touch Python.
nb::object call_in_team(const Kernels& kernels, const nb::callable& function, int most_threads) {
  const ThreadLimit limit(most_threads);
  nb::object result;
  in_team(within_limit(kernels).threads(), [&] { result = function(); });
  return result;
}

void begin_recording(const nb::tuple& plans) {
  require(!recording, "this thread is recording already");
  recording = new Recording{plans_of(plans), {}};
}

Program end_recording() {
  require(recording, "this thread is not recording");
  Program program = std::move(recording->program);
  delete std::exchange(recording, nullptr);
  return program;
}

void run_program(const Kernels& kernels, const Program& program, const nb::tuple& objects) {
  require(!recording, "a program cannot run within a recording");
  const Plans plans = plans_of(objects);
  const Kernels limited = within_limit(kernels);
  InKernels running;
  in_team(limited.threads(), [&] {
    for (const auto& step : program.steps) step(limited, plans);
  });
}

// A method of `Kernels` as Python calls it: it joins the thread's recording if there is one, or else runs at once.
template <auto Method>
struct Entry;

template <class... Arguments, void (Kernels::*Method)(Arguments...) const>
struct Entry<Method> {
  static void call(const Kernels& kernels, Arguments... arguments) {
    if (!recording) {
      InKernels running;
      return (within_limit(kernels).*Method)(arguments...);
    }
    recording->program.steps.emplace_back(
        [all = std::make_tuple(kept(arguments, recording->plans)...)](const Kernels& kernels, const Plans& plans) {
          std::apply([&](const auto&... each) { (kernels.*Method)(found(each, plans)...); }, all);
        });
  }
};

}  // namespace
}  // namespace foredraft
