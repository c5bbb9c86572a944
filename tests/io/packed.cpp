// AWQ, GPTQ, packed compressed-tensors, NVFP4 and MXFP4. checkpoint.cpp compares their values.
#include <berth/io/checkpoint.hpp>
#include <berth/nn/decoding.hpp>
#include <berth/nn/linear.hpp>

#include <nlohmann/json.hpp>

#include "io/forge.hpp"
#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const std::string module = "model.layers.0.mlp.down_proj", down = module + ".weight";

/// A fixture's model, to be changed and opened.
struct variant : scratch_folder {
  explicit variant(const std::string& name)
      : folder(fixtures() / "quantized/models" / name),
        config(json::parse(contents_of(folder / "config.json"))),
        tensors(tensors_of(folder / "model.safetensors")) {}

  json& settings() { return config["quantization_config"]; }
  json& weights() { return settings()["config_groups"]["group_0"]["weights"]; }

  checkpoint open() const {
    write_model(path(), config.dump(), tensors);
    return checkpoint(path());
  }

  void check_refused(const std::vector<std::string>& words) const {
    check_mentions(message_of<file_error>([&] { open(); }), words);
  }

  std::vector<double> expected() const {
    const auto file = fixtures() / "quantized/expected" / folder.filename().concat(".safetensors");
    return values_of(safetensors_file(file).load<float, cpu<0>>(down));
  }
  bool holds() const { return values_of(open().load<float, cpu<0>>(down)) == expected(); }

  fs::path folder;
  json config;
  forged_file tensors;
};

std::vector<std::string> model_names() {
  std::vector<std::string> all;
  for (const auto& item : fs::directory_iterator(fixtures() / "quantized/models"))
    all.push_back(item.path().filename());
  return all;
}

/// The shards on three devices, joined again.
template <class D, class Other>
std::vector<double> through_shards(const checkpoint& source, const std::string& name, int axis) {
  using namespace detail;
  const std::vector<device*> places{&device_for<D>(), &device_for<Other>(), &device_for<D>()};
  const array whole = allocate(*places[0], dtype::f32, source.shape_of(name));
  i64 first = 0;
  for (const weight_data& part : load_parts(source, name, places, dtype::f32, axis, {}, true)) {
    const i64 count = part.extents()[axis];
    assign(sliced(whole, axis, first, count),
           dequantized(*moved_to(*places[0], part.packed), dtype::f32));
    first += count;
  }
  return values_of(whole);
}

}  // namespace

DEVICE_TEST("packed weights keep their values in shards and in stacks, and multiply few rows") {
  for (const std::string& name : model_names()) {
    CAPTURE(name);
    const variant model(name);
    const checkpoint source(model.folder);
    std::vector<double> want = model.expected();
    for (const int axis : {0, 1}) CHECK(bool(through_shards<D, Other>(source, down, axis) == want));

    const linear<float, D> layer{source.load_weight<float, D>(down), {}, {}};
    CHECK(8 * layer.weight.bytes() < 8800 + (name == "int8-packed" ? 9 : 6) * want.size());
    for (const std::int64_t rows : {1, 5}) {
      const auto x = random_normal<float, D>({rows, layer.weight.shape()[1]}, 1);
      const auto dense = values_of(layer(x));
      const decoding scope;
      CHECK(relative_error(values_of(layer(x)), dense) < 1e-6);
    }

    const auto stack = transfer<Other>(stack_weights<float, D>({layer.weight, layer.weight}));
    const std::vector<double> once = want;
    want.insert(want.end(), once.begin(), once.end());
    CHECK(bool(values_of(dequantize<float>(stack.packed())) == want));
  }
}

