// A random Whisper with one head, and 9 clips for it: one full step, and a step of one clip.
#pragma once

#include <berth/io/safetensors.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include "support/test.hpp"

namespace testing {

struct tiny_whisper : scratch_folder {
  tiny_whisper() {
    using on = berth::cpu<0>;
    berth::safetensors_writer model, clips;
    std::uint64_t seed = 0;
    const auto add = [&](const std::string& name, const berth::shape& extents, float mean = 0) {
      model.add("model." + name, berth::random_normal<float, on>(extents, ++seed, mean, 0.15F));
    };
    const auto add_layer = [&](const std::string& name, const berth::shape& extents) {
      add(name + ".weight", extents, extents.rank() == 1 ? 1 : 0);
      if (!name.ends_with("k_proj")) add(name + ".bias", {extents[0]});
    };
    const auto add_attention = [&](const std::string& name) {
      for (const char* part : {".q_proj", ".k_proj", ".v_proj", ".out_proj"})
        add_layer(name + part, {64, 64});
      add_layer(name + "_layer_norm", {64});
    };
    for (const std::string block :
         {"encoder.layers.0.", "encoder.layers.1.", "decoder.layers.0."}) {
      add_attention(block + "self_attn");
      add_layer(block + "fc1", {128, 64});
      add_layer(block + "fc2", {64, 128});
      add_layer(block + "final_layer_norm", {64});
    }
    add_attention("decoder.layers.0.encoder_attn");
    add_layer("encoder.conv1", {64, 5, 3});
    add_layer("encoder.conv2", {64, 64, 3});
    for (const std::string side : {"encoder", "decoder"}) {
      add(side + ".embed_positions.weight", {6, 64});
      add_layer(side + ".layer_norm", {64});
    }
    add("decoder.embed_tokens.weight", {11, 64});
    std::filesystem::create_directory(folder());
    model.save(folder() / "model.safetensors");
    std::ofstream(folder() / "config.json")
        << R"({"model_type": "whisper", "encoder_layers": 2, "decoder_layers": 1, "d_model": 64})";

    std::vector<std::int64_t> labels;
    for (int clip = 0; clip < 9; ++clip) {
      for (int i = 0; i < 5; ++i) labels.push_back(i > 1 + clip % 4 ? -100 : (clip + 3 * i) % 11);
    }
    clips.add("labels", berth::from_vector<std::int64_t, on>(labels, {9, 5}));
    clips.add("input_features", berth::random_normal<float, on>({9, 5, 12}, 99));
    clips.save(data());
  }

  std::filesystem::path folder() const { return path() / "model"; }
  std::filesystem::path data() const { return path() / "clips.safetensors"; }
  std::filesystem::path out() const { return path() / "out"; }

  /// From transformers and torch.optim.AdamW on these files, as tests/reference trains them.
  static std::vector<double> expected_losses() { return {3.132989, 2.944214}; }
};

}  // namespace testing
