// What berth makes of a type while compiling. nvcc checks this file too.
#include <berth/nn/linear.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/parallel/pipeline.hpp>

#include <any>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "host_classes.hpp"

namespace contents {

using namespace berth;
using detail::content;
using detail::content_of;
using near = tensor<float, gpu<0>>;
using far = tensor<float, gpu<1>>;

template <content Expected, class... X>
constexpr bool all_are = ((content_of<X> == Expected) && ...);

struct settings {
  int heads = 1;
  std::string name;
  std::optional<std::vector<std::string>> targets;
  std::variant<int, std::string> either;
  nlohmann::json extra;
  int sizes[3];
  unsigned flag : 1;
};
struct more_settings : settings {
  std::mutex mutex;
  std::atomic<int> count;
  std::unique_ptr<settings> other;
};
struct borrowed_settings {
  const settings& base;
  std::string& log;
};
struct tree {
  std::vector<tree> children;
  const tree* parent;
};
struct query {
  std::vector<int> values;
  const std::vector<int>& parameters() const { return values; }
};
struct incomplete;
static_assert(all_are<content::host_data, settings, more_settings, borrowed_settings, tree, query>);
static_assert(
    all_are<content::host_data, int, bf16, shape, std::string, const char*, void*, incomplete*,
            int (*)(int), std::filesystem::path, std::ofstream, std::ostream*, std::mt19937,
            std::chrono::seconds, std::set<int>, std::map<std::string, std::vector<int>>,
            std::vector<bool>, nlohmann::json, std::shared_ptr<const settings>, trace,
            testing::tokenizer, std::vector<testing::tokenizer>>);

class secret {
  std::vector<int> kept_;
};
struct has_secret {
  int first;
  std::optional<secret> second;
};
struct has_any {
  std::any value;
};
struct interface {
  virtual ~interface() = default;
};
class half_listed {
 public:
  BOOST_HANA_DEFINE_STRUCT(half_listed, (int, width));

 private:
  near hidden_;
};
static_assert(all_are<content::unknown, secret, has_secret, has_any, half_listed, std::any,
                      std::function<near(near)>, std::unique_ptr<interface>,
                      std::unique_ptr<incomplete>, std::vector<secret>>);

struct plain {
  std::string name;
  std::optional<far> x;
  near y;
};
struct derived : settings {
  std::variant<int, near> x;
};
struct in_an_array {
  near x[2];
};
struct grown_tree {
  std::vector<grown_tree> children;
  linear<float, gpu<1>> layer;
};
struct has_any_first {
  std::any value;
  near x;
};
struct refers {
  const near& x;
};
static_assert(all_are<content::tensors, plain, derived, in_an_array, grown_tree, has_any_first,
                      refers, near*, std::array<plain, 2>, std::pair<int, plain>,
                      std::map<int, plain>, std::unique_ptr<plain>, parameter_list>);
static_assert(std::is_same_v<detail::home_of<plain>, gpu<1>>);
static_assert(std::is_same_v<detail::home_of<std::vector<grown_tree>>, gpu<1>>);
static_assert(detail::Bindable<plain> && detail::Bindable<has_any_first> &&
              !detail::Bindable<derived> && !detail::Bindable<in_an_array>);

template <class D, int N, bool B>
struct values_last {};
template <class T, class D, std::size_t N>
struct value_third {};
template <int N, class D>
struct value_first {};
template <int N, int M, class T, class D>
struct values_first {};
template <class T, int N, class D>
struct value_between {};

template <class From, class To>
constexpr bool becomes = requires(From x) {
  { transfer<gpu<1>>(x) } -> std::same_as<To>;
};
static_assert(becomes<values_last<gpu<0>, 2, true>, values_last<gpu<1>, 2, true>>);
static_assert(becomes<value_third<int, gpu<0>, 2>, value_third<int, gpu<1>, 2>>);
static_assert(becomes<value_first<2, gpu<0>>, value_first<2, gpu<1>>>);
static_assert(becomes<values_first<2, 3, int, gpu<0>>, values_first<2, 3, int, gpu<1>>>);
static_assert(becomes<value_between<int, 2, gpu<0>>, value_between<int, 2, gpu<1>>>);
static_assert(becomes<std::array<near, 2>, std::array<far, 2>>);
static_assert(becomes<std::map<int, near>, std::map<int, far>>);
static_assert(becomes<std::shared_ptr<const near>, std::shared_ptr<const far>>);

template <class D>
struct passed {
  tensor<float, D> x, mask;
};

template <class Taken, class Batch>
struct takes {
  far operator()(const Taken& input, const Batch& /*batch*/) const { return input.x; }
};

template <class Stage>
concept Follows =
    requires(pipeline<passed<gpu<0>>, passed<gpu<1>>> start, Stage next) { start.then(next); };
static_assert(Follows<takes<passed<gpu<1>>, passed<gpu<1>>>>);
static_assert(!Follows<takes<passed<gpu<0>>, passed<gpu<1>>>>);
static_assert(!Follows<takes<passed<gpu<1>>, passed<gpu<0>>>>);

/// Not called: it has each compiler take a struct apart and build it again.
inline parameter_list walked(const plain& x, const passed<gpu<0>>& y) {
  return parameters(std::tuple(x, transfer_trainable<gpu<1>>(y)));
}

}  // namespace contents
