// Whole models: against transformers' stored answers, against the training path, and their plans.
#include <berth/models/families.hpp>

#include <nlohmann/json.hpp>

#include <fstream>
#include <set>

#include "scoring.hpp"
#include "support/families.hpp"

using namespace berth;
using namespace testing;
using nlohmann::json;

namespace {

using any_weights = decoder_weights<any_family>;
using one_host = decoder<any_family, float, cpu<0>>;
using two_hosts = decoder<any_family, float, cpu<0>, cpu<1>>;

any_weights weights_of(const std::string& name, std::optional<quant_format> format = {}) {
  return checkpoint(fixtures() / "models" / name, {.quantize = format});
}

/// Random weights of a fixture's shape, with room for long prompts.
any_weights roomy(const std::string& name, std::optional<quant_format> format = {}) {
  json config = weights_of(name).config_json();
  (config.contains("text_config") ? config["text_config"] : config)["max_position_embeddings"] =
      2048;
  return {config, 1, format};
}

const generation_options drawing{.new_tokens = 12, .samples = 3, .sampling = {1}, .seed = 5};

template <class Model>
void check_stored_answers(const std::string& name, std::size_t tokens) {
  CAPTURE(name);
  const json expected = json::parse(std::ifstream(fixtures() / "generation" / (name + ".json")));
  prompt_list prompts;
  for (const json& each : expected["prompts"]) prompts.push_back(each["input_ids"]);
  const auto results =
      generate(Model(weights_of(name)), prompts, {.new_tokens = static_cast<std::int64_t>(tokens)});
  REQUIRE(results.size() == prompts.size());
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    std::vector<std::int32_t> want = expected["prompts"][i]["tokens"];
    std::vector<double> log_probs = expected["prompts"][i]["logprobs"];
    want.resize(tokens);
    log_probs.resize(tokens);
    CHECK(results[i].tokens == want);
    CHECK(largest_error(doubles(results[i].log_probs), log_probs) < 1e-4);
  }
}

/// The peak of each device is within its plan, which is at most `slack` times that.
template <class T, class... D>
void check_plan(const any_weights& weights, const generation_options& options,
                const std::vector<std::int64_t>& lengths, double slack) {
  const std::vector before{(reset_peak_memory<D>(), memory_usage<D>().in_use)...};
  decoder_options adapted{.lora = lora_options{.rank = 4}};
  const split_plan plan =
      plan_split(generation_costs(weights, adapted, options,
                                  {dtype_of<T>, device_kind::cpu, sizeof...(D), lengths}),
                 plan_devices<D...>());
  adapted.blocks = plan.blocks();
  generate(decoder<any_family, T, D...>(weights, adapted), made_up_prompts(lengths), options);
  const std::vector peaks{memory_usage<D>().peak...};
  INFO(to_string(plan));
  for (std::size_t d = 0; d < peaks.size(); ++d) {
    CHECK(peaks[d] - before[d] <= plan.devices[d].cost.bytes());
    CHECK(static_cast<double>(plan.devices[d].cost.bytes()) <=
          slack * static_cast<double>(peaks[d] - before[d]));
  }
}

}  // namespace

TEST_CASE("greedy answers are those of transformers, on one device and two") {
  for (const std::string& name :
       family_runs({"llama-bf16", "qwen3", "qwen3-moe", "qwen3-moe-fp8"})) {
    check_stored_answers<one_host>(name, 24);
    check_stored_answers<two_hosts>(name, 24);
  }
}

DEVICE_TEST("a split model's first greedy tokens are those of transformers") {
  for (const std::string& name : family_runs({"llama-bf16"}))
    check_stored_answers<decoder<any_family, float, D, Other>>(name, 4);
}

DEVICE_TEST("heads of 256 and 512 decode as they train") {
  const json config = json::parse(R"({"model_type": "gemma4_text", "vocab_size": 100,
      "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
      "num_key_value_heads": 1, "hidden_size_per_layer_input": 0, "sliding_window": 4})");
  const decoder<any_family, float, D, Other> model(any_weights(config, 1));
  CHECK(sampler_error<D>(model, made_up_prompts({2, 6}), {.new_tokens = 3}) < 1e-4);
}

TEST_CASE(
    "the sampler's log-probabilities are those of token_log_probs, in every family and format") {
  using enum quant_format;
  const prompt_list prompts = made_up_prompts({1, 40, 7});
  for (const std::string& name : families_to_sweep({"qwen3", "qwen3-moe", "llama-tied"})) {
    for (const auto format :
         std::vector<std::optional<quant_format>>{{}, nf4, nf4_double, fp4, int8, fp8}) {
      INFO(name, " in ", std::string(format ? to_string(*format) : "f32"));
      CHECK(sampler_error<cpu<0>>(two_hosts(weights_of(name, format)), prompts, drawing) < 1e-4);
    }
  }
  for (const char* name : {"fp4", "fp8-block", "fp8-block-ragged", "fp8-channel", "fp8-tensor",
                           "int8", "nf4-double", "nf4-plain", "nf4-skip"}) {
    INFO(std::string(name));
    CHECK(sampler_error<cpu<0>>(two_hosts(weights_of(name)), prompts, drawing) < 1e-4);
    CHECK(sampler_error<cpu<0>>(two_hosts(weights_of(name)), {prompts[2]}, {.new_tokens = 4}) <
          1e-4);
  }
}

