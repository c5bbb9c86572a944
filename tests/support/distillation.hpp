// A run of distill on the fixtures, and what PyTorch makes of it.
#pragma once

#include <nlohmann/json.hpp>

#include "support/program.hpp"

namespace testing {

/// Gemma 2, which caps its logits and is narrower, teaches all weights of a Llama.
struct distillation_run : scratch_folder {
  words flags() const {
    return {"--model",         fixtures() / "models/llama-tied",
            "--teacher",       fixtures() / "models/gemma2",
            "--data",          fixtures() / "train/llama-tied/data.jsonl",
            "--full",          "--no-shuffle",
            "--batch=8",       "--lr=1e-3",
            "--dtype=f32",     "--beta=0.25",
            "--temperature=2", "--cross-entropy-share=0.125",
            "--steps=4",       "--log",
            path() / "log",    "--out",
            path() / "out"};
  }

  std::vector<double> logged(const char* key) const {
    std::vector<double> all;
    std::istringstream lines(contents_of(path() / "log"));
    for (std::string line; std::getline(lines, line);) {
      const auto step = nlohmann::json::parse(line);
      if (step.contains(key)) all.push_back(step[key]);
    }
    return all;
  }

  /// The values are from transformers and TRL, as tests/reference/test_distillation.py runs them.
  void check_log(double tolerance = 1e-4) const {
    CHECK(largest_error(logged("loss"), {0.853566, 0.775939, 0.705146, 0.610842}) < tolerance);
    CHECK(relative_error(logged("grad_norm"), {1.086502, 1.079757, 0.968031, 0.873809}) <
          10 * tolerance);
  }
};

}  // namespace testing
