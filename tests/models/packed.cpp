// Whole families from checkpoints that are stored quantized, as the tools of each format spell
// them.
#include <berth/models/families.hpp>

#include <nlohmann/json.hpp>

#include "generation/scoring.hpp"
#include "io/forge.hpp"
#include "parallel/llama_run.hpp"
#include "support/families.hpp"

using namespace berth;
using namespace testing;
using nlohmann::json;
using std::int64_t;

namespace {

using any_weights = decoder_weights<any_family>;
using host_model = decoder<any_family, float, cpu<0>, cpu<1>>;

/// Random codes in the layout of one of the quantized fixtures, with integers in groups of 16.
class packer {
 public:
  explicit packer(std::string name) : format_(std::move(name)) {}

  json settings() const {
    if (format_ == "fp8") return {{"quant_method", "fp8"}};
    const auto file = fixtures() / "quantized/models" / format_ / "config.json";
    json all = json::parse(contents_of(file))["quantization_config"];
    if (format_ == "awq" || format_ == "gptq-actorder") all["group_size"] = 16;
    if (format_ == "int4-asymmetric") all["config_groups"]["group_0"]["weights"]["group_size"] = 16;
    return all;
  }

  bool takes(int64_t out, int64_t in) const {
    return out % 8 == 0 && in % (format_ == "mxfp4-compressed" ? 32 : 16) == 0;
  }

  /// By the ending of their names.
  forged_file parts(int64_t out, int64_t in) {
    const int64_t groups = in / 16;
    if (format_ == "fp8") {
      const shape tiles{(out + 127) / 128, (in + 127) / 128};
      return {{"weight", bytes("F8_E4M3", {out, in}, 0x38, 0x8F)},
              {"weight_scale_inv", scales(tiles, 0.03F)}};
    }
    if (format_ == "mxfp4-compressed") {
      return {{"weight_packed", bytes("U8", {out, in / 2})},
              {"weight_scale", bytes("U8", {out, in / 32}, 121, 1)}};
    }
    if (format_ == "nvfp4-modelopt") {
      return {{"weight", bytes("U8", {out, in / 2})},
              {"weight_scale", bytes("F8_E4M3", {out, groups}, 0x38, 7)},
              {"weight_scale_2", scales({}, 0.02F)}};
    }
    if (format_ == "int4-asymmetric") {
      return {{"weight_packed", words({out, in / 8})},
              {"weight_zero_point", words({out / 8, groups})},
              {"weight_scale", scales({out, groups}, 0.01F)},
              {"weight_shape", {"I64", {2}, bytes_of<int64_t>({out, in})}}};
    }
    forged_file all{{"qweight", words(format_ == "awq" ? shape{in, out / 8} : shape{in / 8, out})},
                    {"qzeros", words({groups, out / 8})},
                    {"scales", scales({groups, out}, 0.01F)}};
    if (format_ == "awq") return all;
    std::vector<std::int32_t> index(static_cast<std::size_t>(in));
    for (auto& group : index) group = static_cast<std::int32_t>(next() % groups);
    all["g_idx"] = {"I32", {in}, bytes_of(index)};
    return all;
  }

 private:
  int64_t next() { return static_cast<int64_t>(detail::random_bits(1, count_++) % 256); }

  forged bytes(const char* type, const shape& extents, int base = 0, int mask = 255) {
    std::string data(static_cast<std::size_t>(extents.elements()), 0);
    for (char& each : data) each = static_cast<char>(base ^ (next() & mask));
    return {type, extents, data};
  }

  forged words(const shape& extents) {
    return {"I32", extents, bytes("U8", {4 * extents.elements()}).data};
  }

  forged scales(const shape& extents, float size) {
    std::vector<f16> values(static_cast<std::size_t>(extents.elements()));
    for (f16& each : values) each = f16(size * (1 + static_cast<float>(next()) / 256));
    return {"F16", extents, bytes_of(values)};
  }

