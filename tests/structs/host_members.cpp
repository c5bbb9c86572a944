// Host data beside a struct's tensors neither hides them nor gets in the way.
#include <berth/nn/parameters.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include "support/test.hpp"

using namespace berth;

namespace {

using floats = tensor<float, cpu<0>>;

template <class D>
struct with_constant {
  BOOST_HANA_DEFINE_STRUCT(with_constant, (tensor<float, D>, weight));
  const float epsilon = 1e-5F;
};

const std::vector<int> usual_heads{12};

template <class D>
struct with_reference {
  tensor<float, D> weight;
  const std::vector<int>& heads = usual_heads;
};

struct with_sizes {
  floats weight;
  std::vector<int> sizes;

  auto begin() const { return sizes.begin(); }
  auto end() const { return sizes.end(); }
};

// NOLINTBEGIN(bugprone-crtp-constructor-accessibility): `module` has to stay an aggregate
template <class Self>
struct module_base {
  bool training = true;

  parameter_list parameters() const { return static_cast<const Self&>(*this).list(); }
};
// NOLINTEND(bugprone-crtp-constructor-accessibility)

struct module : module_base<module> {
  floats weight;

  parameter_list list() const { return berth::parameters(weight, "weight"); }
};

}  // namespace

TEST_CASE("transfer keeps a constant, and refuses a reference that has a default") {
  const auto x = ones<float, cpu<0>>({2});
  const with_constant<cpu<1>> moved = transfer<cpu<1>>(with_constant<cpu<0>>{x, 0.5F});
  CHECK(moved.epsilon == 0.5F);
  CHECK(to_vector(moved.weight) == to_vector(x));
  testing::check_usage_error([&] { transfer<cpu<1>>(with_reference<cpu<0>>{x}); },
                             {"with_reference", "a reference"});
}

TEST_CASE("parameters finds a tensor beside a range of host data, and one that a base lists") {
  const floats weight = trainable(ones<float, cpu<0>>({2}));
  CHECK(parameters(with_sizes{weight, {1, 2}}).size() == 1);
  const parameter_list listed = parameters(module{{}, weight});
  REQUIRE(listed.size() == 1);
  CHECK(listed[0].name() == "weight");
}
