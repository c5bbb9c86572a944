// How the CUDA back end's parts get into its tables. Each case runs in a process of its own.
#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/map.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <support/test.hpp>

using namespace berth;
using namespace berth::detail;

namespace {

// This file is linked before the back end's, so its globals are made before theirs.
const int gpus_before_main = gpu_count();
const bool kernels_before_main =
    backend_of(device_kind::gpu).launchers.contains(key_of<iota_kernel>());

struct namesake_kernel {
  static constexpr const char* name = iota_kernel::name;
  static constexpr bool by_row = false;
  int* out;

  BERTH_HOST_DEVICE grid extent() const { return {1, 1}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& /*team*/, i64 /*row*/, i64 /*column*/) const {
    *out = 7;
  }
};

}  // namespace

TEST_CASE("a global of the program sees the GPUs") {
  CHECK(gpus_before_main == 8);
  CHECK(kernels_before_main);
}

TEST_CASE("two kernels of one name each run their own body") {
  register_kernels<iota_kernel>();  // as a second file that includes the same part does
  auto x = arange<int, gpu<0>>(2);
  const auto run_namesake = [&] {
    launch(device_for<gpu<0>>(), namesake_kernel{.out = x.mutable_data()});
  };
  testing::check_mentions(testing::message_of<device_error>(run_namesake),
                          {"'iota'", "not in this program"});
  register_kernels<namesake_kernel>();
  run_namesake();
  CHECK(to_vector(x) == std::vector{7, 1});
  CHECK(to_vector(arange<int, gpu<0>>(2)) == std::vector{0, 1});
}
