// Qwen2.5-VL against transformers' stored results, and its tower's memory.
#include <berth/berth.hpp>
#include <berth/io/png.hpp>
#include <berth/models/detail/counting_device.hpp>
#include <berth/models/families.hpp>
#include <berth/models/generate.hpp>

#include <nlohmann/json.hpp>

#include <fstream>
#include <parallel/llama_run.hpp>
#include <set>

using namespace berth;
using namespace testing;
using nlohmann::json;

namespace {

using seeing_weights = decoder_weights<any_family>;
using seeing_model = decoder<any_family, float, cpu<0>, cpu<1>>;

std::filesystem::path seeing_folder() { return fixtures() / "models/qwen2.5-vl"; }

json seeing_json(const char* changes = "{}") {
  json config = json::parse(std::ifstream(seeing_folder() / "config.json"));
  config.merge_patch(json::parse(changes));
  return config;
}

/// A run in fixtures/train.
struct seeing_run {
  explicit seeing_run(const char* name, const std::filesystem::path& model = seeing_folder())
      : folder(fixtures() / "train" / name),
        expected(json::parse(std::ifstream(folder / "expected.json"))),
        weights(checkpoint(model)),
        data(folder / "data.jsonl",
             {.images = weights.config().images, .image_files = &png_files}) {}

  std::vector<token_row> first_rows() const {
    std::vector<token_row> rows(8);
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = data[i];
    return rows;
  }

  template <class D, class Other>
  void check_first_step(bool recomputes) const {
    const peft_adapter adapter(folder / "adapter");
    const decoder<any_family, float, D, Other> model(
        weights, {.adapter = &adapter, .recompute = recomputes});
    const json& step = expected["steps"][0];
    const auto loss = model.make_pipeline().train({pack_rows<D>(first_rows())});
    CHECK(std::abs(to_scalar(loss) - step["loss"].get<double>()) < 1e-5);
    CHECK(to_scalar(clip_grad_norm<D>(model.parameters(), 1)) ==
          doctest::Approx(step["grad_norm"].get<double>()).epsilon(1e-5));
  }

  std::filesystem::path folder;
  json expected;
  seeing_weights weights;
  token_dataset data;
};

}  // namespace

DEVICE_TEST("Qwen2.5-VL's first step has the loss and gradient norm of transformers") {
  seeing_run("qwen2.5-vl").check_first_step<D, Other>(false);
  for (const bool recomputes : {false, true})
    seeing_run("qwen2.5-vl-vision").check_first_step<D, Other>(recomputes);
}

TEST_CASE("a GPU runs the tower's MLP at a padded width") {
  using namespace detail;
  /// Notes the extents of its GEMMs.
  struct noting_device final : counting_device {
    using counting_device::counting_device;
    void gemm(const gemm_call& call) override { extents.insert({call.n, call.k}); }
    std::set<i64> extents;
  };
  for (const auto format : {std::optional<quant_format>{}, {quant_format::nf4}}) {
    const seeing_weights weights(seeing_json(), 1, format);
    noting_device place(device_kind::gpu);
    const erased_device_scope scope(place);
    const tower_run tower(layers_from(weights, place, dtype::bf16, weights.resolve({})),
                          *access::of(weights), false);
    const i64 side = weights.config().images.value().side;
    any_tokens batch{};
    batch.images.push_back({{0, 1, 1}, std::make_shared<image>(image{{side, side}, {}})});
    tower(batch);
    CHECK(place.extents.contains(2 * 64L));
    CHECK(!place.extents.contains(60));  // the true width
  }
}

TEST_CASE("an image's features and positions are those of transformers") {
  for (const char* name : {"qwen2.5-vl", "qwen2.5-vl-vision"}) {
    const seeing_run run(name);
    const safetensors_file want(run.folder / "debug.safetensors");
    const token_row row = run.data[run.expected["debug"]["row"].get<std::size_t>()];
    const auto batch = pack_rows<cpu<0>>({&row, 1});
    const auto shown = std::ranges::find(
        row.images, std::filesystem::path(run.expected["debug"]["image"]).filename().string(),
        &row_image::name);
    REQUIRE(shown != row.images.end());
    const auto features = slice(seeing_model(run.weights).embed(batch), 0, shown->place.first_token,
                                shown->place.end());
    CHECK(relative_error(doubles(to_vector(features)),
                         doubles(to_vector(want.load<float, cpu<0>>("image_embeds")))) < 1e-5);
    const auto positions = detail::three_axis_positions(detail::erase_tokens(batch));
    CHECK(doubles(to_vector(detail::retagged<cpu<0>>(positions))) ==
          doubles(to_vector(want.load<std::int64_t, cpu<0>>("position_ids"))));
  }
}

