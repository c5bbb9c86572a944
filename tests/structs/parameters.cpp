#include <berth/nn/linear.hpp>
#include <berth/nn/parameters.hpp>

#include <deque>
#include <map>
#include <mutex>

#include "host_classes.hpp"
#include "support/test.hpp"

using namespace berth;

namespace {

using near = tensor<float, cpu<0>>;
using far = tensor<float, cpu<1>>;

template <class D = cpu<0>>
tensor<float, D> leaf() {
  return trainable(ones<float, D>({1}));
}

std::string names_of(const parameter_list& list) {
  std::string names;
  for (const parameter& each : list) names += (names.empty() ? "" : " ") + each.name();
  return names;
}

template <class Model>
std::string names_in(const Model& model) {
  return names_of(parameters(model));
}

struct plain {
  int width;
  far w;
};

template <class D, int Heads>
struct sized {
  tensor<float, D> w;
};

struct half_listed {
  std::string note;
  BOOST_HANA_DEFINE_STRUCT(half_listed, (near, a), (plain, b));
  sized<cpu<0>, 4> c;
};

struct listed {
  BOOST_HANA_DEFINE_STRUCT(listed, (near, w));
};

struct adds_host_data : listed {
  std::vector<int> lengths;
};

struct named {
  std::string name;
};

struct has_host_base : named {
  BOOST_HANA_DEFINE_STRUCT(has_host_base, (near, w), (testing::tokenizer, words));
  std::mutex mutex;
};

struct ring {
  BOOST_HANA_DEFINE_STRUCT(ring, (const ring*, next), (near, w));
};

struct forwards {
  BOOST_HANA_DEFINE_STRUCT(forwards, (near, w));
  auto parameters() const { return berth::parameters(*this); }
};

/// Renames berth's list, and adds to it.
struct edits {
  BOOST_HANA_DEFINE_STRUCT(edits, (forwards, inner));

  parameter_list parameters() const {
    static const near outside = leaf();
    parameter_list all = berth::parameters(*this, "net");
    all.emplace_back("outside", outside);
    return all;
  }
};

class lists_by_hand {
 public:
  parameter_list parameters() const { return berth::parameters(w_, "private"); }

 private:
  near w_ = leaf();
};

class cannot_be_reached {
 public:
  parameter_list parameters() const { return berth::parameters(*this); }

 private:
  near w_ = leaf();
};

}  // namespace

TEST_CASE("parameters finds tensors outside the Hana macro, and names them by position") {
  CHECK(names_in(plain{1, leaf<cpu<1>>()}) == "1");
  CHECK(names_in(half_listed{"note", leaf(), {1, leaf<cpu<1>>()}, {leaf()}}) == "a b.1 3.0");
}

TEST_CASE("parameters passes over host data, in bases and derived structs too") {
  CHECK(names_in(adds_host_data{{leaf()}, {1, 2}}) == "w");
  CHECK(names_in(has_host_base{{"name"}, leaf(), {}, {}}) == "w");
  CHECK(names_in(testing::constructed_layer<cpu<0>>(2)) == "inner.weight inner.bias");
}

TEST_CASE("parameters looks into the standard library's containers") {
  CHECK(names_in(std::array{leaf(), leaf()}) == "0 1");
  CHECK(names_in(std::tuple(leaf(), 3, std::pair("far", leaf<cpu<1>>()))) == "0 2.1");
  CHECK(names_in(std::map<std::string, listed>{{"b", {leaf()}}, {"a", {leaf()}}}) == "a.w b.w");
  CHECK(names_in(std::map<int, near>{{7, leaf()}}) == "7");
  CHECK(names_in(std::deque<std::variant<int, near, far>>{1, leaf<cpu<1>>()}) == "1");
  CHECK(names_in(std::tuple(parameters(leaf(), "listed"))) == "0.listed");
}

TEST_CASE("parameters follows pointers, and stops where they go round") {
  std::vector<std::unique_ptr<listed>> blocks(2);
  blocks[1] = std::make_unique<listed>(listed{leaf()});
  CHECK(names_in(blocks) == "1.w");
  const auto shared = std::make_shared<const listed>(listed{leaf()});
  CHECK(names_in(std::tuple(shared, shared)) == "0.w");
  CHECK(names_in(std::cref(*shared)) == "w");
  ring first{nullptr, leaf()};
  const ring second{&first, leaf()};
  first.next = &second;
  CHECK(names_in(first) == "next.w w");
}

TEST_CASE("a model's own parameters() may call berth's, and is applied once") {
  const edits model{{leaf()}};
  CHECK(names_of(model.inner.parameters()) == "w");
  CHECK(names_in(model.inner) == "w");
  CHECK(names_of(model.parameters()) == "net.inner.w outside");
  CHECK(names_in(model) == "net.inner.w outside");
  CHECK(names_in(std::tie(model)) == "0.net.inner.w 0.outside");
  CHECK(names_in(lists_by_hand{}) == "private");
  testing::check_usage_error([] { cannot_be_reached{}.parameters(); },
                             {"cannot_be_reached", "BOOST_HANA_DEFINE_STRUCT"});
}
