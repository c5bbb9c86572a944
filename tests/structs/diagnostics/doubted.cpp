// Types that berth must warn of. check.cmake reads each "expect" line: a type, and words of the
// fix.
#include <berth/nn/parameters.hpp>

using namespace berth;
using near = tensor<float, cpu<0>>;

// expect: opaque: hides_no_tensor
class opaque {
  near a_;
};

// expect: copied: hides_no_tensor
class copied {
  near a_;
};

// expect: half_listed: hides_no_tensor
class half_listed {
 public:
  BOOST_HANA_DEFINE_STRUCT(half_listed, (near, a));

 private:
  near b_;
};

// expect: interface: hides_no_tensor
struct interface {
  virtual ~interface() = default;
  BOOST_HANA_DEFINE_STRUCT(interface, (near, a));
};

// expect: longer_list: hides_no_tensor
struct longer_list : std::vector<near> {
  using std::vector<near>::vector;
  near scale;
};

// expect: std::function: hides_no_tensor
struct model {
  BOOST_HANA_DEFINE_STRUCT(model, (opaque, first), (half_listed, second),
                           (std::unique_ptr<interface>, third), (std::function<void()>, fourth));
};

void doubted(const model& x) {
  parameters(x);
  parameters(longer_list());
  transfer<cpu<1>>(std::pair(near{}, copied{}));
}
