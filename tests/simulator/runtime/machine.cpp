// Streams run lazily, so work that nothing orders before a wait has not happened when it returns.
#include <cstdio>
#include <cstdlib>
#include <simulator/runtime/machine.hpp>
#include <utility>

namespace simulator {

thread_local constinit int current_card = 0;
thread_local constinit cudaError_t last_error = cudaSuccess;

namespace {

/// A destructor cannot throw, so its faults would otherwise go unseen.
void fail_on_violations() {
  const auto left = take_violations();
  if (left.empty()) return;
  std::fprintf(stderr, "simulator: %zu broken rules fail this process\n", left.size());
  std::fflush(nullptr);
  std::_Exit(1);
}

void run_front(stream& queue) {
  const task next = std::move(queue.pending.front());
  queue.pending.pop_front();
  const char* caller = std::exchange(state().call, next.call);
  for (const auto& memory : next.touched) {
    if (!memory->usable) report("nothing orders it between its memory's allocation and release");
  }
  if (next.work) next.work();
  state().call = caller;
  ++queue.done;
}

void run_eager_tasks() {
  for (bool progress = true; std::exchange(progress, false);) {
    for (const auto& queue : state().busy) {
      auto& pending = queue->pending;
      for (; !pending.empty() && pending.front().eager && pending.front().after.passed();
           progress = true)
        run_front(*queue);
    }
  }
  std::erase_if(state().busy, [](const auto& queue) { return queue->pending.empty(); });
}

template <class Work>
auto locked(Work work) {
  const std::scoped_lock lock(state().mutex);
  return work(state());
}

}  // namespace

machine& state() {
  static berth::detail::immortal<machine> single;
  [[maybe_unused]] static const int registered = std::atexit(fail_on_violations);
  return single.value;
}

void report(const std::string& what) {
  auto& violations = state().violations;
  violations.push_back(text(state().call, ": ", what));
  if (violations.size() <= 20) std::fprintf(stderr, "simulator: %s\n", violations.back().c_str());
}

bool point::passed() const { return !of || of->done >= count; }

void stream::push(task next) {
  next.call = state().call;
  const bool eager = next.eager;
  pending.push_back(std::move(next));
  state().busy.insert(shared_from_this());
  if (eager) run_eager_tasks();
}

void run_until(const point& until) {
  while (!until.passed()) {
    const point needed = until.of->pending.front().after;
    if (needed.passed())
      run_front(*until.of);
    else
      run_until(needed);
    run_eager_tasks();
  }
}

void wait_for(const std::vector<point>& points) {
  ++state().host_waits;
  const std::size_t before = state().violations.size();
  for (const point& until : points) run_until(until);
  if (state().violations.size() > before) throw refusal{cudaErrorLaunchFailure};
}

void wait_for_card(int card) {
  std::vector<point> ends;
  for (const auto& queue : state().busy) {
    if (queue->card == card) ends.push_back(queue->end());
  }
  wait_for(ends);
}

stream& any_stream(cudaStream_t handle) {
  if (handle != nullptr) return find(state().streams, handle, "stream");
  auto& fallback = state().default_streams[static_cast<std::size_t>(current_card)];
  if (!fallback) fallback = std::make_shared<stream>(current_card);
  return *fallback;
}

stream& own_stream(cudaStream_t handle) {
  stream& found = any_stream(handle);
  expect_current("stream", found.card);
  return found;
}

void count_allocation() {
  const long past_first = state().allocations++ - state().first_failure;
  if (past_first >= 0 && past_first < state().failures) throw refusal{cudaErrorMemoryAllocation};
}

std::vector<int> cards_with_context() {
  return locked([](machine& m) { return std::vector(m.contexts.begin(), m.contexts.end()); });
}

long host_waits() {
  return locked([](machine& m) { return m.host_waits; });
}

std::vector<std::string> take_violations() {
  return locked([](machine& m) { return std::exchange(m.violations, {}); });
}

resources live_resources() {
  return locked([](machine& m) {
    resources live{.streams = m.streams.size(), .events = m.events.size()};
    for (const auto& [address, memory] : m.memory) {
      if (!memory->returned) ++(memory->card == host ? live.pinned_blocks : live.device_blocks);
    }
    return live;
  });
}

long allocations() {
  return locked([](machine& m) { return m.allocations; });
}

void fail_allocations(long successes, long failures) {
  locked([&](machine& m) {
    m.first_failure = m.allocations + successes;
    m.failures = failures;
  });
}

void corrupt_link(int from, int to) {
  locked([&](machine& m) { m.corrupt_links.emplace(from, to); });
}

void remove_link(int first, int second) {
  locked([&](machine& m) { m.missing_links.insert({{first, second}, {second, first}}); });
}

long peer_copies() {
  return locked([](machine& m) { return m.peer_copies; });
}

void ignore_set_device(bool ignore) {
  locked([&](machine& m) { m.ignores_set_device = ignore; });
}

void run_kernels(bool run) {
  locked([&](machine& m) { m.runs_kernels = run; });
}

}  // namespace simulator
