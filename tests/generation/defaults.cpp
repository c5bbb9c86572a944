// generation_config.json, the penalties and bans, and the end of the context.
#include <berth/models/families.hpp>
#include <berth/nn/sample.hpp>

#include <nlohmann/json.hpp>

#include <fstream>

#include "scoring.hpp"

using namespace berth;
using namespace testing;
using nlohmann::json;

namespace {

/// A fixture's weights, in a folder with other settings.
struct configured_model : scratch_folder {
  explicit configured_model(const std::string& name, const json& changes = json::object()) {
    const auto source = fixtures() / "models" / name;
    for (const auto& file : std::filesystem::directory_iterator(source)) {
      if (!file.path().string().ends_with("config.json"))
        create_symlink(file.path(), path() / file.path().filename());
    }
    json config = json::parse(contents_of(source / "config.json"));
    config.update(changes);
    std::ofstream(path() / "config.json") << config;
  }

  decoder_weights<any_family> weights() const { return checkpoint(path()); }

  generation_options defaults(const std::string& file,
                              std::optional<float> temperature = {}) const {
    std::ofstream(path() / "generation_config.json") << file;
    return generation_defaults(weights(), {}, temperature);
  }
};

using split_on_cpus = decoder<any_family, float, cpu<0>, cpu<1>>;

}  // namespace

TEST_CASE("generation_config.json gives the tokens that it gives transformers") {
  const json cases = json::parse(contents_of(fixtures() / "generation/configs.json"));
  REQUIRE(cases.size() == 18);
  for (const json& each : cases) {
    const std::string name = each["model"];
    INFO(name, " with ", each["config"].dump());
    const configured_model folder(name);
    const json plain = json::parse(contents_of(fixtures() / "generation" / (name + ".json")));
    prompt_list prompts;
    for (const json& prompt : plain["prompts"]) prompts.push_back(prompt["input_ids"]);
    generation_options options = folder.defaults(each["config"].dump());
    options.samples = 2;
    const auto results = generate(split_on_cpus(folder.weights()), prompts, options);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const json& want = each["answers"][i / 2];
      CHECK(json(results[i].tokens) == want["tokens"]);
      const auto& scores = results[i].log_probs;
      CHECK(std::abs(std::accumulate(scores.begin(), scores.end(), 0.0) -
                     want["sum"].get<double>()) < 1e-3);
      CHECK(!results[i].context_full);
    }
  }
}

DEVICE_TEST("penalties and bans act on each sequence's own history") {
  using namespace berth::detail;
  using ids = std::vector<std::int32_t>;
  // Two sequences share these logits, whose order is 600, 7, 300, 5, 9, and then the first token.
  std::vector<float> values(601, -9);
  for (const auto& [token, value] :
       {std::pair{600U, 4.0F}, {7U, 3.0F}, {300U, 2.5F}, {5U, -1.0F}, {9U, -1.5F}})
    values[token] = value;
  double mass = 0;
  for (const float value : values) mass += std::exp(value);
  device& place = device_for<D>();
  const array logits = upload(place, dtype::f32, {1, 601}, values.data());
  const array keys = upload(place, dtype::i64, {2}, std::vector<i64>{1, 2}.data());
  // The first sequence is longer than a GPU block has threads.
  const auto three_steps = [&](const ids& first, const ids& second, const ids& banned,
                               penalties state) {
    ids history(2UL * 203, -1);
    std::fill_n(history.begin(), 200, 1);
    std::ranges::copy_backward(first, history.begin() + 200);
    std::ranges::copy_backward(second, history.begin() + 403);
    state.history = upload(place, dtype::i32, {2, 203}, history.data());
    state.end = 200;
    state.bans = std::ssize(banned) / 2;
    state.banned = upload(place, dtype::i32, {state.bans, 2}, banned.data());
    const sampled_arrays out{allocate(place, dtype::i32, {2}), allocate(place, dtype::f32, {2})};
    for (int step = 0; step < 3; ++step) sample_penalized(out, logits, keys, step, 0, {}, state);
    download(history.data(), state.history);
    float log_probs[2];
    download(log_probs, out.log_probs);
    CHECK(std::abs(log_probs[1] - values[static_cast<std::size_t>(history.back())] +
                   std::log(mass)) < 1e-5);
    ids made(history.begin() + 200, history.begin() + 203);
    made.insert(made.end(), history.end() - 3, history.end());
    return made;
  };
  CHECK(three_steps({600, 600}, {2}, {}, {.repetition = 2}) == ids{7, 300, 600, 600, 7, 300});
  CHECK(three_steps({5}, {2}, {-1, 600, -1, 7, -1, 300}, {.repetition = 2}) ==
        ids{9, 5, 5, 5, 9, 5});
  CHECK(three_steps({2}, {3}, {2, 600, 600, 600}, {}) == ids{7, 600, 7, 600, 7, 600});
  CHECK(three_steps({600, 7, 600}, {2}, {}, {.ngram = 2}) == ids{600, 300, 600, 600, 600, 7});
}