TEST_CASE("transformers 5's spelling of config.json and of the tensors gives the same step") {
  json text =
      seeing_json(R"({"rope_scaling": null, "rope_theta": null, "model_type": "qwen2_5_vl_text",
    "rope_parameters": {"mrope_section": [2, 3, 3], "rope_type": "default", "rope_theta": 40},
    "vision_config": {"in_chans": null, "in_channels": 3}})");
  json config{{"model_type", "qwen2_5_vl"}};
  for (const char* key : {"architectures", "vision_config", "image_token_id", "video_token_id",
                          "tie_word_embeddings"}) {
    config[key] = text[key];
    text.erase(key);
  }
  config["text_config"] = text;
  const scratch_folder folder;
  std::ofstream(folder.path() / "config.json") << config;
  std::filesystem::copy(seeing_folder() / "preprocessor_config.json", folder.path());
  const safetensors_file hub(seeing_folder() / "model.safetensors");
  safetensors_writer writer;
  for (const std::string& name : hub.names()) {
    writer.add(name.starts_with("visual.")  ? "model." + name
               : name.starts_with("model.") ? "model.language_model" + name.substr(5)
                                            : name,
               hub.load<bf16, cpu<0>>(name));
  }
  writer.save(folder.path() / "model.safetensors");
  seeing_run("qwen2.5-vl-vision", folder.path()).check_first_step<cpu<0>, cpu<1>>(false);
}

TEST_CASE("what Qwen2.5-VL's config.json asks beyond berth is refused by name") {
  const auto refused = [](const char* changes, const std::vector<std::string>& mentioned) {
    check_mentions(message_of<file_error>([&] { seeing_weights(seeing_json(changes), 1); }),
                   mentioned);
  };
  refused(R"({"rope_scaling": {"mrope_section": [2, 3, 4]}})", {"mrope_section"});
  refused(R"({"vision_config": {"in_chans": 1}})", {"in_chans"});
  refused(R"({"vision_config": {"hidden_act": "quick_gelu"}})", {"quick_gelu"});
  refused(R"({"vision_config": {"out_hidden_size": 32}})", {"out_hidden_size"});
  refused(R"({"vision_config": {"window_size": 14}})", {"window_size"});
  refused(R"({"vision_config": {"num_heads": 5}})", {"num_heads"});
  refused(R"({"model_type": "qwen2_vl"})", {"qwen2_vl", "qwen2_5_vl"});
}

TEST_CASE("the tower is frozen by default, and then keeps no activations") {
  const seeing_run run("qwen2.5-vl");
  const auto batch = pack_rows<cpu<0>>(run.first_rows());
  const auto kept_with = [&](const decoder_options& options) {
    const seeing_model model(run.weights, options);
    const std::size_t before = memory_usage<cpu<0>>().in_use;
    const auto states = model.embed(batch);
    synchronize<cpu<0>>();
    return static_cast<double>(memory_usage<cpu<0>>().in_use - before) /
           static_cast<double>(states.size() * 4);
  };
  const lora_options in_tower{.targets = {"qkv"}};
  CHECK(kept_with({.lora = lora_options{}}) < 1.05);
  CHECK(kept_with({.lora = in_tower}) > 20);
  CHECK(kept_with({.lora = in_tower, .recompute = true}) < kept_with({.lora = in_tower}) / 2);
}

DEVICE_TEST("a plan with a tower is never below the peak") {
  const json config =
      seeing_json(R"({"hidden_size": 128, "rope_scaling": {"mrope_section": [4, 6, 6]},
    "vision_config": {"out_hidden_size": 128, "patch_size": 4, "window_size": 32}})");
  const row_lengths lengths(3, {150, 40});
  const auto on_both = [&](const char* name, const decoder_options& options,
                           std::optional<quant_format> format = {}) {
    check_estimate<float, D, Other>(name, seeing_weights(config, 1, format), options, lengths, 1.5);
  };
  on_both("frozen", {.lora = lora_options{}}, quant_format::nf4);
  on_both("adapted", {.lora = lora_options{.targets = {"qkv", "up_proj"}}, .recompute = true});
  on_both("full", {.full = true});
}

DEVICE_TEST("generation after images has the training path's probabilities") {
  const seeing_run run("qwen2.5-vl");
  const decoder<any_family, float, D, Other> model(run.weights);
  std::vector<token_row> prompts = run.first_rows();
  prompts.resize(4);
  const auto answers = generate(model, prompts, {.new_tokens = 4, .batch = 3});
  const auto scorer =
      model.make_pipeline([](const auto& hidden, const auto& head, const auto& batch) {
        return token_log_probs(hidden, head, batch.targets);
      });
  REQUIRE(answers.size() == prompts.size());
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    std::vector<std::int32_t> ids(prompts[i].ids.begin(), prompts[i].ids.end());
    ids.insert(ids.end(), answers[i].tokens.begin(), answers[i].tokens.end());
    const token_row whole{.ids = ids, .labels = ids, .images = prompts[i].images};
    const auto scores = doubles(to_vector(scorer.forward({pack_rows<D>({&whole, 1})})[0]));
    CHECK(largest_error(doubles(answers[i].log_probs), {scores.end() - 5, scores.end() - 1}) <
          1e-4);
  }
}

TEST_CASE("images that do not fit the model are refused") {
  const seeing_run run("qwen2.5-vl");
  const seeing_model model(run.weights);
  token_row row = run.data[0];
  const seeing_model blind(checkpoint(fixtures() / "models/qwen2"));
  check_usage_error([&] { blind.embed(pack_rows<cpu<0>>({&row, 1})); }, {"images"});

  std::vector<row_image> images(row.images.begin(), row.images.end());
  images[0].load = [] { return std::make_shared<image>(image{{1, 1}, {0, 0, 0}}); };
  row.images = images;
  check_usage_error([&] { model.embed(pack_rows<cpu<0>>({&row, 1})); }, {"1 x 1 pixels"});
  row.images = {};
  check_usage_error([&] { generate(model, std::vector{row}); }, {"belongs to no image"});
}
