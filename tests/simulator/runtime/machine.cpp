// Streams run lazily, so work that nothing orders before a wait has not happened when it returns.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <simulator/runtime/machine.hpp>
#include <utility>

namespace simulator {

thread_local constinit int current_gpu = 0;
thread_local constinit cudaError_t last_error = cudaSuccess;

namespace {

/// For a test that runs a whole program on the simulator.
void write_counts() {
  const std::string path(berth::detail::environment("BERTH_SIMULATOR_COUNTS"));
  if (path.empty()) return;
  const gemm_counts products = blas_gemms();
  std::ofstream(path) << text(R"({"cards":)", gpus_with_context().size(), R"(,"peer_copies":)",
                              peer_copies(), R"(,"wgmma_count":)", wgmma_count(),
                              R"(,"mma_count":)", state().mma_count, R"(,"f32_gemms":)",
                              products.f32, R"(,"bf16_gemms":)", products.bf16, R"(,"f16_gemms":)",
                              products.f16, "}\n");
}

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
  [[maybe_unused]] static const int registered = std::atexit([] {
    write_counts();
    fail_on_violations();
  });
  return single.value;
}

gpu_model gpu_model::named(std::string_view name) {
  if (name.empty() || name == "90") return {};
  if (name == "90a") return {.has_wgmma = true};
  if (name == "80") return {.capability = 80, .shared_bytes = 163 << 10};
  if (name == "75") return {.capability = 75, .shared_bytes = 64 << 10, .resident_threads = 1024};
  std::fprintf(stderr, "simulator: the GPUs can be 75, 80, 90 or 90a, not '%s'\n",
               std::string(name).c_str());
  std::_Exit(1);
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

void wait_for_gpu(int gpu) {
  std::vector<point> ends;
  for (const auto& queue : state().busy) {
    if (queue->gpu == gpu) ends.push_back(queue->end());
  }
  wait_for(ends);
}

stream& any_stream(cudaStream_t handle) {
  if (handle != nullptr) return find(state().streams, handle, "stream");
  auto& fallback = state().default_streams[static_cast<std::size_t>(current_gpu)];
  if (!fallback) fallback = std::make_shared<stream>(current_gpu);
  return *fallback;
}

stream& own_stream(cudaStream_t handle) {
  stream& found = any_stream(handle);
  expect_current("stream", found.gpu);
  return found;
}

void count_allocation() {
  const long past_first = state().allocations++ - state().first_failure;
  if (past_first >= 0 && past_first < state().failures) throw refusal{cudaErrorMemoryAllocation};
}

std::vector<int> gpus_with_context() {
  return locked([](machine& m) { return std::vector(m.contexts.begin(), m.contexts.end()); });
}

void present_gpus(const std::string& name) {
  locked([&](machine& m) {
    if (!m.contexts.empty()) report("the GPUs cannot change once one is in use");
    m.model = gpu_model::named(name);
  });
}

bool has_wgmma() {
  return locked([](machine& m) { return m.model.has_wgmma; });
}

long wgmma_count() {
  return locked([](machine& m) { return m.wgmma_count; });
}

gemm_counts blas_gemms() {
  return locked([](machine& m) { return m.blas_gemms; });
}

void refuse_bf16() {
  locked([](machine& m) { m.refuses_bf16 = true; });
}

void remove_memory_pools() {
  locked([](machine& m) { m.has_pools = false; });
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
      if (!memory->returned) ++(memory->gpu == host ? live.pinned_blocks : live.device_blocks);
    }
    return live;
  });
}

std::size_t peak_bytes(int gpu) {
  return locked([&](machine& m) { return m.peak_bytes.at(static_cast<std::size_t>(gpu)); });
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
