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
const int cards_before_main = gpu_count();
const bool kernels_before_main = cuda_backend().launchers.contains(iota_kernel::name);

struct namesake_kernel : pack_kernel {
  static constexpr const char* name = iota_kernel::name;

  BERTH_HOST_DEVICE grid extent() const { return {1, 1}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& /*team*/, i64 /*row*/, i64 /*column*/) const {}
};

}  // namespace

TEST_CASE("a global of the program sees the GPUs") {
  CHECK(cards_before_main == 8);
  CHECK(kernels_before_main);
}

TEST_CASE("two kernels of one name are refused") {
  register_kernels<iota_kernel>();  // as a second file that includes the same part does
  CHECK(to_vector(arange<int, gpu<0>>(2)) == std::vector{0, 1});
  register_kernels<namesake_kernel>();
  testing::check_mentions(testing::message_of<device_error>([] { arange<int, gpu<0>>(2); }),
                          {"two CUDA kernels", "'iota'", "iota_kernel", "namesake_kernel"});
}
