// The CUDA skeletons, and that the emulation notices what a GPU would.
#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/launch.hpp>
#include <berth/tensor/binding.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <cooperative_groups.h>

#include <simulator/simulator.hpp>
#include <support/test.hpp>

using namespace berth;
using namespace berth::detail;

namespace {

template <class D = gpu<0>>
cuda_device& test_device() {
  return static_cast<cuda_device&>(device_for<D>());
}

/// A run of threads. Joining is associative but not commutative, and its size is no whole word.
struct run {
  std::int16_t first = 0, last = 0, gaps = 0;
};

/// Writes, for each thread, the last thread of the block and the gaps in two reductions.
struct joining_kernel {
  static constexpr const char* name = "joining";
  static constexpr bool by_row = true;
  static constexpr int max_threads = summary_threads;
  int* out;
  i64 columns;

  grid extent() const { return {2, columns}; }

  void operator()(const cuda_team& team, i64 row) const {
    const auto join = [](run a, run b) {
      return run{a.first, b.last,
                 static_cast<std::int16_t>(a.gaps + b.gaps + b.first - a.last - 1)};
    };
    const auto self = static_cast<std::int16_t>(threadIdx.x);
    const run once = team.reduce(run{self, self, 0}, join);
    const run again = team.reduce(run{self, self, 1}, join);
    out[row * 1024 + self] = once.gaps == 0 && once.first == 0 ? once.last + again.gaps : -1;
  }
};

bool take_short_rows(cuda_device& /*target*/, const joining_kernel& kernel) {
  return kernel.columns == 1;
}

/// Each block reads the dynamic shared memory of the next one in its cluster.
__global__ void rotate_in_cluster(int* out, bool stay) {
  const auto cluster = cooperative_groups::this_cluster();
  int* mine = dynamic_shared<int>();
  __shared__ int offset;
  mine[threadIdx.x] = static_cast<int>(threadIdx.x);
  if (threadIdx.x == 0) offset = static_cast<int>(100 * blockIdx.x);
  cluster.sync();
  const auto next = static_cast<int>((cluster.block_rank() + 1) % cluster.num_blocks());
  out[blockIdx.x * 2 + threadIdx.x] =
      *cluster.map_shared_rank(&offset, next) + cluster.map_shared_rank(mine, next)[threadIdx.x];
  if (stay) cluster.sync();
}

__global__ void write_at(view out, int at) { out.as<int>()[at] = 1; }

__global__ void part_ways() {
  if (threadIdx.x == 0)
    __syncthreads();
  else
    __syncwarp();
}

void check_violation(const std::string& words) {
  const auto violations = simulator::take_violations();
  REQUIRE(!violations.empty());
  testing::check_mentions(violations[0], {words});
}

}  // namespace

TEST_CASE("a team reduces in order and gives every thread the result") {
  register_launcher<joining_kernel, take_short_rows>();
  // The hand-written launcher takes rows of one column, and starts no thread.
  for (const auto& [columns, threads] :
       {std::pair{0, 32}, {1, 0}, {257, 64}, {700, 96}, {8192, 1024}, {8200, 544}}) {
    auto out = zeros<int, gpu<0>>({2, 1024});
    const joining_kernel kernel{.out = out.mutable_data(), .columns = columns};
    launch_listed(test_device(), kernel);
    std::vector<int> want(2048);
    for (const int row : {0, 1024}) std::fill_n(want.begin() + row, threads, 2 * threads - 1);
    CHECK(to_vector(out) == want);
  }
}

TEST_CASE("the blocks of a cluster share memory") {
  auto out = zeros<int, gpu<1>>({12});
  auto& target = test_device<gpu<1>>();
  REQUIRE(compiled_for(target, rotate_in_cluster, 90));
  CHECK(!compiled_for(target, rotate_in_cluster, 100));
  launch_kernel(target, rotate_in_cluster, {6, 2, 100'000, 3}, out.mutable_data(), true);
  CHECK(to_vector(out) == std::vector{100, 101, 200, 201, 0, 1, 400, 401, 500, 501, 300, 301});
  launch_kernel(target, rotate_in_cluster, {6, 2, 8, 3}, out.mutable_data(), false);
  CHECK_THROWS_AS(synchronize<gpu<1>>(), device_error);
  check_violation("may not be running");
}

TEST_CASE("the environment can lower the capability") {
  REQUIRE(setenv("BERTH_CUDA_CAPABILITY", "75", 1) == 0);  // NOLINT(concurrency-mt-unsafe)
  CHECK(test_device().capability() == 75);
  CHECK(compiled_for(test_device(), part_ways, 75));
  CHECK(!compiled_for(test_device(), part_ways, 80));
}

TEST_CASE("a kernel's faults are noticed") {
  auto out = empty<int, gpu<0>>({4});
  const view target{out.mutable_data(), dtype::i32};
  CHECK(to_vector(out) == std::vector(4, -1));
  launch_kernel(test_device(), part_ways, {1, 32});
  CHECK_THROWS_AS(synchronize<gpu<0>>(), device_error);
  check_violation("different barriers");
  launch_kernel(test_device(), write_at, {}, target, 4);
  out = {};
  CHECK_THROWS_AS(synchronize<gpu<0>>(), device_error);
  check_violation("outside this block");
}

TEST_CASE("another GPU's pointer inside a kernel's argument is noticed") {
#if __has_builtin(__builtin_clear_padding)
  auto out = empty<int, gpu<0>>({4});
  const view target{out.mutable_data(), dtype::i32};
  CHECK_THROWS_AS(launch_kernel(test_device<gpu<1>>(), write_at, {}, target, 0), device_error);
  check_violation("belongs to GPU 0");
#else
  testing::skip("this compiler cannot clear a struct's padding, so structs are not searched");
#endif
}

TEST_CASE("kernels can be switched off") {
  simulator::run_kernels(false);
  CHECK(to_vector(ones<float, gpu<0>>({2})) == std::vector<float>{0, 0});
  simulator::run_kernels(true);
  CHECK(to_vector(ones<float, gpu<0>>({2})) == std::vector<float>{1, 1});
}
