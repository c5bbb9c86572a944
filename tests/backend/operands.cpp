// Below the typed layer, all queued work still checks its operands' devices.
#include <berth/berth.hpp>
#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/multiply.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

DEVICE_TEST("a launch, a GEMM and a copy refuse another device's operand, and name both devices") {
  using namespace berth::detail;
  const array own = filled(device_for<D>(), dtype::f32, {2, 2}, 1.0F);
  const array stray = filled(device_for<Other>(), dtype::f32, {2, 2}, 2.0F);
  const array out = copied(own, dtype::f32);
  const auto refused = [](const std::function<void()>& work) {
    check_usage_error(work, {device_name<D>(), device_name<Other>()});
  };
  refused([&] { map_into(out, formula::add, own, stray); });
  refused([&] { map_into(out, formula::add, stray, own); });
  refused([&] { multiply_into(out, own, stray); });
  refused([&] { multiply_into(out, stray, stray); });
  refused([&] { assign(out, stray); });
  refused([&] { assign(out, transposed(stray)); });
  refused([&] { rms_norm_variable(own, {reshaped(sliced(stray, 0, 0, 1), {2})}); });
  CHECK(values_of(out) == std::vector(4, 1.0));
}

DEVICE_TEST("an erased value becomes a typed one only on its own device") {
  using detail::access;
  const auto x = ones<float, Other>({2, 64});
  const auto refused = [](const std::function<void()>& work) {
    check_usage_error(work, {device_name<D>(), device_name<Other>()});
  };
  refused([&] { access::make<float, D>(access::of(x)); });
  refused([&] { access::typed<weight<float, D>>(access::of(weight<float, Other>(x))); });
  refused([&] { access::typed<quantized<D>>(access::of(quantize(x, quant_format::nf4))); });
  refused([&] { access::typed<sharded<float, D, Other>>(access::of(shard<Other, D>(x, 0))); });
  refused([&] {
    const detail::erased_device_scope scope(detail::device_for<D>());
    detail::retagged<detail::erased_device>(x);
  });
}

DEVICE_TEST("pointers that lead to no launch do not count against the next one") {
  const auto x = ones<float, D>({2});
  CHECK(x.data() == x.mutable_data());
  CHECK(to_scalar(ones<float, Other>({})) == 1);
  check_usage_error(
      [&] {
        detail::access::of(x).value.read();
        detail::fail("abandoned");
      },
      {"abandoned"});
  CHECK(to_scalar(ones<float, Other>({})) == 1);
}
