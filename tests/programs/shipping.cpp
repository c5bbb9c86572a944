// A result is the model that was trained: its base, its quantization, its tokenizer, its tying.
#include "finetune.hpp"
#include "support/prompts.hpp"

using namespace testing;

namespace {

/// A new adapter on a plain model.
struct new_adapter : fixture_run {
  explicit new_adapter(const char* name = "llama-bf16")
      : fixture_run(name), model(fixtures() / "models" / name) {}

  words on_rows(const words& more) const {
    return finetune + words{"--devices", "cpu:0", "--data", folder / "data.jsonl"} + more;
  }

  void fit(const words& more) const {
    output_of(
        on_rows(words{"--model", model, "--steps", "2", "--lr", "1e-2", "--out", out()} + more));
  }

  double loss(const words& more) const {
    output_of(on_rows(words{"--eval-only", "--log", log_file()} + more));
    return log().at(0)["eval_loss"];
  }

  fs::path merge(const words& more = {}) const {
    output_of(finetune + words{"--model", out(), "--merge", path() / "merged"} + more);
    return path() / "merged";
  }

  fs::path model;
};

json json_in(const fs::path& file) { return json::parse(contents_of(file)); }

}  // namespace

TEST_CASE("evaluating, merging and generating quantize the base as the adapter's training did") {
  const new_adapter run;
  run.fit({"--quantize", "nf4"});
  fs::remove(run.out() / "training_state.safetensors");
  const words both{"--model", run.model, "--adapter", run.out()};
  const auto trained = doctest::Approx(run.loss(both + words{"--quantize", "nf4"}));
  CHECK(run.loss(both) == trained);
  CHECK(run.loss({"--model", run.out()}) == trained);
  CHECK(run.loss({"--model", run.merge({"--dtype", "f32"})}) == trained);
  const double plain = run.loss(both + words{"--quantize", "off"});
  CHECK(plain != trained);
  CHECK(run.loss({"--model", run.merge({"--dtype", "f32", "--quantize", "off"})}) ==
        doctest::Approx(plain));

  write_prompts(run.path() / "prompts", 0, 2);
  const words generate{fs::path(BERTH_EXAMPLES_BUILD_DIR) / "generate", "--data",
                       run.path() / "prompts", "--new-tokens", "3"};
  const std::string want = output_of(generate + both + words{"--quantize", "nf4"});
  CHECK(output_of(generate + words{"--model", run.out()}) == want);
  CHECK(output_of(generate + both + words{"--quantize", "off"}) != want);
}

TEST_CASE(
    "an adapter names a base in the hub's cache by its name and revision, and finds it there") {
  new_adapter run;
  const std::string revision(40, 'a');
  const fs::path snapshot = run.path() / "hub/models--harbour--tiny/snapshots" / revision;
  fs::create_directories(snapshot);
  fs::copy(std::exchange(run.model, snapshot), snapshot);
  run.fit({});
  const json config = json_in(run.out() / "adapter_config.json");
  CHECK(config["base_model_name_or_path"] == "harbour/tiny");
  CHECK(config["revision"] == revision);
  const words evaluating = run.on_rows({"--model", run.out(), "--eval-only"});
  const auto with_cache = [&](const char* name) {
    return words{"env", "HF_HUB_CACHE=" + (run.path() / name).string()} + evaluating;
  };
  check_mentions(output_of(with_cache("hub")), {"evaluation loss"});
  check_refusal(running_program(with_cache("empty")).wait(), {"harbour/tiny", "cache"});
}

TEST_CASE("the tokenizer that made the sequences goes with the result, and into a merge") {
  new_adapter run;
  const fs::path rows = run.path() / "rows", tokenizer = run.path() / "rows.tokenizer";
  fs::copy(run.folder / "data.jsonl", rows);
  fs::copy(std::exchange(run.model, run.path() / "base"), run.path() / "base");
  std::ofstream(run.model / "generation_config.json") << R"({"eos_token_id": 2, "top_k": 7})";
  for (const char* name : {"tokenizer.json", "special_tokens_map.json"})
    std::ofstream(run.model / name) << "the base's";
  run.fit({"--data", rows});
  CHECK(contents_of(run.out() / "tokenizer.json") == "the base's");

  fs::create_directory(tokenizer);
  for (const char* name : {"tokenizer.json", "chat_template.jinja"})
    std::ofstream(tokenizer / name) << "the rows'";
  std::ofstream(tokenizer / "generation_config.json") << R"({"eos_token_id": [4]})";
  const auto check = [](const fs::path& result) {
    CHECK(contents_of(result / "tokenizer.json") == "the rows'");
    CHECK(contents_of(result / "chat_template.jinja") == "the rows'");
    CHECK_FALSE(exists(result / "special_tokens_map.json"));
    CHECK(json_in(result / "generation_config.json") ==
          json{{"eos_token_id", {2, 4}}, {"top_k", 7}});
  };
  run.fit({"--data", rows, "--full"});
  check(run.out());
  run.fit({"--data", rows});
  check(run.out());
  check(run.merge());
  run.fit({"--adapter", run.out()});  // on sequences that bring no tokenizer
  check(run.out());
}

TEST_CASE("--modules-to-save keeps a tied model tied, unless its starting adapter does not") {
  const new_adapter run("llama-tied");
  const auto tied_after = [&](const words& more) {
    run.fit(words{"--modules-to-save", "embed_tokens"} + more);
    return json_in(run.merge() / "config.json")["tie_word_embeddings"].get<bool>();
  };
  CHECK(tied_after({}));
  CHECK(tied_after({"--adapter", run.out()}));
  CHECK(tied_after({"--adapter", run.folder / "adapter"}));
  CHECK_FALSE(tied_after({"--untie"}));
  CHECK_FALSE(tied_after({"--adapter", run.out()}));
}

TEST_CASE("a sequence beyond the model's context is refused with its line, and never cut unasked") {
  const fixture_run run("llama-bf16");
  const fs::path rows = run.path() / "rows";
  std::ofstream(rows) << json{{"input_ids", std::vector(600, 5)}, {"seq_lengths", {512, 88}}}
                      << '\n'
                      << json{{"input_ids", std::vector(513, 5)}};
  for (const char* flag : {"--data", "--eval"})
    check_refusal(run.attempt({flag, rows}), {"line 2", "513", "512", "--max-length"});
  check_mentions(output_of(run.command({"--data", rows, "--max-length", "8"})), {"cut"});
}

TEST_CASE("a loss that is not finite in f16 names the types that have more range") {
  check_refusal(fixture_run("llama-tied-full").attempt({"--dtype", "f16", "--lr", "1e4"}),
                {"not finite", "overflow f16", "bf16 or f32"});
}
