// Classes that berth cannot look into. A specialization must be global, so they are in a header.
#pragma once

#include <berth/nn/linear.hpp>

#include <string>

namespace testing {

class tokenizer {
 public:
  const std::string& name() const { return name_; }

 private:
  std::string name_ = "bytes";
};

template <class D>
class constructed_layer {
 public:
  BOOST_HANA_DEFINE_STRUCT(constructed_layer, (berth::linear<float, D>, inner));

  explicit constructed_layer(int width) : inner(berth::make_linear<float, D>(width, width, 1)) {}

 private:
  std::string note_;
};

}  // namespace testing

template <>
inline constexpr bool berth::hides_no_tensor<testing::tokenizer> = true;

template <class D>
inline constexpr bool berth::hides_no_tensor<testing::constructed_layer<D>> = true;
