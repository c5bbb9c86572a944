#include <berth/io/checkpoint.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <numeric>
#include <random>
#include <set>

#include "io/forge.hpp"

using namespace berth;
using namespace testing;
namespace fs = std::filesystem;

namespace {

constexpr const char* up = "model.layers.0.mlp.up_proj.weight";
constexpr quant_format formats[] = {quant_format::nf4, quant_format::fp4, quant_format::int8,
                                    quant_format::fp8};

fs::path model(const std::string& name) { return fixtures() / "models" / name; }

std::string refusal(const fs::path& folder) {
  return message_of<file_error>([&] { checkpoint{folder}; });
}

forged floats(const shape& extents, const std::vector<float>& values) {
  return {"F32", extents, bytes_of(values)};
}
forged floats(const shape& extents) {
  return floats(extents, std::vector<float>(static_cast<std::size_t>(extents.elements())));
}
forged text_tensor(const std::string& json) { return {"U8", {json.size()}, json}; }

}  // namespace

DEVICE_TEST("every quantized model dequantizes to exactly the values of the tool that wrote it") {
  int models = 0;
  for (const auto& item : fixtures_in("expected")) {
    const checkpoint source(model_of(item));
    const safetensors_file expected(item);
    for (const auto& name : expected.names()) {
      INFO(item.stem().native(), " ", name);
      const auto loaded = source.load_weight<float, D>(name);
      REQUIRE(loaded.is_quantized());
      CHECK(source.is_quantized(name));
      CHECK(source.shape_of(name) == expected.shape_of(name));
      const auto want = bytes_of(to_vector(expected.load<float, D>(name)));
      CHECK(bool(bytes_of(to_vector(source.load<float, D>(name))) == want));
      CHECK(bool(bytes_of(to_vector(dequantize<float>(transfer<Other>(loaded).packed()))) == want));
      CHECK(bool(bytes_of(to_vector(source.load<bf16, D>(name))) ==
                 bytes_of(to_vector(expected.load<bf16, D>(name)))));
      CHECK(bool(bytes_of(to_vector(source.load<f16, D>(name))) ==
                 bytes_of(to_vector(expected.load<f16, D>(name)))));
    }
    ++models;
  }
  CHECK(models >= 21);
}

DEVICE_TEST("a load takes the bytes announced, on its own device alone, and reports its progress") {
  // No part of a quantized weight, such as its scales, is listed by itself.
  const std::set<std::string> parameter_names{"weight",
                                              "bias",
                                              "A_log",
                                              "dt_bias",
                                              "sinks",
                                              "gate_up_proj",
                                              "gate_up_proj_bias",
                                              "down_proj",
                                              "down_proj_bias",
                                              "layer_scalar",
                                              "scale",
                                              "per_expert_scale",
                                              "per_dim_scale",
                                              "std_bias",
                                              "std_scale",
                                              "position_embedding_table",
                                              "mm_input_projection_weight",
                                              "input_min",
                                              "input_max",
                                              "output_min",
                                              "output_max"};
  for (const auto& item : fixtures_in("models")) {
    INFO(item.native());
    std::size_t latest = 0;
    std::size_t all = 0;
    const checkpoint source(
        item, {.quantize = quant_format::nf4, .progress = [&](std::size_t done, std::size_t total) {
                 CHECK(done > std::exchange(latest, done));
                 all = total;
               }});
    reset_peak_memory<Other>();
    for (const auto& name : source.names()) {
      const std::size_t before = memory_usage<D>().in_use;
      const auto loaded = source.load_weight<bf16, D>(name);
      CHECK(memory_usage<D>().in_use - before == source.bytes_on_device(name, dtype::bf16));
      CHECK(loaded.bytes() == source.bytes_on_device(name, dtype::bf16));
      CHECK(loaded.is_quantized() == source.is_quantized(name));
      CHECK_MESSAGE(parameter_names.contains(name.substr(name.rfind('.') + 1)), name);
    }
    source.load<float, D>(source.names().back());
    CHECK(latest == all);
    CHECK(all > 0);
    CHECK(memory_usage<Other>().peak == memory_usage<Other>().in_use);
  }
}

