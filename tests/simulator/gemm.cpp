// GEMMs on GPUs whose cuBLAS refuses bf16.
#include <berth/detail/backend/multiply.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/binding.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <simulator/simulator.hpp>
#include <support/test.hpp>

using namespace berth;
using detail::i64;

namespace {

struct gemm_shape {
  i64 batch, m, n, k;
  bool flip_a = false, flip_b = false;
  float beta = 0;
};

/// Whole numbers from -3 to 3, so that sums in float are exact in any order. The matrices lie
/// inside larger ones, and `whole` gets those.
template <class T, class D>
detail::array operand(tensor<T, D>& whole, i64 batch, i64 rows, i64 columns, bool flip) {
  if (flip) std::swap(rows, columns);
  std::vector<float> values(static_cast<std::size_t>(batch * (rows + 1) * (columns + 3)));
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<float>(static_cast<int>(i * i / 5 % 7) - 3);
  whole = from_vector<T, D>(values, {batch, rows + 1, columns + 3});
  const auto part = slice(slice(whole, 1, 0, rows), 2, 1, 1 + columns);
  const detail::array& stored = detail::access::of(part).value;
  return flip ? detail::transposed(stored) : stored;
}

/// The product of bf16 operands, with the elements around it.
template <class Result, class D>
std::vector<double> gemm_on(const gemm_shape& size) {
  tensor<bf16, D> a, b;
  tensor<Result, D> c;
  detail::multiply_into(operand(c, size.batch, size.m, size.n, false),
                        operand(a, size.batch, size.m, size.k, size.flip_a),
                        operand(b, size.batch, size.k, size.n, size.flip_b), 0.5F, size.beta);
  return testing::doubles(to_vector(c));
}

/// The shapes pass a panel's edge in each extent.
template <class Result>
void check_against_cpu() {
  for (const gemm_shape& size : {
           gemm_shape{.batch = 1, .m = 5, .n = 7, .k = 9},
           {.batch = 3, .m = 5, .n = 7, .k = 9, .flip_a = true, .beta = 2},
           {.batch = 2, .m = 2051, .n = 3, .k = 4, .flip_a = true, .flip_b = true, .beta = 1},
           {.batch = 2, .m = 3, .n = 2051, .k = 4, .flip_b = true},
           {.batch = 1, .m = 4, .n = 5, .k = 4101, .beta = -1},
           {.batch = 1, .m = 4, .n = 5, .k = 2049, .flip_a = true, .flip_b = true},
           {.batch = 300, .m = 2, .n = 3, .k = 2048},
       }) {
    INFO(size.batch, " of ", size.m, " x ", size.k, " x ", size.n);
    const bool same = gemm_on<Result, gpu<1>>(size) == gemm_on<Result, cpu<0>>(size);
    CHECK(same);
  }
}

}  // namespace

TEST_CASE("an sm_75 GPU multiplies bf16 into float") {
  simulator::present_gpus("75");
  CHECK(compute_capability<gpu<1>>() == 75);
  check_against_cpu<float>();
  CHECK(simulator::blas_gemms().bf16 == 0);
  // What cuBLAS takes is not widened.
  const long widened = simulator::blas_gemms().f32;
  check_against_cpu<bf16>();
  CHECK(simulator::blas_gemms().f32 == widened);
}

TEST_CASE("bf16 GEMMs work where cuBLAS refuses them all") {
  simulator::present_gpus("75");
  simulator::refuse_bf16();
  check_against_cpu<bf16>();
  CHECK(simulator::blas_gemms().bf16 == 0);
}

TEST_CASE("an sm_80 GPU widens nothing") {
  simulator::present_gpus("80");
  gemm_on<float, gpu<0>>({.batch = 1, .m = 5, .n = 7, .k = 9});
  CHECK(simulator::blas_gemms().f32 == 0);
}

TEST_CASE("a widened GEMM takes bounded memory and does not wait") {
  simulator::present_gpus("75");
  simulator::refuse_bf16();
  simulator::run_kernels(false);
  const auto x = empty<bf16, gpu<0>>({2, 4100, 4100});
  const auto y = empty<bf16, gpu<0>>(x.shape());
  const auto multiply = [&] {
    using detail::access;
    detail::multiply_into(access::of(y).value, access::of(x).value, access::of(x).value);
  };
  const std::size_t before = simulator::peak_bytes(0);
  const long waits = simulator::host_waits();
  multiply();
  CHECK(simulator::host_waits() == waits);
  CHECK(simulator::peak_bytes(0) - before <= 48 << 20);
  CHECK(simulator::live_resources().device_blocks == 2);
  simulator::fail_allocations(0);
  testing::check_mentions(testing::message_of<out_of_memory>(multiply), {"gpu<0>", "bf16"});
}
