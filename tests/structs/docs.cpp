// The snippets of docs/own-models.md, and that of docs/pipeline.md on a stage's results.
#include <berth/berth.hpp>

#include <nlohmann/json.hpp>

#include "support/test.hpp"

using namespace berth;

template <class D>
struct mlp {
  BOOST_HANA_DEFINE_STRUCT(mlp, (linear<float, D>, up), (linear<float, D>, down));
  float slope = 1;  // host data may stay outside the macro
};

template <class A, class B>
struct network {
  BOOST_HANA_DEFINE_STRUCT(network, (embedding<float, A>, table), (std::vector<mlp<B>>, layers));
  parameter_list parameters() const { return berth::parameters(*this); }
};

TEST_CASE("the page on your own model loads, moves and saves one") {
  const testing::scratch_folder scratch;
  const auto folder = scratch.path() / "first";
  const auto out = scratch.path() / "second";
  const auto layer = [](std::uint64_t seed) {
    return mlp<cpu<0>>{make_linear<float, cpu<0>>(2, 3, seed), make_linear<float, cpu<0>>(3, 2, 9)};
  };
  save_model(folder,
             network<cpu<0>, cpu<0>>{{ones<float, cpu<0>>({4, 2}), {}}, {layer(1), layer(2)}},
             nlohmann::json::object(), {.prefix = "net"});

  network<cpu<0>, cpu<1>> model{};
  model.layers.resize(2);  // the tensors need no values, but the layers must be there
  const checkpoint source(folder);
  const load_report report = load_model(model, source, {.prefix = "net", .allow_unused = true});
  CHECK(report.unused.empty());

  const network<cpu<1>, cpu<1>> moved = transfer_trainable<cpu<1>>(model);
  adamw optimizer(moved.parameters());
  CHECK(optimizer.parameters().at(1).name() == "layers.0.up.weight");

  save_model(out, model, source.config(), {.prefix = "net"});
  CHECK(testing::contents_of(out / "model.safetensors") ==
        testing::contents_of(folder / "model.safetensors"));
}

template <class D>
struct passed {
  tensor<float, D> hidden, skip, penalty;
};

TEST_CASE("the page on splitting passes a struct between stages") {
  const linear<float, cpu<0>> lower{trainable(full<float, cpu<0>>({1, 1}, 2)), {}, {}};

  const auto first = [&](const tensor<float, cpu<0>>& x) {
    const auto hidden = lower(x);
    return transfer<cpu<1>>(passed<cpu<0>>{hidden, x, mean(hidden * hidden)});
  };
  const auto second = [](const passed<cpu<1>>& in) {
    return sum(in.hidden + in.skip) + in.penalty;
  };

  const auto model = pipeline<tensor<float, cpu<0>>>{}.then(first).then(second);
  CHECK(to_scalar(model.train({ones<float, cpu<0>>({1, 1})})) == 7);
  CHECK(to_scalar(lower.weight.plain().grad()) == 5);
}
