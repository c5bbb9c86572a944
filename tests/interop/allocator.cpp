// The caller's allocator on a CPU device. tests/simulator/interop.cpp has the GPU's side.
#include <berth/interop/allocator.hpp>
#include <berth/interop/nvtx.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <cstring>
#include <future>
#include <support/test.hpp>

using namespace berth;
using testing::check_mentions;
using testing::message_of;

namespace {

using here = cpu<0>;

/// `here`'s allocator for a scope. It spoils what comes back, so that an early release shows.
struct ledger {
  explicit ledger(std::size_t most_blocks = 100) {
    use_allocator<here>({[this, most_blocks](std::size_t bytes, CUstream_st*) -> void* {
                           if (live.size() == most_blocks) throw std::runtime_error("arena full");
                           ++requests;
                           return live.emplace(std::malloc(bytes), bytes).first->first;
                         },
                         [this](void* data, std::size_t bytes, CUstream_st*) {
                           CHECK(live.at(data) == bytes);
                           std::memset(data, 0xFF, bytes);
                           live.erase(data);
                           std::free(data);
                         }});
  }
  ~ledger() {  // NOLINT(bugprone-exception-escape): that would fail the test
    use_allocator<here>();
    synchronize<here>();
    CHECK(live.empty());
  }

  std::map<void*, std::size_t> live;
  int requests = 0;
};

/// Holds up `D`'s queue until the result is set or destroyed.
template <class D>
std::promise<void> hold() {
  std::promise<void> gate;
  enqueue<D>([open = gate.get_future().share()] { open.wait(); });
  return gate;
}

}  // namespace

TEST_CASE("a block is counted, and goes back to the allocator that it came from") {
  auto pooled = ones<float, here>({10});
  const std::size_t before = memory_usage<here>().in_use;
  const ledger first;
  auto x = pooled + 1.0F;
  CHECK(memory_usage<here>().in_use == before + 40);
  const ledger second;
  const auto y = x * x;
  x = pooled = {};
  CHECK(to_vector(y) == std::vector<float>(10, 4));
  CHECK(first.live.empty());
  CHECK(second.live.size() == 1);
  CHECK(memory_usage<here>().in_use == before);
}

TEST_CASE("a host that runs ahead takes no more from the caller's allocator") {
  const ledger memory;
  auto gate = hold<here>();
  auto x = zeros<float, here>({100});
  for (int step = 0; step < 50; ++step) x = x + 1.0F;
  CHECK(memory.requests == 2);
  gate.set_value();
  CHECK(to_vector(x) == std::vector<float>(100, 50));
}

TEST_CASE("the caller's block outlasts the transfer that reads it") {
  const ledger memory;
  const auto into = zeros<float, cpu<1>>({8});
  auto gate = hold<cpu<1>>();
  auto source = full<float, here>({8}, 3);
  transfer(source, into);
  synchronize<here>();
  source = {};
  const auto next = zeros<float, here>({8});
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // time to go wrong
  gate.set_value();
  CHECK(to_vector(transfer<here>(into)) == std::vector<float>(8, 3));
}

TEST_CASE("an allocator's failure is out_of_memory, once the queued releases are done") {
  const ledger memory(1);
  enqueue<here>([] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); });
  ones<float, here>({4});
  const auto x = ones<float, here>({5});
  const std::size_t before = memory_usage<here>().in_use;
  check_mentions(message_of<out_of_memory>([] { ones<float, here>({6}); }),
                 {"cpu<0>", "24 B", "arena full"});
  CHECK(memory_usage<here>().in_use == before);
  CHECK(to_vector(x) == std::vector<float>(5, 1));
}

TEST_CASE("an allocator that cannot serve is refused") {
  const ledger restores;
  check_mentions(message_of<usage_error>([] { use_allocator<here>({}); }), {"deallocate"});
  alignas(16) static char bytes[32];
  static int returned = 0;
  use_allocator<here>(
      {[](std::size_t size, CUstream_st*) { return size == 4 ? bytes + 4 : nullptr; },
       [](void*, std::size_t, CUstream_st*) { ++returned; }});
  check_mentions(message_of<out_of_memory>([] { empty<float, here>({2}); }), {"returned null"});
  check_mentions(message_of<usage_error>([] { empty<float, here>({1}); }), {"aligned to 16"});
  synchronize<here>();
  CHECK(returned == 1);
}

TEST_CASE("a program with NVTX ranges needs no GPU") {
  enable_nvtx();
  const nvtx_range range("step");
  CHECK(to_scalar(ones<float, here>({}) + 1.0F) == 2);
  enable_nvtx(false);
}