DEVICE_TEST(
    "quantizing while loading equals quantizing afterwards, and never holds the plain matrix") {
  const scratch_folder scratch;
  const auto plain =
      random_normal<bf16, D>({2201, 1001}, 1);  // three pieces, with blocks across rows
  safetensors_writer writer;
  writer.add("m.weight", plain);
  for (const char* name : {"lm_head.weight", "model.embed_tokens.weight"})
    writer.add(name, zeros<bf16, D>({4, 4}));
  writer.save(scratch.path() / "model.safetensors");
  write_file(scratch.path() / "config.json", "{}");
  for (const quant_format format : {quant_format::nf4, quant_format::int8}) {
    const checkpoint source(scratch.path(), {.quantize = format});
    const std::size_t before = memory_usage<D>().in_use;
    reset_peak_memory<D>();
    const auto loaded = source.load_weight<float, D>("m.weight");
    CHECK(memory_usage<D>().peak - before - loaded.bytes() < 2201 * 1001);
    CHECK(bool(bytes_of(to_vector(dequantize<bf16>(loaded.packed()))) ==
               bytes_of(to_vector(dequantize<bf16>(quantize(plain, format))))));
    CHECK(!source.is_quantized("lm_head.weight"));
    CHECK(!source.is_quantized("model.embed_tokens.weight"));
  }
  for (const quant_format format : formats) {
    CHECK(checkpoint(model("llama-bf16"), {.quantize = format})
              .load_weight<float, D>(up)
              .packed()
              .format() == format);
    CHECK(checkpoint(model("fp4"), {.quantize = format})
              .load_weight<float, D>(up)
              .packed()
              .format() == quant_format::fp4);
  }
}