DEVICE_TEST("MXFP4 blocks and scales are one packed stack of experts") {
  variant model("mxfp4-compressed");
  model.settings() = {{"quant_method", "mxfp4"}};
  model.tensors = {{"e.down_blocks", {"U8", {4, 16, 3, 16}, model.tensors[down + "_packed"].data}},
                   {"e.down_scales", {"U8", {4, 16, 3}, model.tensors[down + "_scale"].data}}};
  const checkpoint source = model.open();
  CHECK(source.names() == std::vector<std::string>{"e.down"});
  CHECK(source.shape_of("e.down") == shape{4, 16, 96});
  const std::size_t before = memory_usage<D>().in_use;
  const auto stack = source.load_weight<bf16, D>("e.down").packed();
  CHECK(stack.format() == quant_format::mxfp4);
  CHECK(stack.bytes() == source.bytes_on_device("e.down", dtype::bf16));
  CHECK(stack.bytes() == memory_usage<D>().in_use - before);
  CHECK(bool(values_of(dequantize<float>(stack)) == model.expected()));
  for (const int axis : {0, 1, 2})
    CHECK(bool(through_shards<D, Other>(source, "e.down", axis) == model.expected()));
  model.tensors["e.down_scales"].shape = {4, 3, 16};
  model.check_refused({"e.down_scales", "[4, 16, 3]"});
  model.tensors.erase("e.down_scales");
  model.check_refused({"e.down_scales", "missing"});
}

TEST_CASE("any part of a packed weight that is missing, reshaped or retyped is refused") {
  for (const std::string& name : model_names()) {
    variant model(name);
    std::erase_if(model.tensors, [](const auto& each) { return !each.first.starts_with(module); });
    const forged_file whole = model.tensors;
    for (const auto& [key, part] : whole) {
      if (key.find(".input_") != std::string::npos) continue;
      INFO(name, " ", key);
      model.tensors = whole;
      model.tensors[key] = {part.dtype, detail::appended({2}, part.shape), part.data + part.data};
      model.check_refused({module});
      model.tensors[key] = {"I16", part.shape,
                            std::string(2 * std::size_t(part.shape.elements()), 0)};
      model.check_refused({module});
      model.tensors.erase(key);
      if (name == "gptq" && key.ends_with(".g_idx"))
        CHECK(model.holds());  // without desc_act it says nothing
      else
        model.check_refused({module});
    }
    model.tensors = whole;
    model.tensors[down] = {"F32", {1, 1}, "abcd"};
    model.check_refused({module});
  }
}

TEST_CASE("settings that change a packed weight's meaning are refused by name") {
  struct change {
    const char *model, *key;
    json value;
  };
  for (const auto& [name, key, value] :
       std::initializer_list<change>{{"awq", "bits", 8},
                                     {"awq", "format", "gemv_fast"},
                                     {"awq", "zero_point", false},
                                     {"awq", "backend", "llm-awq"},
                                     {"gptq", "bits", 3},
                                     {"gptq", "checkpoint_format", "marlin"},
                                     {"gptq", "group_size", 0},
                                     {"nvfp4-modelopt", "quant_algo", "NVFP4_AWQ"},
                                     {"nvfp4-modelopt", "group_size", 32},
                                     {"int4-symmetric", "num_bits", 2},
                                     {"int4-symmetric", "strategy", "tensor"},
                                     {"nvfp4-compressed", "group_size", 32}}) {
    variant model(name);
    (model.settings()["quant_method"] == "compressed-tensors" ? model.weights()
                                                              : model.settings())[key] = value;
    model.check_refused({key});
  }
  variant symmetric("int4-symmetric");
  symmetric.weights()["symmetric"] = false;
  symmetric.check_refused({"weight_zero_point", "missing"});
  variant scaled("nvfp4-compressed");
  scaled.tensors[down + "_global_scale"].data = bytes_of<float>({0});
  scaled.check_refused({down + "_global_scale", "positive"});
}

TEST_CASE("older and mixed settings give the same packed weights") {
  variant older("nvfp4-modelopt");
  older.config.erase("quantization_config");
  fs::copy(older.folder / "hf_quant_config.json", older.path());
  CHECK(older.holds());

  // Version 2 stores the zero points themselves.
  variant second("gptq");
  second.settings()["checkpoint_format"] = second.settings()["format"] = "gptq_v2";
  std::ranges::fill(second.tensors[module + ".qzeros"].data, '\x88');
  CHECK(second.holds());
  second.settings()["checkpoint_format"] = second.settings()["format"] = "GPTQ_V2";
  CHECK(second.holds());

  variant mixed("int4-asymmetric");
  mixed.settings()["format"] = "mixed-precision";
  for (const char* other : {"int8-packed", "int4-symmetric", "nvfp4-compressed"})
    mixed.settings()["config_groups"][other] =
        variant(other).settings()["config_groups"]["group_0"];
  CHECK(mixed.holds());
}
