// finetune and generate on Qwen2.5-VL.
#include "finetune.hpp"

using namespace testing;

namespace {

/// A copy of a run's data, and a command that has no adapter to start from.
struct seeing_run : fixture_run {
  seeing_run() : fixture_run("qwen2.5-vl") {
    fs::copy(folder / "images", path() / "images");
    fs::copy(folder / "data.jsonl", data());
  }

  fs::path data() const { return path() / "data.jsonl"; }

  outcome start(const words& more) const {
    return running_program(finetune +
                           words{"--model", fixtures() / "models/qwen2.5-vl", "--data", data(),
                                 "--devices", "cpu:0", "--dtype", "f32", "--lr", "1e-3",
                                 "--no-shuffle", "--log", log_file(), "--out", out()} +
                           more)
        .wait();
  }

  std::vector<json> steps(const words& more) const {
    const outcome result = start(more);
    REQUIRE_MESSAGE(result.code == 0, result.error);
    return log();
  }

  words saved_names() const {
    return berth::safetensors_file(out() / "adapter_model.safetensors").names();
  }
};

bool is_in_tower(const std::string& name) { return name.find(".visual.") != std::string::npos; }

}  // namespace

DEVICE_TEST("both runs of Qwen2.5-VL hold on one device and on two") {
  for (const char* name : {"qwen2.5-vl", "qwen2.5-vl-vision"}) {
    for (const words& layout : {devices<D>(1), devices<D>(2) + words{"--recompute"}}) {
      INFO(std::string(name), " on ", layout[1]);
      const fixture_run run(name);
      check_steps(run.train(eight_steps + layout), run.expected["steps"]);
      CHECK(berth::safetensors_file(run.out() / "adapter_model.safetensors").names() ==
            berth::safetensors_file(run.folder / "adapter/adapter_model.safetensors").names());
    }
  }
}

DEVICE_TEST("a tower that learns does so alike on any split, also in steps without an image") {
  for (const words& trained : {words{"--full"},
                               {"--lora-targets", "qkv", "--lora-dropout", "0.1"},
                               {"--lora-targets", "all-linear", "--quantize", "nf4"}}) {
    INFO(trained[0], " ", trained.back());
    for (const char* batch : {"1", "4"}) {
      const words common = trained + words{"--steps", "3", "--batch", batch};
      const auto alone = seeing_run().steps(common + devices<D>(1));
      CHECK(alone.at(0)["grad_norm"] > 0);
      const words split = devices<D>(2) + words{"--micro-batches", batch, "--recompute"};
      const auto parted = seeing_run().steps(common + split);
      REQUIRE(parted.size() == 3);
      for (std::size_t i = 0; i < parted.size(); ++i) {
        for (const char* key : {"loss", "grad_norm"})
          CHECK(parted[i][key].get<double>() == doctest::Approx(alone[i][key]).epsilon(1e-4));
      }
    }
  }
}

TEST_CASE("only named targets reach into the tower, and a run with images resumes") {
  const seeing_run plain, whole, parted;
  plain.steps({"--steps", "1"});
  CHECK(std::ranges::count_if(plain.saved_names(), is_in_tower) == 0);
  const words all{"--lora-targets", "all-linear", "--resume", "--batch", "1"};
  const auto want = whole.steps(all + words{"--steps", "4"});
  // Three blocks of five layers, and the merger's two.
  CHECK(std::ranges::count_if(whole.saved_names(), is_in_tower) == 2 * 17);
  parted.steps(all + words{"--steps", "2"});
  check_steps(parted.steps(all + words{"--steps", "4"}), want);
}

TEST_CASE("a merged or fully trained Qwen2.5-VL is a model that sees as the trained one does") {
  for (const words& trained : {words{"--full"}, {"--lora-targets", "all-linear"}}) {
    const seeing_run run, next;
    // All three runs see only the first sequence.
    const std::string rows = contents_of(run.data());
    std::ofstream(run.data()) << rows.substr(0, rows.find('\n'));
    const words same{"--data", run.data(), "--lr", "1e-2"};
    const auto want = seeing_run().steps(trained + same + words{"--steps", "2"});
    run.steps(trained + same + words{"--steps", "1"});
    fs::path model = run.out();
    if (trained[0] != "--full") {
      model = run.path() / "merged";
      const words merging{"--model",   fixtures() / "models/qwen2.5-vl",
                          "--adapter", run.out(),
                          "--merge",   model,
                          "--dtype",   "f32"};
      REQUIRE(running_program(finetune + merging).wait().code == 0);
    }
    CHECK(fs::exists(model / "preprocessor_config.json"));
    const double got = next.steps(same + words{"--model", model, "--steps", "1"})[0]["loss"];
    CHECK(got == doctest::Approx(want[1]["loss"]).epsilon(1e-5));
    CHECK(got < want[0]["loss"].get<double>() - 0.1);
  }
}

TEST_CASE("a bad image is reported with its sequence's line, and the last good checkpoint stays") {
  const seeing_run run;
  const fs::path image = run.path() / "images/3x5.png";
  const std::string whole = contents_of(image);
  run.steps({"--steps", "1", "--resume", "--batch", "64"});
  std::ofstream(image, std::ios::binary) << whole.substr(0, whole.size() / 2);
  check_refusal(run.start({"--steps", "2", "--batch", "64"}), {"line 1", "3x5.png", "damaged"});
  fs::remove(image);
  check_refusal(run.start({"--steps", "2", "--resume", "--batch", "64"}), {"line 1", "3x5.png"});
  CHECK(run.saved_step() == 1);
  check_refusal(seeing_run().start({"--model", fixtures() / "models/qwen2"}),
                {"line 1", "the model takes none"});
}

TEST_CASE("generate's answer depends on the prompt's image") {
  const seeing_run run;
  const auto answer_to = [&](const char* image) {
    std::ofstream(run.data()) << json{{"input_ids", {5, 250, 253, 253, 253, 253, 251, 7}},
                                      {"images", {image}}};
    const outcome result =
        running_program({std::string(BERTH_EXAMPLES_BUILD_DIR) + "/generate", "--model",
                         fixtures() / "models/qwen2.5-vl", "--data", run.data(), "--devices",
                         "cpu:0,cpu:1", "--new-tokens", "1"})
            .wait();
    REQUIRE_MESSAGE(result.code == 0, result.error);
    return json::parse(result.out)["logprobs"][0].get<double>();
  };
  CHECK(std::abs(answer_to("images/2x2.png") - answer_to("images/1x4.png")) > 1e-3);
}

TEST_CASE("resuming notices a changed byte of an image") {
  const fixture_run run("qwen2.5-vl");
  fs::copy(run.folder, run.path() / "copy", fs::copy_options::recursive);
  const words flags{"--data", run.path() / "copy/data.jsonl", "--resume", "--steps"};
  run.train(flags + words{"1"});
  const fs::path file = run.path() / "copy/images/3x5.png";
  std::string bytes = contents_of(file);
  bytes[bytes.size() / 2] ^= 1;
  std::ofstream(file) << bytes;
  check_refusal(run.attempt(flags + words{"2"}), {"--resume", "another --data"});
}
