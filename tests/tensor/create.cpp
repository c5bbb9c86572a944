#include <berth/berth.hpp>

#include <sstream>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using numbers = std::vector<double>;

namespace {

template <class X>
std::string printed(const X& x) {
  std::ostringstream out;
  out << x;
  return out.str();
}

}  // namespace

DEVICE_TEST("a tensor holds what it was made from") {
  CHECK(values_of(zeros<f16, D>({2})) == numbers{0, 0});
  CHECK(values_of(full<bf16, D>({1, 2}, 1.5F)) == numbers{1.5, 1.5});
  CHECK(values_of(arange<std::uint8_t, D>(3)) == numbers{0, 1, 2});
  CHECK(to_scalar(full<std::int64_t, D>({}, INT64_MAX)) == INT64_MAX);
  CHECK(to_vector(from_vector<bool, D>({true, false})) == std::vector{true, false});
  CHECK(to_vector(from_vector<float, D>({})).empty());
  const auto x = empty<float, D>({2, 3, 4});
  CHECK(x.strides() == shape{12, 4, 1});
  CHECK(x.size() == 24);
  CHECK(x.rank() == 3);
}

DEVICE_TEST("from_vector has read its values when it returns") {
  std::vector<float> values(10'000);
  auto total = zeros<float, D>({10'000});
  for (int round = 1; round <= 20; ++round) {
    std::fill(values.begin(), values.end(), static_cast<float>(round));
    total += from_vector<float, D>(values);
  }
  CHECK(values_of(total) == numbers(10'000, 210));
}

DEVICE_TEST("a tensor that cannot be made or read says why") {
  check_mentions(message_of<usage_error>([] { from_vector<float, D>({1, 2, 3}, {2, 2}); }),
                 {"from_vector", "3 values", "[2, 2]"});
  check_mentions(message_of<usage_error>([] { zeros<float, D>({2, -1}); }), {"negative"});
  check_mentions(message_of<usage_error>([] { to_scalar(zeros<float, D>({2})); }),
                 {"to_scalar", "[2]"});
  check_mentions(message_of<usage_error>([] { tensor<float, D>() + 1; }), {"no value"});
}

DEVICE_TEST("random tensors depend on the seed alone, and have the moments asked for") {
  const shape extents{20'000};
  const auto normal = random_normal<float, D>(extents, 7, 3, 2);
  CHECK(values_of(normal) == values_of(random_normal<float, Other>(extents, 7, 3, 2)));
  CHECK(largest_error(values_of(normal),
                      values_of(random_normal<float, cpu<0>>(extents, 7, 3, 2))) < 1e-4);
  // Each bound is four standard errors.
  const auto z = (normal - 3) / 2;
  CHECK(std::abs(to_scalar(mean(z))) < 0.029);
  CHECK(std::abs(to_scalar(mean(z * z)) - 1) < 0.04);
  CHECK(std::abs(to_scalar(mean(abs(z) > 2)) - 0.0455) < 0.006);
  CHECK(std::abs(to_scalar(mean(z * random_normal<float, D>(extents, 8)))) < 0.029);
  CHECK(std::abs(to_scalar(mean(slice(z, 0, 1, 20'000) * slice(z, 0, 0, -1)))) < 0.029);

  const auto uniform = random_uniform<float, D>(extents, 7, -1, 3);
  CHECK(to_scalar(amin(uniform)) >= -1);
  CHECK(to_scalar(amax(uniform)) <= 3);
  CHECK(std::abs(to_scalar(mean(uniform < 0)) - 0.25) < 0.013);
  CHECK(values_of(random_uniform<bf16, D>(extents, 7, -1, 3)) == values_of(cast<bf16>(uniform)));
}

DEVICE_TEST("printing shows the type, the shape, the device and the elements") {
  const std::string on = " on " + device_name<D>() + "\n";
  CHECK(printed(transpose(from_vector<bf16, D>({1, 2.5F, -3, 4}, {2, 2}))) ==
        "bf16 [2, 2]" + on + "[[1, -3],\n [2.5, 4]]");
  CHECK(printed(arange<std::int64_t, D>(100)) == "i64 [100]" + on + "[0, 1, 2, ..., 97, 98, 99]");
  CHECK(printed(reshape(arange<std::int8_t, D>(9), {9, 1})) ==
        "i8 [9, 1]" + on + "[[0],\n [1],\n [2],\n ...,\n [6],\n [7],\n [8]]");
  CHECK(printed(full<float, D>({}, 0.25F)) == "f32 []" + on + "0.25");
  CHECK(printed(zeros<bool, D>({2, 0})) == "bool [2, 0]" + on + "[[],\n []]");
  CHECK(printed(tensor<float, D>()) == "tensor without a value");
}

DEVICE_TEST("wrap uses the caller's memory in place") {
  const auto owner = arange<float, D>(6);
  const auto columns = wrap<D>(owner.mutable_data(), {3, 2}, {1, 3});
  CHECK(columns.data() == owner.data());
  CHECK(values_of(columns) == numbers{0, 3, 1, 4, 2, 5});
  transfer(ones<float, Other>({2}), wrap<D>(owner.mutable_data() + 1, {2}));
  CHECK(values_of(owner) == numbers{0, 1, 1, 3, 4, 5});

  // A gradient in the caller's memory is read, never adopted and added to.
  const auto x = trainable(zeros<float, D>({6}));
  for (int round = 0; round < 2; ++round) backward(x, wrap<D>(owner.mutable_data(), {6}));
  CHECK(values_of(owner) == numbers{0, 1, 1, 3, 4, 5});
  CHECK(values_of(x.grad()) == numbers{0, 2, 2, 6, 8, 10});
}

DEVICE_TEST("wrap checks the pointer against the tag") {
  const auto owner = zeros<float, D>({4});
  check_mentions(message_of<usage_error>([&] { wrap<cpu<1>>(owner.mutable_data() + 3, {1}); }),
                 {"wrap", "cpu<1>", "transfer"});
  check_mentions(message_of<usage_error>([] { wrap<D, float>(nullptr, {1}); }), {"null"});
  check_mentions(message_of<usage_error>([&] { wrap<D>(owner.mutable_data(), {2}, {-1}); }),
                 {"stride", "[-1]"});
  if constexpr (Gpu<D>) {
    float host = 0;
    check_mentions(message_of<usage_error>([&] { wrap<D>(&host, {1}); }),
                   {"host memory", "gpu<0>"});
  }
}

TEST_CASE("wrapped host memory is up to date, and may be freed, once its tensor is gone") {
  std::vector<float> host(50'000, 1);
  const auto doubled = wrap<cpu<0>>(host.data(), {host.size()}) * 2;
  transfer(transfer<cpu<1>>(doubled) + 1, wrap<cpu<0>>(host.data(), {host.size()}));
  CHECK(host == std::vector<float>(50'000, 3));
}
