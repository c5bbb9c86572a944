// The CUDA back end's use of GPUs, streams and memory. Each case runs in a process of its own.
#include <berth/detail/backend/cpu/device.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/binding.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <cuda_runtime.h>
#include <unistd.h>

#include <fstream>
#include <numeric>
#include <simulator/caller.hpp>
#include <simulator/simulator.hpp>
#include <support/test.hpp>
#include <thread>

using namespace berth;
using testing::check_mentions;
using testing::current_gpu;
using testing::message_of;
using testing::stream_on;

namespace {

void set_variable(const char* name, const char* value) {
  REQUIRE(setenv(name, value, 1) == 0);  // NOLINT(concurrency-mt-unsafe)
}

std::vector<float> counting(std::size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

/// More than two staging buffers, and no multiple of one.
constexpr std::size_t many = 5'000'003;

/// Uploads, kernels, GEMMs and a transfer, forward and back. It returns {4, 4, 6, 6}.
template <class First, class Second>
std::vector<float> small_step() {
  const auto weight = trainable(ones<float, First>({2, 2}));
  const auto input = from_vector<float, First>({1, 2, 3, 4}, {2, 2});
  backward(sum(transfer<Second>(matmul(input, weight))));
  return to_vector(weight.grad());
}
const std::vector<float> small_step_result{4, 4, 6, 6};

template <int N = 0>
tensor<float, gpu<0>> around_the_gpus(const tensor<float, gpu<N>>& x) {
  if constexpr (N == simulator::gpus - 1)
    return transfer<gpu<0>>(x + 1.0F);
  else
    return around_the_gpus<N + 1>(transfer<gpu<N + 1>>(x + 1.0F));
}

/// The first round waits, to test the peer links. The second must not.
void check_round_of_gpus() {
  around_the_gpus(zeros<float, gpu<0>>({1}));
  const long waits = simulator::host_waits();
  const auto result = around_the_gpus(from_vector<float, gpu<0>>({0, 1, 2}));
  CHECK(simulator::host_waits() == waits);
  CHECK(to_vector(result) == std::vector<float>{8, 9, 10});
  CHECK(simulator::host_waits() > waits);
  CHECK(simulator::gpus_with_context().size() == 8);
}

template <class Work>
std::string standard_error_of(Work work) {
  const testing::scratch_folder folder;
  const auto path = folder.path() / "errors";
  const int saved = dup(STDERR_FILENO);
  REQUIRE(saved >= 0);
  REQUIRE(std::freopen(path.c_str(), "w", stderr) != nullptr);
  work();
  std::fflush(stderr);
  dup2(saved, STDERR_FILENO);
  close(saved);
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

template <class From, class To>
bool arrives(const std::vector<float>& values) {
  return to_vector(transfer<To>(from_vector<float, From>(values))) == values;
}

float* floats_on(int gpu_index, std::size_t count) {
  float* data = nullptr;
  REQUIRE(cudaSetDevice(gpu_index) == cudaSuccess);
  REQUIRE(cudaMalloc(&data, count * sizeof(float)) == cudaSuccess);
  return data;
}

}  // namespace

TEST_CASE("binding cuda:1 touches no other GPU from any thread") {
  bind_devices("cuda:1,cuda:1");
  float on_host = 0;
  wrap<cpu<0>>(&on_host, {1});
  CHECK(simulator::gpus_with_context().empty());
  CHECK(small_step<gpu<0>, gpu<1>>() == small_step_result);
  auto made_here = ones<float, gpu<0>>({3});
  std::thread([&] { made_here = {}; }).join();
  std::thread([] { CHECK(small_step<gpu<1>, gpu<0>>() == small_step_result); }).join();
  CHECK(simulator::gpus_with_context() == std::vector{1});
}

TEST_CASE("a rank touches only its own GPUs") {
  set_variable("RANK", "3");
  set_variable("WORLD_SIZE", "4");
  set_variable("LOCAL_RANK", "3");
  set_variable("LOCAL_WORLD_SIZE", "4");
  CHECK(small_step<gpu<0>, gpu<1>>() == small_step_result);
  CHECK(simulator::gpus_with_context() == std::vector{3, 7});
}

TEST_CASE("the caller's current GPU is restored") {
  REQUIRE(cudaSetDevice(5) == cudaSuccess);
  CHECK(small_step<gpu<0>, gpu<1>>() == small_step_result);
  enqueue<gpu<1>>([](cudaStream_t) { CHECK(current_gpu() == 1); });
  CHECK(current_gpu() == 5);
  const auto failing = [] { enqueue<gpu<1>>([](cudaStream_t) { cudaSetDevice(99); }); };
  check_mentions(message_of<device_error>(failing), {"gpu<1> (cuda:1)", "cudaErrorInvalidDevice"});
  CHECK(current_gpu() == 5);
}

TEST_CASE("without the guard the check fails") {
  CHECK(small_step<gpu<0>, gpu<1>>() == small_step_result);
  CHECK(simulator::take_violations().empty());
  simulator::ignore_set_device(true);
  check_mentions(message_of<device_error>(small_step<gpu<0>, gpu<1>>), {"gpu<1> (cuda:1)"});
  const auto violations = simulator::take_violations();
  REQUIRE(!violations.empty());
  check_mentions(violations[0], {"belongs to GPU 1", "GPU 0 is current"});
}

TEST_CASE("direct transfers between 8 GPUs do not wait") {
  check_round_of_gpus();
  CHECK(simulator::peer_copies() == 3 * 8);
}

TEST_CASE("transfers forced through the host do not wait") {
  set_variable("BERTH_PEER_COPIES", "0");
  check_round_of_gpus();
  CHECK(arrives<gpu<2>, gpu<5>>(counting(many)));
  CHECK(simulator::peer_copies() == 0);
}

TEST_CASE("copies through the host on two streams do not interfere") {
  using detail::stream_kind;
  simulator::remove_link(0, 1);
  auto& source = detail::device_for<gpu<0>>();
  auto& target = detail::device_for<gpu<1>>();
  const auto into = zeros<float, gpu<1>>({2});
  synchronize<gpu<1>>();
  const auto early = full<float, gpu<0>>({1}, 1);
  target.wait(stream_kind::collective, source.record());
  const auto late = full<float, gpu<0>>({1}, 2);
  target.wait(stream_kind::copy, source.record());
  target.copy(stream_kind::copy, into.mutable_data(), source, late.data(), sizeof(float));
  target.copy(stream_kind::collective, into.mutable_data() + 1, source, early.data(),
              sizeof(float));
  // The second copy is wanted first. It must neither overtake the first nor start it too soon.
  target.record(stream_kind::collective)->wait();
  synchronize<gpu<1>>();
  CHECK(to_vector(into) == std::vector<float>{2, 1});
}

TEST_CASE("GPUs without a link copy through the host silently") {
  simulator::remove_link(0, 1);
  CHECK(standard_error_of([] { CHECK(arrives<gpu<0>, gpu<1>>(counting(9))); }).empty());
  CHECK(simulator::peer_copies() == 0);
}

TEST_CASE("a corrupt peer link is detected and avoided") {
  simulator::corrupt_link(0, 1);
  simulator::corrupt_link(1, 0);
  const std::string warning = standard_error_of([] {
    CHECK(arrives<gpu<0>, gpu<1>>(counting(many)));
    CHECK(small_step<gpu<0>, gpu<1>>() == small_step_result);
  });
  check_mentions(warning, {"cuda:0", "cuda:1", "host memory"});
  CHECK(std::count(warning.begin(), warning.end(), '\n') == 1);
  CHECK(simulator::peer_copies() == 2);  // the two tests
  CHECK(arrives<gpu<0>, gpu<2>>(counting(9)));
  CHECK(simulator::peer_copies() == 4);
  // A link that fails only after its test shows that the damage is real.
  simulator::corrupt_link(0, 2);
  CHECK(!arrives<gpu<0>, gpu<2>>(counting(9)));
}

TEST_CASE("every direct copy arrives and not only the tested one") {
  for (std::size_t count = 2; count < 10; ++count) {
    CHECK(arrives<gpu<0>, gpu<1>>(counting(count)));
    CHECK(arrives<gpu<1>, gpu<0>>(counting(count)));
  }
  CHECK(simulator::peer_copies() == 2 + 2 * 8);
}

TEST_CASE("a pool that is opened to peers loses copies now and then") {
  cudaStream_t stream = stream_on(1);
  cudaMemPoolProps properties{};
  properties.location = {cudaMemLocationTypeDevice, 1};
  cudaMemPool_t pool = nullptr;
  REQUIRE(cudaMemPoolCreate(&pool, &properties) == cudaSuccess);
  const cudaMemAccessDesc peer{{cudaMemLocationTypeDevice, 0}, cudaMemAccessFlagsProtReadWrite};
  REQUIRE(cudaMemPoolSetAccess(pool, &peer, 1) == cudaSuccess);
  void* data = nullptr;
  REQUIRE(cudaMallocFromPoolAsync(&data, sizeof(float), pool, stream) == cudaSuccess);
  REQUIRE(cudaStreamSynchronize(stream) == cudaSuccess);
  const auto into = wrap<gpu<1>>(static_cast<float*>(data), {1});
  std::vector<float> seen;
  for (const float value : {1.0F, 2.0F, 3.0F, 4.0F}) {
    transfer(full<float, gpu<0>>({1}, value), into);
    seen.push_back(to_scalar(into));
  }
  CHECK(seen == std::vector<float>{1, 2, 0, 4});
}

TEST_CASE("a failed allocation at any point leaks nothing") {
  simulator::remove_link(2, 3);
  const auto step = [] {
    CHECK(small_step<gpu<0>, gpu<1>>() == small_step_result);
    CHECK(small_step<gpu<2>, gpu<3>>() == small_step_result);
  };
  const auto sweep = [](auto work, auto check) {
    long failed = 0;
    for (long successes = 0;; ++successes) {
      const long before = simulator::allocations();
      simulator::fail_allocations(successes);
      const std::string message = message_of<out_of_memory>(work);
      if (simulator::allocations() <= before + successes) break;
      check_mentions(message, {"gpu<", "out of memory"});
      check();
      ++failed;
    }
    simulator::fail_allocations(0, 0);
    CHECK(failed >= 10);
  };
  const auto work = [] {
    small_step<gpu<0>, gpu<1>>();
    small_step<gpu<2>, gpu<3>>();
  };
  // The first sweep also fails the opening of devices, links and handles.
  sweep(work, [] { CHECK(simulator::live_resources().device_blocks == 0); });
  step();
  const auto settled = simulator::live_resources();
  sweep(work, [&] {
    CHECK(simulator::live_resources() == settled);
    CHECK(memory_usage<gpu<0>>().in_use + memory_usage<gpu<3>>().in_use == 0);
  });
  step();
}

TEST_CASE("an allocation is tried again after the GPU has caught up") {
  synchronize<gpu<0>>();
  const long waits = simulator::host_waits();
  simulator::fail_allocations(0, 1);
  const auto x = ones<float, gpu<0>>({2});
  CHECK(simulator::host_waits() == waits + 1);
  CHECK(to_vector(x) == std::vector<float>{1, 1});
}

TEST_CASE("GPUs without memory pools reuse their blocks in stream order") {
  simulator::remove_memory_pools();
  CHECK(small_step<gpu<0>, gpu<1>>() == small_step_result);
  // Each block is freed while a copy has yet to read it, and the next request has its size.
  std::vector<tensor<float, gpu<1>>> sent(4);
  for (std::size_t i = 0; i < sent.size(); ++i)
    sent[i] = transfer<gpu<1>>(full<float, gpu<0>>({1000}, static_cast<float>(i)));
  for (std::size_t i = sent.size(); i-- > 0;)
    CHECK(to_vector(sent[i]) == std::vector(1000, static_cast<float>(i)));

  auto x = zeros<float, gpu<0>>({5000}) + 1.0F;
  const long waits = simulator::host_waits(), allocations = simulator::allocations();
  for (int i = 0; i < 20; ++i) x = x + 1.0F;
  CHECK(simulator::host_waits() == waits);
  CHECK(simulator::allocations() <= allocations + 1);
  CHECK(to_vector(x) == std::vector(5000, 21.0F));

  // When the GPU is full, the cached blocks make room.
  const std::size_t blocks = simulator::live_resources().device_blocks;
  simulator::fail_allocations(0, 1);
  CHECK(to_scalar(sum(ones<float, gpu<0>>({90000}))) == 90000);
  CHECK(simulator::live_resources().device_blocks < blocks);
  check_round_of_gpus();
}

TEST_CASE("a pointer of another GPU is refused") {
  float* data = floats_on(3, 4);
  float on_host = 0;
  check_mentions(message_of<usage_error>([&] { wrap<gpu<2>>(data, {4}); }), {"cuda:3", "gpu<2>"});
  check_mentions(message_of<usage_error>([&] { wrap<cpu<0>>(data, {4}); }), {"cuda:3", "cpu<0>"});
  check_mentions(message_of<usage_error>([&] { wrap<gpu<3>>(&on_host, {1}); }), {"host memory"});
  transfer(from_vector<float, gpu<2>>({5, 6}), wrap<gpu<3>>(data + 2, {2}));
  CHECK(to_vector(wrap<gpu<3>>(data + 3, {1})) == std::vector<float>{6});
}

TEST_CASE("a caller's stream is used after the earlier work") {
  cudaStream_t foreign = stream_on(2);
  cudaStream_t mine = stream_on(1);
  float* data = floats_on(1, 4);
  check_mentions(message_of<usage_error>([&] { use_stream<gpu<1>>(foreign); }),
                 {"cuda:2", "gpu<1>"});
  const auto x = from_vector<float, gpu<1>>({1, 2, 3, 4}, {2, 2});
  const auto squared = matmul(x, x);
  use_stream<gpu<1>>(mine);
  CHECK(stream_of<gpu<1>>() == mine);
  transfer(matmul(squared, x), wrap<gpu<1>>(data, {2, 2}));
  std::vector<float> seen(4);
  REQUIRE(cudaMemcpyAsync(seen.data(), data, 16, cudaMemcpyDeviceToHost, mine) == cudaSuccess);
  CHECK(seen == std::vector<float>{37, 54, 81, 118});
  const auto last = x + 1.0F;
  use_stream<gpu<1>>();
  REQUIRE(cudaStreamDestroy(mine) == cudaSuccess);
  CHECK(to_vector(matmul(last, x)) == std::vector<float>{11, 16, 19, 28});
}

TEST_CASE("small uploads do not wait behind large ones") {
  const auto large = counting(2 * many);
  const auto first = from_vector<float, gpu<0>>(large);
  const long waits = simulator::host_waits();
  std::vector<tensor<float, gpu<0>>> batches(100);
  for (std::size_t i = 0; i < 100; ++i)
    batches[i] = from_vector<float, gpu<0>>(std::vector(50'000, large[i]));
  CHECK(simulator::host_waits() == waits);
  CHECK(std::ranges::equal(to_vector(first), large));
  for (std::size_t i = 0; i < 100; ++i) CHECK(to_vector(batches[i]).back() == large[i]);
}

TEST_CASE("dropping a transfer's source does not hold up its device") {
  const auto into = zeros<float, gpu<1>>({4});
  transfer(ones<float, gpu<0>>({4}), into);
  void* flag = nullptr;
  REQUIRE(cudaHostAlloc(&flag, 1, 0) == cudaSuccess);
  *static_cast<char*>(flag) = 0;
  const auto* byte = floats_on(1, 1);
  REQUIRE(cudaMemcpyAsync(flag, byte, 1, cudaMemcpyDeviceToHost, stream_of<gpu<1>>()) ==
          cudaSuccess);
  // This copy is behind the flag, and its source is dropped at once.
  transfer(full<float, gpu<0>>({4}, 2), into);
  CHECK(to_vector(ones<float, gpu<0>>({1})) == std::vector<float>{1});
  CHECK(*static_cast<char*>(flag) == 0);
  CHECK(to_vector(into) == std::vector<float>(4, 2));
  CHECK(*static_cast<char*>(flag) != 0);
}

TEST_CASE("timed events are on the host's clock") {
  auto& place = detail::device_for<gpu<4>>();
  const double before = detail::steady_seconds();
  const auto point = place.record(detail::stream_kind::compute, true);
  const double after = detail::steady_seconds();
  std::this_thread::sleep_for(std::chrono::seconds(1));
  CHECK(point->seconds() > before - 0.001);
  CHECK(point->seconds() < after + 0.5);
}

TEST_CASE("a read that no event orders is reported") {
  auto x = ones<float, gpu<0>>({1});
  cudaStream_t other = stream_on(0);
  float seen = 0;
  CHECK(cudaMemcpyAsync(&seen, x.data(), 4, cudaMemcpyDeviceToHost, other) != cudaSuccess);
  CHECK(seen != 1);
  const auto violations = simulator::take_violations();
  REQUIRE(violations.size() == 1);
  check_mentions(violations[0], {"nothing orders it"});
}