DEVICE_TEST("a quantized model generates in 16 bits") {
  const any_weights weights = weights_of("nf4-double");
  const generation_options options{.new_tokens = 3, .samples = 2, .sampling = {1}};
  CHECK(sampler_error<D>(decoder<any_family, bf16, D, Other>(weights), {{3, 4}, {5}}, options) <
        0.05);
  CHECK(sampler_error<D>(decoder<any_family, f16, D, Other>(weights), {{3, 4}}, {.new_tokens = 3}) <
        0.01);
}

TEST_CASE("long prompts, long completions and many sequences are read alike") {
  const two_hosts model(roomy("gemma3"));
  CHECK(sampler_error<cpu<0>>(model, made_up_prompts({1100, 600, 500, 3}), {.new_tokens = 3}) <
        1e-4);
  CHECK(sampler_error<cpu<0>>(model, {{4}}, {.new_tokens = 70, .samples = 2, .sampling = {1}}) <
        1e-4);
  CHECK(sampler_error<cpu<0>>(model, {{4, 5}}, {.new_tokens = 3, .samples = 70, .sampling = {1}}) <
        1e-4);
}

TEST_CASE("a sequence that outgrows LongRoPE's original context goes on with the long factors") {
  const any_weights stored = weights_of("phi4-mini");
  const scratch_folder folder;
  json config = stored.config_json();
  config["original_max_position_embeddings"] = 8;
  std::ofstream(folder.path() / "config.json") << config;
  create_symlink(absolute(stored.source().value().files()[0]), folder.path() / "model.safetensors");
  const any_weights weights = checkpoint(folder.path());
  const two_hosts model(weights);

  // A prefill for each token needs no KV cache.
  const prompt_list prompts = made_up_prompts({1, 5, 12, 8, 9});
  const auto results = generate(model, prompts, {.new_tokens = 6, .samples = 2});
  prompt_list grown = prompts;
  for (std::size_t token = 0; token < 6; ++token) {
    const auto next = generate(model, grown, {.new_tokens = 1});
    for (std::size_t i = 0; i < results.size(); ++i) {
      CHECK(results[i].tokens.at(token) == next[i / 2].tokens[0]);
      CHECK(std::abs(results[i].log_probs.at(token) - next[i / 2].log_probs[0]) < 1e-4);
      CHECK_FALSE(results[i].context_full);
    }
    for (std::size_t i = 0; i < grown.size(); ++i) grown[i].push_back(next[i].tokens[0]);
  }
  check_plan<float, cpu<0>>(weights, {.new_tokens = 12}, {2}, 2);
}

TEST_CASE("adapters change the answers, and without them the base model answers") {
  const peft_adapter adapter(fixtures() / "train/nf4-double/adapter");
  const two_hosts adapted(weights_of("nf4-double"), {.adapter = &adapter});
  const prompt_list prompts = made_up_prompts({9, 4});
  const auto base = generate(two_hosts(weights_of("nf4-double")), prompts, drawing);
  CHECK(sampler_error<cpu<0>>(adapted, prompts, drawing) < 1e-4);
  CHECK(largest_error(doubles(generate(adapted, prompts, drawing)[0].log_probs),
                      doubles(base[0].log_probs)) > 1e-3);
  const without_adapters off;
  const auto again = generate(adapted, prompts, drawing);
  CHECK(tokens_of(again) == tokens_of(base));
  CHECK(largest_error(doubles(again[0].log_probs), doubles(base[0].log_probs)) < 1e-5);
}

TEST_CASE("a seed gives the same tokens whatever the batch or the split") {
  for (const char* name : {"gemma2", "llama-bf16", "qwen3.5"}) {
    const any_weights weights = weights_of(name);
    const one_host model(weights);
    const prompt_list prompts = made_up_prompts({3, 20, 1, 8, 8});
    generation_options options = drawing;
    options.sampling = {.temperature = 0.8F, .top_k = 50, .top_p = 0.9F};
    const prompt_list want = tokens_of(generate(model, prompts, options));
    CHECK(std::set(want.begin(), want.end()).size() == 15);
    for (const std::int64_t batch : {1, 6, 100}) {
      options.batch = batch;
      CHECK(tokens_of(generate(model, prompts, options)) == want);
      CHECK(tokens_of(generate(two_hosts(weights), prompts, options)) == want);
    }
    CHECK(generate(model, {prompts[3]}, options, std::vector<std::uint64_t>{3})[1].tokens ==
          want[10]);
    options.seed = 6;
    CHECK(generate(model, prompts, options)[0].tokens != want[0]);
  }
}

