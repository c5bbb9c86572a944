// Queues, threads and memory.
#include <berth/berth.hpp>

#include <future>
#include <thread>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using numbers = std::vector<double>;

namespace {

/// Stalls a CPU device's compute queue until the end of the scope. A call that waits for the device
/// meanwhile fails the test, after ten seconds.
template <class D>
class stall {
 public:
  stall() {
    enqueue<D>([over = over_.get_future().share()] {
      if (over.wait_for(std::chrono::seconds(10)) == std::future_status::timeout)
        throw std::runtime_error("the host waited for a stalled device");
    });
  }
  stall(const stall&) = delete;
  stall& operator=(const stall&) = delete;
  ~stall() { over_.set_value(); }

 private:
  std::promise<void> over_;
};

}  // namespace

TEST_CASE("a forward and a backward pass over two devices never wait") {
  tensor<float, cpu<0>> x;
  {
    const stall<cpu<0>> first;
    const stall<cpu<1>> second;
    x = trainable(from_vector<float, cpu<0>>({1, 2}));
    const auto moved = transfer<cpu<1>>(x * x);
    backward(matmul(moved, moved));
  }
  CHECK(values_of(x.grad()) == numbers{4, 32});
}

TEST_CASE("only a copy's consumer waits for it") {
  tensor<float, cpu<1>> arriving;
  {
    const stall<cpu<0>> source;
    arriving = transfer<cpu<1>>(ones<float, cpu<0>>({100}));
    CHECK(to_scalar(sum(ones<float, cpu<1>>({100}))) == 100);
  }
  CHECK(to_scalar(sum(arriving)) == 100);
}

TEST_CASE("a source's memory is not reused before its copy has read it") {
  const auto into = zeros<float, cpu<1>>({100});
  {
    const stall<cpu<1>> target;
    transfer(full<float, cpu<0>>({100}, 1), into);
    const auto next = full<float, cpu<0>>({100}, 2);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // time to do the wrong thing
  }
  CHECK(values_of(into) == numbers(100, 1));
}

DEVICE_TEST("a host that runs ahead does not raise the peak") {
  auto x = zeros<float, D>({1000});
  reset_peak_memory<D>();
  const std::size_t before = memory_usage<D>().in_use;
  for (int step = 0; step < 200; ++step) x += 1;
  CHECK(memory_usage<D>().peak == before + 4000);
  CHECK(values_of(x) == numbers(1000, 200));
}

#ifndef BERTH_ADDRESS_SANITIZER  // which turns the pool off
TEST_CASE("a freed block is reused before its work has run") {
  const stall<cpu<0>> device;
  const float* first = ones<float, cpu<0>>({123'456}).data();
  CHECK(ones<float, cpu<0>>({123'456}).data() == first);
}
#endif

DEVICE_TEST("running out of memory names the device and the size, and nothing is lost") {
  const auto x = trainable(ones<float, D>({1024}));
  const memory_stats before = memory_usage<D>();
  check_mentions(message_of<out_of_memory>([] { empty<float, D>({std::int64_t{1} << 48}); }),
                 {device_name<D>(), "out of memory", "1.0 PiB"});
  set_memory_limit<D>(before.in_use + 10'000);
  check_mentions(message_of<out_of_memory>([&] { exp(exp(exp(x))); }), {"4.0 KiB"});
  set_memory_limit<D>(before.limit);
  CHECK(memory_usage<D>().in_use == before.in_use);
  backward(sum(x * 2));
  CHECK(values_of(x.grad()) == numbers(1024, 2));
}

TEST_CASE("an error in queued work surfaces once, at the next wait on it or downstream") {
  const auto x = ones<float, cpu<0>>({1});
  const auto spoil = [] { enqueue<cpu<0>>([] { throw std::bad_cast(); }); };
  spoil();
  CHECK_THROWS_AS(synchronize<cpu<0>>(), std::bad_cast);
  spoil();
  CHECK_THROWS_AS(to_scalar(transfer<cpu<1>>(x)), std::bad_cast);
  CHECK(to_scalar(x) == 1);
}

TEST_CASE("the caller's own work runs in order with berth's") {
  const auto x = ones<float, cpu<0>>({2}) * 2;
  enqueue<cpu<0>>([values = x.mutable_data()] { values[1] += 5; });
  CHECK(values_of(x * 2) == numbers{4, 14});
}

TEST_CASE("a sum does not depend on the number of threads") {
  const auto sums = [](int threads) {
    set_threads<cpu<0>>(threads);
    const auto x = random_normal<float, cpu<0>>({300, 401}, 1);
    return values_of(concatenate(std::vector{sum(x, 0), sum(x, 1), reshape(sum(x), {1})}));
  };
  CHECK(sums(1) == sums(5));
  set_threads<cpu<0>>(0);
}

DEVICE_TEST("several host threads may use the same devices") {
  const auto shared = transfer<D>(ones<float, Other>({100}));
  const auto work = [&] {
    auto x = shared;
    for (int round = 0; round < 30; ++round) x = transfer<D>(transfer<Other>(x) + 1) + shared;
    return values_of(x);
  };
  auto first = std::async(std::launch::async, work);
  auto second = std::async(std::launch::async, work);
  CHECK(first.get() == numbers(100, 61));
  CHECK(second.get() == numbers(100, 61));
}

TEST_CASE("queued work that waits for its own device is an error, not a hang") {
  enqueue<cpu<0>>([] { synchronize<cpu<0>>(); });
  check_mentions(message_of([] { synchronize<cpu<0>>(); }), {"enqueue", "its own device"});
  CHECK(to_scalar(ones<float, cpu<0>>({})) == 1);
}
