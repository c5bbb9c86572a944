// Allocators, Thrust, DLPack, NVTX and users' kernels on simulated GPUs.
#include <berth/interop/allocator.hpp>
#include <berth/interop/nvtx.hpp>
#include <berth/interop/thrust.cuh>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/tensor/host.hpp>

#include <nvtx3/nvToolsExt.h>
#include <thrust/memory.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>

#include <simulator/caller.hpp>
#include <simulator/simulator.hpp>
#include <support/test.hpp>

#include "../../examples/interop/softplus.cuh"

#ifdef BERTH_TEST_DLPACK
#include <berth/detail/backend/kernels/map.hpp>
#include <berth/interop/dlpack.hpp>

#include <thread>
#endif

using namespace berth;
using testing::check_mentions;
using testing::current_gpu;
using testing::message_of;
using testing::stream_on;

namespace {

/// A stream-ordered pool of the caller's, which the simulator faults on the wrong GPU or order.
allocator pool_on(int gpu_index, int& live) {
  cudaMemPoolProps properties{};
  properties.location.id = gpu_index;
  cudaMemPool_t pool = nullptr;
  REQUIRE(cudaSetDevice(gpu_index) == cudaSuccess);
  REQUIRE(cudaMemPoolCreate(&pool, &properties) == cudaSuccess);
  REQUIRE(cudaSetDevice(0) == cudaSuccess);
  return {[pool, &live](std::size_t bytes, cudaStream_t stream) {
            void* data = nullptr;
            if (cudaMallocFromPoolAsync(&data, bytes, pool, stream) == cudaSuccess) ++live;
            return data;
          },
          [&live](void* data, std::size_t, cudaStream_t stream) {
            if (cudaFreeAsync(data, stream) == cudaSuccess) --live;
          }};
}

std::string ranges;  // as a profiler sees them

template <class Policy, class X>
concept Iterates = requires(Policy policy, X x) { policy.begin(x); } ||
                   requires(Policy policy, X x) { policy.cbegin(x); };
static_assert(Iterates<thrust_policy<gpu<1>>, tensor<float, gpu<1>>>);
static_assert(!Iterates<thrust_policy<gpu<1>>, tensor<float, gpu<0>>>);
static_assert(!Iterates<thrust_policy<cpu<0>>, tensor<float, gpu<0>>>);

}  // namespace

/// What NVTX calls in a profiler's library.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  const auto push = [](const char* name) { return (ranges += std::string(name) + "(", 0); };
  const auto pop = [] { return (ranges += ")", 0); };
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(+push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(+pop);
  return 1;
}

TEST_CASE("NVTX ranges reach a profiler only while they are on") {
  // The empty path is this program.
  REQUIRE(setenv("NVTX_INJECTION64_PATH", "", 1) == 0);  // NOLINT(concurrency-mt-unsafe)
  const auto step = [] {
    const nvtx_range range("step");
    const auto x = from_vector<float, gpu<0>>({1, 2, 3, 4}, {2, 2});
    to_vector(transfer<gpu<1>>(clone(matmul(x, x) + x)));
  };
  step();
  CHECK(ranges.empty());
  enable_nvtx();
  step();
  const std::string map = detail::map_kernel<float>::name;
  CHECK(ranges == "step(upload()gemm()" + map + "()copy()transfer()download())");
  ranges.clear();
  {
    const nvtx_range open("open");
    enable_nvtx(false);
    step();
  }
  CHECK(ranges == "open()");
}

TEST_CASE("the caller's allocator is used on its GPU and in stream order") {
  int live = 0;
  use_allocator<gpu<1>>(pool_on(1, live));
  const auto round = [] {
    const auto there = transfer<gpu<1>>(full<float, gpu<0>>({4}, 3));
    return transfer<gpu<0>>(there * there);
  };
  round();  // the links' tests wait
  const long waits = simulator::host_waits();
  const auto back = round();
  auto kept = ones<float, gpu<1>>({4});
  CHECK(simulator::host_waits() == waits);
  CHECK(live == 1);
  CHECK(memory_usage<gpu<1>>().in_use == 16);
  CHECK(to_vector(back) == std::vector<float>(4, 9));

  simulator::fail_allocations(0, 1);
  check_mentions(message_of<out_of_memory>([&] { kept + kept; }), {"gpu<1>", "returned null"});
  CHECK(to_vector(kept + kept) == std::vector<float>(4, 2));
  use_allocator<gpu<1>>();
  const auto pooled = kept + kept;
  kept = {};
  CHECK(live == 0);

  alignas(16) static char host[16];
  use_allocator<gpu<1>>(
      {[](std::size_t, cudaStream_t) { return host; }, [](void*, std::size_t, cudaStream_t) {}});
  check_mentions(message_of<usage_error>([] { ones<float, gpu<1>>({4}); }), {"not on that GPU"});
}