  std::string format_;
  std::uint64_t count_ = 0;
};

/// The tools store each expert's matrices apart, and leave plain what does not fit their groups.
void write_packed(const std::filesystem::path& to, const std::string& family, packer tool) {
  const auto folder = fixtures() / "models" / family;
  const any_weights usual = checkpoint(folder, {.quantize = quant_format::nf4});
  forged_file tensors = tensors_of(folder / "model.safetensors");
  const auto add = [&](const std::string& module, int64_t out, int64_t in) {
    for (const auto& [ending, part] : tool.parts(out, in))
      tensors[detail::text(module, ".", ending)] = part;
  };
  for (const auto& [name, size] : usual.tensor_shapes()) {
    if (!usual.is_quantized(name) || !tool.takes(size[-2], size[-1])) continue;
    const std::string stored = usual.stored_name(name), module = detail::module_of(stored);
    if (size.rank() == 2) {
      tensors.erase(stored);
      add(module, size[0], size[1]);
    } else if (name.ends_with(".down_proj")) {
      tensors.erase(stored);
      tensors.erase(module + ".gate_up_proj");
      for (int64_t i = 0; i < size[0]; ++i) {
        add(detail::text(module, ".", i, ".gate_proj"), size[2], size[1]);
        add(detail::text(module, ".", i, ".up_proj"), size[2], size[1]);
        add(detail::text(module, ".", i, ".down_proj"), size[1], size[2]);
      }
    }
  }
  json config = usual.config_json();
  config["quantization_config"] = tool.settings();
  write_model(to, config.dump(), tensors);
}

void write_dequantized(const std::filesystem::path& to, const checkpoint& source) {
  safetensors_writer writer;
  for (const std::string& name : source.names()) writer.add(name, source.load<float, cpu<0>>(name));
  writer.save(to / "model.safetensors");
  json config = source.config();
  config.erase("quantization_config");
  write_file(to / "config.json", config.dump());
}

std::vector<double> gradients_of(const host_model& model) {
  model.make_pipeline().train(made_up_batches<cpu<0>>({{20, 9}}));
  std::vector<double> all;
  for (const parameter& each : model.parameters()) {
    for (const float value : each.gradient()) all.push_back(value);
  }
  return all;
}

}  // namespace

TEST_CASE("a family in any stored format trains and generates as its dequantized weights do") {
  for (const std::string& family : families_to_sweep()) {
    if (!family.starts_with("qwen3.5") && !family.starts_with("gemma4")) continue;
    for (const char* format :
         {"awq", "gptq-actorder", "int4-asymmetric", "nvfp4-modelopt", "mxfp4-compressed", "fp8"}) {
      INFO(family, " in ", std::string(format));
      const scratch_folder stored, plain;
      write_packed(stored.path(), family, packer(format));
      const checkpoint source(stored.path());
      write_dequantized(plain.path(), source);
      const any_weights weights = source;
      CHECK(std::ranges::count_if(source.names(), [&](const std::string& name) {
              return source.is_quantized(name);
            }) >= weights.config().blocks);

      const decoder_options options{.lora = lora_options{.rank = 2}, .recompute = true};
      check_estimate<bf16, cpu<0>, cpu<1>>(family, weights, options, {{48, 32}, {48, 32}}, 1.3);
      const host_model model(weights, options);
      CHECK(relative_error(gradients_of(model),
                           gradients_of(host_model(checkpoint(plain.path()), options))) < 1e-4);
      CHECK(sampler_error<cpu<0>>(model, made_up_prompts({1, 7}), {.new_tokens = 3}) < 1e-4);
    }
  }
}

TEST_CASE("the bias that AutoGPTQ gives every layer is ignored only if it is zero") {
  const auto folder = fixtures() / "quantized/models/gptq";
  const std::string module = "model.layers.0.mlp.down_proj";
  forged_file tensors = tensors_of(folder / "model.safetensors");
  const int64_t outputs = tensors[module + ".scales"].shape[1];
  forged& bias = tensors[module + ".bias"];
  bias = {"F16", {outputs}, bytes_of(std::vector<f16>(static_cast<std::size_t>(outputs), f16(0)))};
  const scratch_folder changed;
  const auto open = [&] {
    write_model(changed.path(), contents_of(folder / "config.json"), tensors);
    return any_weights(checkpoint(changed.path()));
  };
  CHECK_FALSE(open().contains(module + ".bias"));
  bias.data.back() = 1;
  check_mentions(message_of<file_error>(open), {module + ".bias", "belongs to no part"});
}