DEVICE_TEST("any block size, tile and shape follows the formats' formulas") {
  const scratch_folder scratch;
  for (unsigned seed = 0; seed < 60; ++seed) {
    INFO("seed ", seed);
    std::mt19937 random(seed);
    const auto one_of = [&](const std::vector<std::size_t>& choices) {
      return choices[random() % choices.size()];
    };
    const auto reals = [&](std::size_t count) {
      std::vector<float> values(count);
      for (float& value : values) value = static_cast<float>(random() % 100'000) / 77'777 - 0.5F;
      return values;
    };
    const auto bytes = [&](std::size_t count) {
      std::vector<std::uint8_t> values(count);
      for (auto& value : values) value = static_cast<std::uint8_t>(random());
      return values;
    };
    const auto parts = [](std::size_t all, std::size_t size) { return (all + size - 1) / size; };
    const std::size_t rows = one_of({1, 3, 8, 67}), columns = one_of({1, 7, 64, 136, 257});
    const std::size_t block = one_of({1, 5, 8, 32, 64, 96, 128, 4096}), outer = one_of({3, 256});
    const std::size_t high = one_of({1, 2, 128}), wide = one_of({1, 5, 128});
    const std::size_t count = rows * columns, blocks = parts(count, block);
    const bool nested = seed % 2 == 0;

    const auto packed = bytes(parts(count, 2)), scale_codes = bytes(blocks), fp8 = bytes(count);
    const auto levels = reals(16), absmax = reals(blocks), scale_levels = reals(256);
    const auto outers = reals(parts(blocks, outer)),
               grid = reals(parts(rows, high) * parts(columns, wide));
    forged_file tensors{
        {"a.weight", {"U8", {packed.size(), 1}, bytes_of(packed)}},
        {"a.weight.quant_map", floats({16}, levels)},
        {"a.weight.absmax",
         nested ? forged{"U8", {blocks}, bytes_of(scale_codes)} : floats({blocks}, absmax)},
        {"a.weight.quant_state.bitsandbytes__nf4",
         text_tensor(detail::text(
             R"({"quant_type":"nf4","dtype":"float32","blocksize":)", block, R"(,"shape":)",
             shape{rows, columns},
             nested ? detail::text(
                          R"(,"nested_dtype":"float32","nested_offset":0.3,"nested_blocksize":)",
                          outer)
                    : "",
             "}"))},
        {"b.weight", {"F8_E4M3", {rows, columns}, bytes_of(fp8)}},
        {seed % 3 == 0 ? "b.weight_scale" : "b.weight_scale_inv",
         floats({parts(rows, high), parts(columns, wide)}, grid)}};
    if (nested) tensors["a.weight.nested_absmax"] = floats({outers.size()}, outers);
    if (nested) tensors["a.weight.nested_quant_map"] = floats({256}, scale_levels);
    const std::string size = to_string(shape{high, wide});
    write_model(
        scratch.path(),
        seed % 3 == 0
            ? R"({"quantization_config":{"quant_method":"compressed-tensors","format":"float-quantized",)"
              R"("config_groups":{"g":{"weights":{"type":"float","strategy":"block","block_structure":)" +
                  size + "}}}}}"
            : R"({"quantization_config":{"quant_method":"fp8","weight_block_size":)" + size + "}}",
        tensors);

    const checkpoint source(scratch.path());
    const auto a = to_vector(source.load<float, D>("a.weight"));
    const auto b = to_vector(source.load<float, D>("b.weight"));
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < count; ++i) {
      const volatile float product =
          scale_levels[scale_codes[i / block]] * outers[i / block / outer];
      const float scale = nested ? product + 0.3F : absmax[i / block];
      wrong += a[i] != levels[i % 2 == 0 ? packed[i / 2] >> 4 : packed[i / 2] & 15U] * scale;
      const int exponent = fp8[i] >> 3 & 15, fraction = fp8[i] & 7;
      const auto value = static_cast<float>(
          exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10));
      const float factor = grid[i / columns / high * parts(columns, wide) + i % columns / wide];
      wrong += (fp8[i] & 127) == 127 ? !std::isnan(b[i])
                                     : b[i] != (fp8[i] < 128 ? value : -value) * factor;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("FP8 with a null block size has one scale") {
  const scratch_folder scratch;
  write_model(scratch.path(),
              R"({"quantization_config":{"quant_method":"fp8","weight_block_size":null}})",
              {{"m.weight", {"F8_E4M3", {2, 1}, "\x38\xFE"}},
               {"m.weight_scale_inv", floats({}, {3})},
               {"m.activation_scale", floats({})}});
  const checkpoint source(scratch.path());
  CHECK(source.names() == std::vector<std::string>{"m.weight"});
  CHECK(to_vector(source.load<float, cpu<0>>("m.weight")) == std::vector<float>{3, -3 * 448});
  check_mentions(message_of([&] { source.load<std::int32_t, cpu<0>>("m.weight"); }),
                 {"m.weight", "quantized"});
  check_mentions(message_of<file_error>([&] { source.shape_of("m.bias"); }), {"no tensor m.bias"});
}

TEST_CASE("a model in the hub's cache loads through its links") {
  const scratch_folder cache;
  for (const char* name : {"blobs", "refs", "snapshots/abc"})
    fs::create_directories(cache.path() / name);
  write_file(cache.path() / "refs/main", "abc");
  int blobs = 0;
  for (const auto& item : fs::directory_iterator(model("nf4-sharded"))) {
    const std::string blob = "blobs/" + std::to_string(blobs++);
    fs::copy_file(item.path(), cache.path() / blob);
    fs::create_symlink("../../" + blob, cache.path() / "snapshots/abc" / item.path().filename());
  }
  const auto values = [](const fs::path& folder) {
    return to_vector(checkpoint(folder).load<float, cpu<0>>(up));
  };
  CHECK(values(cache.path() / "snapshots/abc") == values(model("nf4-sharded")));
  CHECK(values(cache.path()) == values(model("nf4-sharded")));
}

TEST_CASE("each damaged checkpoint is refused when it is opened") {
  int folders = 0;
  for (const auto& item : fixtures_in("bad")) {
    check_mentions(refusal(item), words_of(contents_of(item / "expect.txt")));
    ++folders;
  }
  CHECK(folders >= 17);
}

TEST_CASE("any part of a quantized weight that is missing, short or unused is refused") {
  const scratch_folder scratch;
  const std::string module = "model.layers.0.mlp.up_proj";
  const auto plain = tensors_of(model("llama-bf16") / "model.safetensors").at(up);
  for (const char* name :
       {"nf4-double", "nf4-storage-bf16", "fp4", "int8", "fp8-channel", "fp8-block-ragged"}) {
    const std::string config = contents_of(model(name) / "config.json");
    const auto whole = tensors_of(model(name) / "model.safetensors");
    const auto check_refused = [&](const forged_file& tensors) {
      write_model(scratch.path(), config, tensors);
      check_mentions(refusal(scratch.path()), {module});
    };
    auto bare = whole;
    for (const auto& [key, part] : whole) {
      if (!key.starts_with(module) || key.ends_with("weight_format")) continue;
      INFO(name, " ", key);
      auto tensors = whole;
      tensors.erase(key);
      check_refused(tensors);
      tensors[key] = part;
      tensors[key].data.resize(part.data.size() -
                               part.data.size() / static_cast<std::size_t>(part.shape[0]));
      --tensors[key].shape[0];
      if (key != up || part.dtype != "F8_E4M3")
        check_refused(tensors);  // a ragged block may be shorter
      if (key == up) continue;
      check_refused({{up, plain}, {key, part}});
      bare.erase(key);
    }
    check_refused(bare);
  }
}

TEST_CASE("bad quantization states, settings and layouts are named") {
  const scratch_folder scratch;
  const auto check_refused = [&](const std::string& settings, const forged_file& tensors,
                                 const char* words) {
    write_model(scratch.path(), R"({"quantization_config":)" + settings + "}", tensors);
    check_mentions(refusal(scratch.path()), words_of(words));
  };
  for (const auto& [change, words] :
       std::map<std::string, const char*>{{R"("blocksize":0)", "blocksize"},
                                          {R"("blocksize":-64)", "blocksize"},
                                          {R"("shape":[4])", "shape"},
                                          {R"("shape":[4,4])", "[4, 4] bytes"},
                                          {R"("shape":[4294967296,4294967296])", "shape"},
                                          {R"("dtype":"int8")", "dtype"},
                                          {R"("quant_type":"fp4")", "quant_type fp4"},
                                          {R"("nested_offset":1)", "nested_blocksize"},
                                          {"]", "JSON"},
                                          {std::string(1 << 16, ' '), "limit"}}) {
    check_refused(
        "null",
        {{"m.weight", {"U8", {2, 1}, "ab"}},
         {"m.weight.absmax", floats({1})},
         {"m.weight.quant_map", floats({16})},
         {"m.weight.quant_state.bitsandbytes__nf4",
          text_tensor(R"({"quant_type":"nf4","blocksize":64,"dtype":"float16","shape":[2,2],)" +
                      change + "}")}},
        words);
  }
  const forged_file fp8{{"m.weight", {"F8_E4M3", {2, 2}, "abcd"}},
                        {"m.weight_scale_inv", floats({2, 2})}};
  check_refused(R"({"quant_method":"awq"})", {}, "awq AWQ");
  check_refused(R"({"quant_method":"compressed-tensors","format":"pack-quantized"})", {},
                "pack-quantized");
  check_refused(R"({"quant_method":"fp8","weight_block_size":[0,1]})", fp8, "weight_block_size");
  check_refused(R"({"quant_method":"fp8","weight_block_size":[2,1]})", fp8, "weight_scale_inv [1,");
  check_refused("null", fp8, "weight_scale_inv config.json");
  check_refused("7", {}, "quantization_config");
  check_refused("null", {{"m.qweight", {"I32", {1, 1}, "abcd"}}}, "m.qweight GPTQ AWQ");
  check_refused("null", {{"m.weight", {"F8_E5M2", {1, 1}, "a"}}}, "m.weight F8_E5M2");
  check_refused("null",
                {{"m.weight", {"I8", {1, 1}, "a"}},
                 {"m.SCB", floats({1})},
                 {"m.weight_format", {"U8", {}, "\2"}}},
                "weight_format tiled");
}

TEST_CASE("a folder without usable weights says what it has instead") {
  const scratch_folder scratch;
  const fs::path& folder = scratch.path();
  check_mentions(refusal(folder / "absent"), {"absent", "No such"});
  check_mentions(refusal(folder), {"model.safetensors"});
  for (const auto& [name, word] :
       {std::pair("q4.gguf", "GGUF"), std::pair("pytorch_model.bin", "pickle")}) {
    write_file(folder / name, "x");
    check_mentions(refusal(folder), {name, word});
    check_mentions(refusal(folder / name), {name, word});
    fs::remove(folder / name);
  }
  write_file(folder / "a", file_of({{"x", floats({1})}}));
  write_file(folder / "b", file_of({{"x", floats({1})}, {"y", floats({1})}}));
  const auto with_index = [&](const std::string& map) {
    write_file(folder / "model.safetensors.index.json", R"({"weight_map":)" + map + "}");
    return refusal(folder);
  };
  check_mentions(with_index(R"({"x":"a"})"), {"config.json"});
  write_file(folder / "config.json", "{}");
  check_mentions(with_index("[]"), {"weight_map"});
  check_mentions(with_index(R"({"x":"a","y":"a"})"), {"lists y"});
  check_mentions(with_index(R"({"x":"a","y":"b"})"), {"x is also in b"});
  check_mentions(with_index(R"({"x":")" + (folder / "a").native() + "\"}"), {"inside the folder"});
  check_mentions(with_index(R"({"x":"sub/../../a"})"), {"sub/../../a", "inside the folder"});
}

TEST_CASE("the sample fingerprint tells models apart, however their files are laid out") {
  std::vector<float> ramp(4000);
  std::iota(ramp.begin(), ramp.end(), 0.0F);
  const forged_file tensors{{"a.weight", floats({40, 100}, ramp)}, {"b.bias", floats({2}, {1, 2})}};
  const std::string config = R"({"n": 10, "more": {"x": [true, "y", null]}})";
  const auto fingerprint = [](const std::string& json, const forged_file& file) {
    const scratch_folder folder;
    write_model(folder.path(), json, file);
    return checkpoint(folder.path()).sample_fingerprint();
  };
  const std::uint64_t expected = fingerprint(config, tensors);
  CHECK(expected == 6119488848689565154ULL);  // checkpoints record it

  const scratch_folder sharded;
  write_file(sharded.path() / "config.json", R"({"more":{"x":[true,"y",null]},"n":1e1})");
  write_file(sharded.path() / "2.safetensors", file_of({*tensors.begin()}));
  write_file(sharded.path() / "1.safetensors", file_of({*tensors.rbegin()}));
  write_file(sharded.path() / "model.safetensors.index.json",
             R"({"weight_map": {"a.weight": "2.safetensors", "b.bias": "1.safetensors"}})");
  CHECK(checkpoint(sharded.path()).sample_fingerprint() == expected);

  CHECK(fingerprint(R"({"n": 10, "more": {"x": [false, "y", null]}})", tensors) != expected);
  const auto with = [&](const std::string& name, const forged& values) {
    forged_file changed = tensors;
    changed[name] = values;
    return fingerprint(config, changed);
  };
  CHECK(with("a.weight", floats({100, 40}, ramp)) != expected);
  CHECK(with("b.bias", floats({2}, {1, 3})) != expected);
  CHECK(with("b.bias", {"I32", {2}, tensors.at("b.bias").data}) != expected);
  for (const std::size_t at : {0U, 2000U, 3999U}) {
    std::vector<float> other = ramp;
    other[at] = -1;
    CHECK(with("a.weight", floats({40, 100}, other)) != expected);
  }
}

TEST_CASE("FP8 scales may be powers of two, under each name that transformers takes") {
  const scratch_folder scratch;
  for (const char* name : {"m.weight_scale_inv", "m.scale", "m.qscale_weight"}) {
    for (const char* type : {"F8_E8M0", "U8"}) {
      write_model(scratch.path(),
                  R"({"quantization_config":{"quant_method":"fp8","weight_block_size":[1,1]}})",
                  {{"m.weight", {"F8_E4M3", {1, 3}, "\x38\xB8\x3C"}},
                   {name, {type, {1, 3}, "\x7F\x82\x75"}}});
      const checkpoint source(scratch.path());
      CHECK(source.names().size() == 1);
      CHECK(to_vector(source.load<float, cpu<0>>("m.weight")) ==
            std::vector<float>{1, -8, 1.5F / 1024});
    }
  }
}

TEST_CASE("quantization settings have the defaults and the precedence of transformers") {
  const scratch_folder scratch;
  const auto loaded = [&](const std::string& config, const forged_file& tensors) {
    write_model(scratch.path(), config, tensors);
    return to_vector(checkpoint(scratch.path()).load<float, cpu<0>>("m.weight"))[0];
  };
  const forged_file plain{{"m.weight", floats({1, 1}, {2})}};
  for (const std::string settings :
       {"null", "{}", R"({"quant_method":"other","load_in_8bit":true})",
        R"({"quant_method":"compressed-tensors","kv_cache_scheme":{"num_bits":8}})"})
    CHECK(loaded(R"({"quantization_config":)" + settings + "}", plain) == 2);

  // 1.125 times 1 + 2^-7 does not fit bf16.
  const forged_file fp8{{"m.weight", {"F8_E4M3", {1, 1}, "9"}},
                        {"m.weight_scale", {"BF16", {1, 1}, "\x81\x3F"}}};
  CHECK(loaded(R"({"quantization_config":{"quant_method":"fp8"}})", fp8) == 1.125F * 1.0078125F);
  const std::string compressed =
      R"({"quantization_config":null,"compression_config":{"quant_method":"compressed-tensors",)"
      R"("quantization_config":{"format":"float-quantized","config_groups":{"g":{"weights":)"
      R"({"type":"float")";
  CHECK(loaded(compressed + "}}}}}}", fp8) == 1.1328125F);
  check_mentions(message_of([&] { loaded(compressed + R"(,"num_bits":4}}}}}})", fp8); }),
                 {"num_bits"});
  check_mentions(message_of([&] {
                   loaded(compressed + R"(}}},"sparsity_config":{"format":"sparse-bitmask"}}}})",
                          fp8);
                 }),
                 {"sparsity_config"});
}

TEST_CASE("the weights' files are chosen as transformers chooses them") {
  const scratch_folder scratch;
  const auto loaded = [&](const std::string& named) {
    write_file(scratch.path() / "config.json", R"({"transformers_weights":)" + named + "}");
    return to_vector(checkpoint(scratch.path()).load<float, cpu<0>>("a"))[0];
  };
  write_file(scratch.path() / "model.safetensors", file_of({{"a", floats({1}, {1})}}));
  write_file(scratch.path() / "2.safetensors", file_of({{"a", floats({1}, {2})}}));
  write_file(scratch.path() / "b.safetensors", file_of({{"b", floats({1})}}));
  write_file(scratch.path() / "model.safetensors.index.json",
             R"({"weight_map":{"a":"b.safetensors","b":"2.safetensors",)"
             R"("lm_head.weight":"b.safetensors"}})");
  CHECK(loaded("null") == 1);
  CHECK(loaded(R"("2.safetensors")") == 2);
  CHECK(loaded(R"("model.safetensors.index.json")") == 2);
  for (const char* bad : {R"("../model.safetensors")", R"("model.bin")", "1"})
    check_mentions(message_of<file_error>([&] { loaded(bad); }), {"transformers_weights", bad});
  fs::remove(scratch.path() / "model.safetensors");
  fs::create_symlink("nowhere", scratch.path() / "model.safetensors");
  CHECK(loaded("null") == 2);
}

TEST_CASE(
    "a file that is written to while it is open is refused, and one that is replaced is not") {
  const scratch_folder scratch;
  const fs::path path = scratch.path() / "model.safetensors";
  write_model(scratch.path(), "{}", {{"a", floats({1}, {1})}});
  fs::last_write_time(path, fs::last_write_time(path) - std::chrono::seconds(5));
  const checkpoint overwritten(scratch.path());
  write_file(path, file_of({{"a", floats({1}, {2})}}));
  check_mentions(message_of<file_error>([&] { overwritten.load<float, cpu<0>>("a"); }),
                 {"model.safetensors", "changed"});

  const checkpoint replaced(scratch.path());
  fs::remove(path);
  write_file(path, file_of({{"a", floats({1}, {3})}}));
  CHECK(to_vector(replaced.load<float, cpu<0>>("a"))[0] == 2);
}