TEST_CASE("on_token gets each token as it comes, changes none, and can end a completion") {
  const two_hosts model(weights_of("gemma3"));
  const prompt_list prompts = made_up_prompts({3, 20});
  generation_options options = drawing;
  options.new_tokens = 9;
  options.samples = 1;
  prompt_list want = tokens_of(generate(model, prompts, options)), seen;
  want[0].resize(5);
  options.on_token = [&](const completion& so_far) {
    seen.push_back(so_far.tokens);
    return so_far.tokens != want[0];
  };
  const auto results = generate(model, prompts, options);
  CHECK(tokens_of(results) == want);
  CHECK((results[0].cancelled && !results[0].context_full && !results[1].cancelled));
  REQUIRE(seen.size() == 5 + 9);
  CHECK(seen[1] == std::vector{want[1][0]});
}

TEST_CASE("a sequence ends at its first stop token, and the others go on as they would") {
  for (const char* name : {"gemma3", "qwen3.5"}) {
    const two_hosts model(weights_of(name));
    const prompt_list prompts = made_up_prompts({3, 20, 1, 8});
    generation_options options = drawing;
    options.new_tokens = 30;
    prompt_list want = tokens_of(generate(model, prompts, options));
    options.stop_tokens = {want[0][0], want[4][3], want[5][4], want[7][17], want[11][29]};
    const auto results = generate(model, prompts, options);
    std::set<std::size_t> lengths;
    for (std::size_t i = 0; i < want.size(); ++i) {
      const auto stop = std::ranges::find_first_of(want[i], options.stop_tokens);
      CHECK(results[i].stopped == (stop != want[i].end()));
      if (stop != want[i].end()) want[i].erase(stop + 1, want[i].end());
      lengths.insert(results[i].log_probs.size());
    }
    CHECK(tokens_of(results) == want);
    CHECK(lengths.size() >= 4);
  }
}

TEST_CASE("stop tokens come from generation_config.json, or else from config.json") {
  const scratch_folder folder;
  const auto source = fixtures() / "models/llama-tied";
  std::filesystem::create_symlink(source / "model.safetensors",
                                  folder.path() / "model.safetensors");
  json config = json::parse(std::ifstream(source / "config.json"));
  config["eos_token_id"] = 7;
  std::ofstream(folder.path() / "config.json") << config;
  const any_weights weights = checkpoint(folder.path());
  const auto with = [&](const char* text) {
    std::ofstream(folder.path() / "generation_config.json") << text;
    return stop_tokens_of(weights);
  };
  CHECK(stop_tokens_of(weights) == std::vector{7});
  CHECK(with(R"({"eos_token_id": [2, 11]})") == std::vector{2, 11});
  CHECK(with("\xEF\xBB\xBF{\"eos_token_id\": 3}\r\n") == std::vector{3});
  CHECK(with(R"({"eos_token_id": null})").empty());
  for (const char* bad : {R"({"eos_token_id": "</s>"})", R"({"eos_token_id": [1, -2]})"})
    check_mentions(message_of<file_error>([&] { with(bad); }),
                   {"generation_config.json", "eos_token_id"});
  check_mentions(message_of<file_error>([&] { with("{"); }), {"generation_config.json"});
}

TEST_CASE("generation's planned memory is never below its peak, or far above") {
  for (const std::string& name : families_to_sweep({"qwen3", "qwen3-moe", "llama-bf16"})) {
    INFO(name);
    const any_weights plain = weights_of(name);
    const any_weights packed = roomy(name, quant_format::nf4);
    check_plan<float, cpu<0>>(plain, {.new_tokens = 40, .samples = 4}, {60, 60, 60, 60, 5}, 1.5);
    check_plan<bf16, cpu<0>, cpu<1>>(packed, {.new_tokens = 8, .batch = 3},
                                     {600, 500, 9, 300, 1, 70, 2}, 2.5);
    check_plan<float, cpu<0>, cpu<1>>(packed, {.new_tokens = 3, .samples = 80}, {2, 2}, 2.5);
  }
  const generation_options penalized{.new_tokens = 9000, .samples = 8, .repetition_penalty = 2};
  check_plan<float, cpu<0>>(weights_of("qwen3"), penalized, {500, 490}, 2.5);
}

TEST_CASE("generate refuses what it cannot do, by name") {
  const one_host model(weights_of("llama-tied"));
  const auto refuses = [&](const prompt_list& prompts, const generation_options& options,
                           const char* words) {
    check_usage_error([&] { generate(model, prompts, options); }, {words});
  };
  refuses({{1}, {}}, {}, "prompt 1 has no tokens");
  refuses({{1, 100000}}, {}, "100000");
  refuses({{1}}, {.new_tokens = -1}, "new tokens");
  refuses({{1}}, {.samples = 0}, "samples");
  refuses({{1}}, {.sampling = {.temperature = -1}}, "temperature");
  refuses({{1}}, {.sampling = {.top_p = 0}}, "top-p");
  CHECK(generate(model, {}).empty());
  CHECK(generate(model, {{1}}, {.new_tokens = 0})[0].tokens.empty());
}
