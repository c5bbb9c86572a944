// Faults and queues under load: many threads, many tensors or several processes.
#include <berth/berth.hpp>
#include <berth/detail/backend/cpu/queue.hpp>

#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

constexpr const char* no_error = "nothing was thrown";

std::string message_on_another_thread(const std::function<void()>& work) {
  return std::async(std::launch::async, [&] { return message_of(work); }).get();
}

template <class D>
tensor<float, D> look_up(int id) {
  return embed(ones<float, D>({4, 2}), from_vector<int, D>({1, id}));
}

/// Whether `work` returns true in a child of fork, and the child then ends.
bool holds_in_child(const std::function<bool()>& work) {
  std::fflush(nullptr);
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    alarm(20);
    const int code = work() ? 0 : 1;
#ifdef BERTH_TEST_CPU_ONLY  // a sanitizer's own exit handlers expect the parent's threads
    _exit(code);
#else
    std::exit(code);  // NOLINT(concurrency-mt-unsafe): the child has one thread
#endif
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace

DEVICE_TEST("another thread's wait does not take a fault from the thread that reads the result") {
  const auto bad = look_up<D>(99);
  CHECK(message_on_another_thread([] { to_scalar(ones<float, D>({})); }) == no_error);
  check_mentions(message_on_another_thread([] { synchronize<D>(); }), {"id 99"});
  check_usage_error([&] { to_vector(bad); }, {"embed", "id 99"});
  CHECK(message_of([] { synchronize<D>(); }) == no_error);
}

DEVICE_TEST("a fault reaches every thread that reads what was computed from it") {
  const auto good = look_up<D>(2);
  const auto bad = look_up<D>(99);
  const auto far = std::async(std::launch::async, [&] { return transfer<Other>(bad * 2); }).get();
  check_usage_error([] { synchronize<D>(); }, {"id 99"});
  check_mentions(message_on_another_thread([&] { to_vector(bad); }), {"id 99"});
  check_mentions(message_on_another_thread([&] { to_scalar(sum(far)); }), {"id 99"});
  CHECK(message_on_another_thread([&] { to_vector(good); }) == no_error);
  const auto later = look_up<D>(3);
  CHECK(message_on_another_thread([&] { to_vector(later); }) == no_error);
}

DEVICE_TEST("each of several faults reaches its own reader") {
  const auto made = [](int id) { return std::async(std::launch::async, look_up<D>, id).get(); };
  const auto first = made(77);
  const auto second = made(88);
  check_usage_error([&] { to_vector(second); }, {"id 88"});
  check_usage_error([&] { to_vector(first); }, {"id 77"});
}

DEVICE_TEST("a fault is found among more checks than a device tracks separately") {
  for (int i = 0; i < 100; ++i) look_up<D>(2);
  const auto bad = look_up<D>(99);
  check_mentions(message_on_another_thread([&] { to_vector(bad); }), {"id 99"});
  check_usage_error([] { synchronize<D>(); }, {"id 99"});
  CHECK(values_of(look_up<D>(2)) == std::vector<double>(4, 1));
}

TEST_CASE("what queued work throws reaches the reader of what it was to write") {
  const auto y = zeros<float, cpu<0>>({1});
  enqueue<cpu<0>>([](float*) { throw std::runtime_error("my kernel"); }, writes(y));
  CHECK(message_on_another_thread([] { to_scalar(ones<float, cpu<0>>({})); }) == no_error);
  CHECK(message_on_another_thread([&] { to_scalar(y); }) == "my kernel");
  CHECK(message_of([&] { to_scalar(y); }) == "my kernel");
}

TEST_CASE("a task may queue more than the queue holds") {
  detail::work_queue queue;
  int done = 0;
  queue.wait(queue.push([&] {
    for (int i = 0; i < 20'000; ++i) queue.push([&] { ++done; });
  }));
  queue.wait(queue.latest());
  CHECK(done == 20'000);
}

TEST_CASE("use after fork is an error, and the child can still end") {
  auto x = ones<float, cpu<0>>({4});
  std::promise<void> forked;
  enqueue<cpu<0>>([over = forked.get_future().share()] { over.wait(); });
  CHECK(holds_in_child([&] {
    const std::vector<std::function<void()>> uses{
        [&] { to_scalar(sum(x)); },     [&] { to_vector(x); },
        [] { synchronize<cpu<0>>(); },  [] { enqueue<cpu<0>>([] {}); },
        [] { empty<int, cpu<0>>({}); }, [] { memory_usage<cpu<0>>(); }};
    const bool refused = std::all_of(uses.begin(), uses.end(), [](const auto& use) {
      return message_of<usage_error>(use).find("before fork") != std::string::npos;
    });
    x = {};
    return refused;
  }));
  forked.set_value();
  CHECK(to_scalar(sum(x)) == 4);
}
