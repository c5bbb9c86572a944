// Types that berth must refuse. check.cmake reads each "expect" line: a type, and words of the fix.
#include <berth/nn/model_file.hpp>
#include <berth/parallel/pipeline.hpp>

#include <queue>

using namespace berth;
using near = tensor<float, cpu<0>>;
using far = tensor<float, cpu<1>>;

template <class D>
struct base {
  BOOST_HANA_DEFINE_STRUCT(base, (tensor<float, D>, a));
};

// expect: adds_a_tensor: make a base that has any a member
struct adds_a_tensor : base<cpu<0>> {
  near b;
};

// expect: lists_only_its_own: make a base that has any a member
struct lists_only_its_own : base<cpu<0>> {
  BOOST_HANA_DEFINE_STRUCT(lists_only_its_own, (near, b));
};

// expect: keeps_private: Declare them with BOOST_HANA_DEFINE_STRUCT
template <class D, int N>
class keeps_private {
  tensor<float, D> a_;
};

struct lists_itself : base<cpu<0>> {
  parameter_list parameters() const { return berth::parameters(a); }
};

// expect: inherits_a_list: make a base that has any a member
struct inherits_a_list : lists_itself {
  near b;
};

// expect: std::queue: Declare them with BOOST_HANA_DEFINE_STRUCT

// expect: nameless: has no name for
struct nameless {
  near a;
};

// expect: fixed: Make the device a template parameter
struct fixed {
  std::array<near, 2> a;
};

// expect: partly_fixed: Make the device a template parameter
template <class D>
struct partly_fixed {
  BOOST_HANA_DEFINE_STRUCT(partly_fixed, (tensor<float, D>, a), (near, b));
};

// expect: adds_host_data: Make it a struct without a base
template <class D>
struct adds_host_data : base<D> {
  int heads = 1;
};

// expect: constructed: declare all its members
template <class D>
struct constructed {
  BOOST_HANA_DEFINE_STRUCT(constructed, (tensor<float, D>, a), (float, epsilon));
  constructed(tensor<float, D> x, float small) : a(std::move(x)), epsilon(small) {}
  int heads = 1;  // in what would be padding
};

// expect: refers: transfer cannot build this type
template <class D>
struct refers {
  const tensor<float, D>& a;
};

// expect: sequence: Make it a struct without a base
template <class D>
struct sequence : std::vector<tensor<float, D>> {
  using std::vector<tensor<float, D>>::vector;
  int heads = 1;
};

// expect: more_than_optional: make a base that has any a member
struct more_than_optional : std::optional<near> {
  near extra;
};

// expect: derived_batch: Make it a struct without a base
template <class D>
struct derived_batch : base<D> {
  std::vector<int> lengths;
};

// expect: derived_result: make a base that has any a member
struct derived_result : base<cpu<0>> {
  near b;
};

void refused(const checkpoint& source, nameless& model) {
  parameters(adds_a_tensor{});
  parameters(lists_only_its_own{});
  parameters(keeps_private<cpu<0>, 2>{});
  parameters(inherits_a_list{});
  parameters(std::queue<near>{});
  parameters(more_than_optional{});
  load_model(model, source);
  transfer<cpu<1>>(sequence<cpu<0>>());
  transfer<cpu<1>>(fixed{});
  transfer<cpu<1>>(partly_fixed<cpu<0>>{});
  transfer<cpu<1>>(adds_host_data<cpu<0>>{});
  transfer<cpu<1>>(constructed<cpu<0>>({}, 1));
  transfer<cpu<1>>(refers<cpu<0>>{model.a});
  pipeline<derived_batch<cpu<0>>>{}
      .then([](const derived_batch<cpu<0>>& batch) { return transfer<cpu<1>>(batch.a); })
      .then([](const far& x, const derived_batch<cpu<1>>& /*batch*/) { return x; });
  pipeline<near>{}.then([](const near& x) { return derived_result{{x}, x}; });
}