TEST_CASE("penalties keep a seed's tokens in any batch, and leave the log-probabilities alone") {
  const split_on_cpus model(configured_model("gemma2").weights());
  const prompt_list prompts = made_up_prompts({3, 20, 1, 8});
  generation_options options{.new_tokens = 12, .samples = 3, .sampling = {1}, .seed = 5};
  const prompt_list plain = tokens_of(generate(model, prompts, options));
  options.no_repeat_ngram = 100;  // which bans nothing
  CHECK(tokens_of(generate(model, prompts, options)) == plain);
  options.repetition_penalty = 3;
  options.stop_tokens = {plain[0][0], plain[4][3]};
  const prompt_list want = tokens_of(generate(model, prompts, options));
  CHECK(want != plain);
  options.batch = 1;
  CHECK(tokens_of(generate(model, prompts, options)) == want);
  CHECK(sampler_error<cpu<0>>(model, prompts, options) < 1e-4);

  options.banned = {{100000}};
  check_usage_error([&] { generate(model, prompts, options); }, {"banned", "100000"});
  options.banned.clear();
  for (std::int32_t id = 0; id < model.config().vocabulary; ++id) options.banned.push_back({id});
  check_mentions(message_of<std::exception>([&] { generate(model, prompts, options); }),
                 {"all tokens are banned"});
}

TEST_CASE("generation_config.json samples as in transformers, or is refused by name") {
  const configured_model folder("llama-tied", {{"repetition_penalty", 1.5}});
  CHECK(generation_defaults(folder.weights()).repetition_penalty == 1.5F);  // from config.json
  const sampling_options bare = folder.defaults(R"({"do_sample": true})").sampling;
  CHECK((bare.temperature == 1 && bare.top_k == 50 && bare.top_p == 1));
  const char* greedy = R"({"temperature": 0.5, "top_p": 0.25})";
  CHECK(folder.defaults(greedy).sampling.temperature == 0);
  const sampling_options asked = folder.defaults(greedy, 2).sampling;
  CHECK((asked.temperature == 2 && asked.top_k == 0 && asked.top_p == 0.25F));
  CHECK(folder
            .defaults(
                R"({"num_return_sequences": 3, "num_beams": 1, "min_length": 0, "typical_p": 1.0,
      "do_sample": true, "min_p": 0.0, "length_penalty": 2, "stop_strings": null})")
            .samples == 3);
  CHECK(folder.defaults(R"({"do_sample": true, "min_p": 0.1})", 0).sampling.temperature == 0);
  const json refused = json::parse(R"({"num_beams": 4, "forced_eos_token_id": 0, "min_p": 0.1,
      "typical_p": 0.5, "stop_strings": ["a"], "sequence_bias": [[[1], 2.0]], "min_length": 9,
      "guidance_scale": 0, "repetition_penalty": 0, "top_k": "4", "bad_words_ids": [3],
      "suppress_tokens": [-1]})");
  for (const auto& entry : refused.items()) {
    const json file{{"do_sample", true}, {entry.key(), entry.value()}};
    check_mentions(message_of<file_error>([&] { folder.defaults(file.dump()); }),
                   {"generation_config.json", entry.key()});
    CHECK(stop_tokens_of(folder.weights()).empty());  // which is all that GRPO reads
  }
}

TEST_CASE("an adapter's folder brings its stop tokens, or those of its tokenizer") {
  const configured_model base("llama-tied");
  base.defaults(R"({"eos_token_id": 2})");
  const scratch_folder adapter;
  const auto with = [&](const char* file, const char* text) {
    std::ofstream(adapter.path() / file) << text;
    return stop_tokens_of(base.weights(), adapter.path());
  };
  CHECK(with("tokenizer_config.json", R"({"eos_token": "<end>"})") == std::vector{2});
  CHECK(with("tokenizer.json", R"({"model": {"vocab": {"a": 0}}, "added_tokens":
      [{"id": 3, "content": "<start>"}, {"id": 4, "content": "<end>"}]})") == std::vector{2, 4});
  CHECK(with("tokenizer_config.json", R"({"eos_token": {"content": "<e>"},
      "added_tokens_decoder": {"9": {"content": "<e>"}}})") == std::vector{2, 9});
  CHECK(with("generation_config.json", R"({"eos_token_id": [5, 6]})") == std::vector{5, 6});
}

TEST_CASE("a completion ends at the model's context, and a prompt that fills it is refused") {
  const configured_model folder("llama-tied", {{"max_position_embeddings", 20}});
  const split_on_cpus model(folder.weights());
  const prompt_list prompts = made_up_prompts({19, 3, 15, 10});
  const generation_options options{.new_tokens = 10, .sampling = {1}};
  prompt_list want = tokens_of(
      generate(split_on_cpus(configured_model("llama-tied").weights()), prompts, options));
  want[0].resize(1);
  want[2].resize(5);
  const auto results = generate(model, prompts, options);
  CHECK(tokens_of(results) == want);
  for (std::size_t i = 0; i < results.size(); ++i) CHECK(results[i].context_full == (i % 2 == 0));
  check_usage_error([&] { generate(model, made_up_prompts({1, 20})); },
                    {"prompt 1", "20 tokens", "context of 20"});
  check_usage_error([&] { generate(model, prompts, {.max_length = 19}); },
                    {"prompt 0", "max_length"});

  const json yarn{{"type", "yarn"}, {"factor", 4}, {"original_max_position_embeddings", 512}};
  CHECK(configured_model("llama-tied", {{"rope_scaling", yarn}}).weights().config().context ==
        2048);
}
