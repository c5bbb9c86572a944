#include <berth/io/safetensors.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/nn/model_file.hpp>
#include <berth/tensor/host.hpp>

#include <nlohmann/json.hpp>

#include "support/gradient.hpp"

using namespace berth;
using testing::check_mentions;
using testing::check_usage_error;
using testing::message_of;
using testing::values_of;

namespace {

template <class A, class B>
struct network {
  BOOST_HANA_DEFINE_STRUCT(network, (embedding<float, A>, table),
                           (std::vector<linear<bf16, B>>, layers), (tensor<float, A>, head),
                           (tensor<std::int32_t, B>, counts));
  int heads = 2;
};

/// Its head is tied, and its second layer has no bias.
template <class A, class B>
network<A, B> make_network(std::uint64_t seed) {
  const auto table = trainable(random_normal<float, A>({5, 4}, seed));
  return {
      {table, {}},
      {make_linear<bf16, B>(4, 4, seed + 1), {random_normal<bf16, B>({2, 4}, seed + 2), {}, {}}},
      table,
      arange<std::int32_t, B>(3)};
}

using on_cpus = network<cpu<0>, cpu<1>>;

struct saved_network : testing::scratch_folder {
  saved_network() { save_model(path() / "new", model, {{"width", 4}}); }

  checkpoint open(load_options options = {}) const {
    return checkpoint(path() / "new", std::move(options));
  }

  on_cpus model = make_network<cpu<0>, cpu<1>>(1);
};

}  // namespace

DEVICE_TEST("a saved model loads into members without a value, each on its own device") {
  const saved_network saved;
  const checkpoint source = saved.open();
  CHECK(source.config().at("width") == 4);
  CHECK(source.names() == std::vector<std::string>{"counts", "layers.0.bias", "layers.0.weight",
                                                   "layers.1.weight", "table.weight"});
  network<D, Other> model{};
  model.layers.resize(2);
  reset_peak_memory<D>();
  const std::size_t before = memory_usage<D>().in_use;
  const load_report report = load_model(model, source, {.allow_missing = true});
  CHECK(memory_usage<D>().peak - before == memory_usage<D>().in_use - before);
  CHECK(report.missing == std::vector<std::string>{"head"});
  CHECK(report.unused.empty());
  CHECK(values_of(model.table.weight) == values_of(saved.model.head));
  CHECK(values_of(model.layers[1].weight.plain()) ==
        values_of(saved.model.layers[1].weight.plain()));
  CHECK(values_of(model.counts) == std::vector<double>{0, 1, 2});
  CHECK_FALSE(model.layers[1].bias.has_value());
  const parameter_list trained = parameters(model);
  REQUIRE(trained.size() == 4);
  CHECK(values_of(trained[2].as<bf16, Other>()) == values_of(saved.model.layers[0].bias));
}

DEVICE_TEST("loading overwrites members with a value, which stay trainable, frozen or tied") {
  const saved_network saved;
  const auto model = make_network<D, Other>(7);
  const parameter_list earlier = parameters(model);
  const load_report report = load_model(model, saved.open());
  CHECK((report.missing.empty() && report.unused.empty()));
  CHECK(parameters(model).size() == 3);
  CHECK(earlier[0].values() == to_vector(saved.model.head));
  CHECK(values_of(model.layers[1].weight.plain()) ==
        values_of(saved.model.layers[1].weight.plain()));
}

TEST_CASE("a checkpoint that does not fit is refused by name, and the model is left as it was") {
  const saved_network saved;
  on_cpus model = make_network<cpu<0>, cpu<1>>(7);
  const auto before = values_of(model.head);
  const auto complaint = [&](const model_file_options& options = {}) {
    return message_of<file_error>([&] { load_model(model, saved.open(), options); });
  };
  check_mentions(
      complaint({.prefix = "net"}),
      {"checkpoint lacks net.table.weight", "allow_missing", "model lacks counts", "allow_unused"});
  model.layers.pop_back();
  check_mentions(complaint({.allow_missing = true}), {"model lacks layers.1.weight"});
  model.counts = zeros<std::int32_t, cpu<1>>({4});
  check_mentions(complaint({.allow_unused = true}), {"counts", "[3]", "[4]"});
  CHECK(values_of(model.head) == before);

  model.counts = {};
  CHECK(load_model(model, saved.open(), {.allow_unused = true}).unused ==
        std::vector<std::string>{"layers.1.weight"});
  const on_cpus constant{};
  check_usage_error([&] { load_model(constant, saved.open()); }, {"table.weight", "const"});
}

TEST_CASE("tensors that differ in a checkpoint are not loaded into a tied one") {
  saved_network saved;
  saved.model.head = ones<float, cpu<0>>({5, 4});
  save_model(saved.path() / "new", saved.model, nlohmann::json::object());
  const auto tied = make_network<cpu<0>, cpu<1>>(7);
  check_mentions(message_of<file_error>([&] { load_model(tied, saved.open()); }),
                 {"table.weight and head differ"});
}

TEST_CASE("names may be changed, and a list of parameters is a model too") {
  const saved_network saved;
  const model_file_options upper{.prefix = "net",
                                 .rename = [](const std::string& path) { return "my_" + path; }};
  save_model(saved.path(), parameters(saved.model), nlohmann::json::object(), upper);
  const checkpoint source(saved.path());
  CHECK(source.contains("my_net.layers.0.bias"));
  const parameter_list other = parameters(make_network<cpu<0>, cpu<1>>(7));
  load_model(other, source, upper);
  CHECK(other[0].values() == to_vector(saved.model.head));

  const model_file_options alike{.rename = [](const std::string&) { return "same"; }};
  check_usage_error([&] { save_model(saved.path(), other, source.config(), alike); },
                    {"table.weight", "layers.0.weight", "same"});
  check_usage_error([&] { save_model(saved.path(), other, {}); }, {"config", "null"});
  CHECK(checkpoint(saved.path()).names() == source.names());
}

TEST_CASE("a layer's weight loads quantized or frozen, and a quantized one is not saved") {
  const saved_network saved;
  std::vector<linear<float, cpu<1>>> layers(2);
  load_model(layers, saved.open({.quantize = quant_format::int8}),
             {.prefix = "layers", .trainable = false, .allow_unused = true});
  CHECK((layers[0].weight.is_quantized() && layers[0].bias.has_value()));
  CHECK(parameters(layers).empty());
  check_usage_error([&] { save_model(saved.path(), layers, nlohmann::json::object()); },
                    {"0.weight is quantized"});
}