TEST_CASE("a Thrust policy has its device's GPU and stream and pool") {
  const auto other = ones<float, gpu<0>>({1});
  const auto x = ones<float, gpu<1>>({2, 3});
  const long waits = simulator::host_waits();
  const auto count = with_thrust<gpu<1>>([&](const auto& given) {
    auto policy = given;
    CHECK(current_gpu() == 1);
    CHECK(thrust::cuda_cub::stream(policy) == stream_of<gpu<1>>());
    CHECK(thrust::cuda_cub::synchronize_optional(policy) == cudaSuccess);
    const auto scratch = thrust::get_temporary_buffer<int>(policy, 100);
    CHECK(memory_usage<gpu<1>>().in_use == 24 + 400);
    thrust::return_temporary_buffer(policy, scratch.first, scratch.second);
    CHECK(memory_usage<gpu<1>>().in_use == 24);
    CHECK(policy.cbegin(x).get() == x.data());
    check_mentions(message_of<usage_error>([&] { policy.begin(transpose(x)); }),
                   {"[1, 3]", "contiguous"});
    return policy.end(x) - policy.begin(x);
  });
  CHECK(count == 6);
  CHECK(current_gpu() == 0);
  CHECK(simulator::host_waits() == waits);
}

TEST_CASE("Thrust runs on a CPU device after its queued work") {
  enqueue<cpu<1>>([] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); });
  const auto x = transfer<cpu<0>>(5.0F - arange<float, cpu<1>>(5));
  CHECK(with_thrust<cpu<0>>([&](const auto& policy) {
          thrust::sort(policy, policy.begin(x), policy.end(x));
          return thrust::reduce(policy, policy.cbegin(x), policy.cend(x));
        }) == 15);
  CHECK(to_vector(x) == std::vector<float>{1, 2, 3, 4, 5});
}

TEST_CASE("the example's own kernels differentiate on a second GPU") {
  const auto x = trainable(random_normal<float, gpu<1>>({3, 100}, 1, 0, 5));
  const auto y = transpose(softplus(transpose(x)));
  backward(sum(y * 3.0F));
  std::vector<double> values, gradients;
  for (const double value : to_vector(x)) {
    values.push_back(std::log(1 + std::exp(value)));
    gradients.push_back(3 * std::exp(value - values.back()));
  }
  CHECK(testing::relative_error(testing::doubles(to_vector(y)), values) < 1e-6);
  CHECK(testing::relative_error(testing::doubles(to_vector(x.grad())), gradients) < 1e-6);
  CHECK(simulator::gpus_with_context() == std::vector{1});
}

// CMake does not list a case under this name of the macro, and adds it only if there is dlpack.h.
#ifdef BERTH_TEST_DLPACK
DOCTEST_TEST_CASE("DLPack orders the streams of both sides") {
  bind_devices("cuda:1,cuda:2");
  cudaStream_t foreign = stream_on(2);
  cudaStream_t theirs = stream_on(1);
  const auto fill = [&](void* data) { return cudaMemsetAsync(data, 1, 16, theirs); };
  static cudaStream_t freed_on = theirs;
  std::int64_t extent = 4;
  DLManagedTensor in{{nullptr, {kDLCUDA, 1}, 1, {kDLInt, 32, 1}, &extent, nullptr, 0},
                     nullptr,
                     [](DLManagedTensor* done) { cudaFreeAsync(done->dl_tensor.data, freed_on); }};
  REQUIRE(cudaMalloc(&in.dl_tensor.data, 16) == cudaSuccess);
  REQUIRE(fill(in.dl_tensor.data) == cudaSuccess);
  check_mentions(message_of<usage_error>([&] { from_dlpack<int, gpu<1>>(&in); }),
                 {"on cuda:1, not on gpu<1> (cuda:2)"});
  check_mentions(message_of<usage_error>([&] { from_dlpack<int, gpu<0>>(&in, foreign); }),
                 {"from_dlpack: the stream is on cuda:2"});

  const long waits = simulator::host_waits();
  const auto twice = from_dlpack<int, gpu<0>>(&in, theirs) * 2;
  DLManagedTensor* out = to_dlpack(twice + 1, theirs);
  CHECK(out->dl_tensor.device.device_id == 1);
  void* seen = nullptr;
  REQUIRE(cudaSetDevice(1) == cudaSuccess);
  REQUIRE(cudaHostAlloc(&seen, 16, 0) == cudaSuccess);
  REQUIRE(cudaMemcpyAsync(seen, out->dl_tensor.data, 16, cudaMemcpyDeviceToHost, theirs) ==
          cudaSuccess);
  out->deleter(out);
  CHECK(simulator::host_waits() == waits);
  REQUIRE(cudaStreamSynchronize(theirs) == cudaSuccess);
  CHECK(static_cast<int*>(seen)[3] == 0x02020203);
  synchronize<gpu<0>>();
}
#endif
