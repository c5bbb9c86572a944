// A libFuzzer target for everything that berth parses in a checkpoint. An input is a safetensors
// file, or config.json, a zero byte and such a file, or a quantization state. Whatever is accepted
// is then loaded, so the sanitizers also see every index that a file can steer.
#include <berth/io/checkpoint.hpp>
#include <berth/tensor/host.hpp>

#include <cstdlib>
#include <fstream>

namespace {

struct scratch_folder {
  std::string path = std::filesystem::temp_directory_path() / "berth-fuzz-XXXXXX";

  scratch_folder() {
    if (mkdtemp(path.data()) == nullptr) std::abort();
  }
  ~scratch_folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
};

/// Only a `file_error` of one line may come of bad input.
template <class Work>
void attempt(Work work) {
  try {
    work();
  } catch (const berth::file_error& error) {
    if (std::string_view(error.what()).find('\n') != std::string_view::npos) std::abort();
  }
}

void load_shards(const berth::checkpoint& model, const std::string& name) {
  auto* const place = &berth::detail::device_for<berth::cpu<0>>();
  for (int axis = 0; axis < model.shape_of(name).rank(); ++axis) {
    try {
      load_parts(model, name, {place, place}, berth::dtype::f32, axis, {}, false);
    } catch (const berth::usage_error&) {  // not every matrix can be cut along every axis
      continue;
    }
  }
  berth::synchronize<berth::cpu<0>>();
}

void load_all(std::string_view config, std::string_view weights) {
  static const scratch_folder folder;
  std::ofstream(folder.path + "/config.json", std::ios::binary) << config;
  std::ofstream(folder.path + "/model.safetensors", std::ios::binary) << weights;
  const berth::checkpoint model(folder.path, {.quantize = berth::quant_format(weights.size() % 4)});
  for (const std::string& name : model.names()) {
    berth::to_vector(model.load<float, berth::cpu<0>>(name));
    const auto loaded = model.load_weight<berth::f16, berth::cpu<0>>(name);
    if (loaded.bytes() != model.bytes_on_device(name, berth::dtype::f16)) std::abort();
    if (loaded.is_quantized()) load_shards(model, name);
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::size_t split = input.find('\0');
  if (split == std::string_view::npos) {
    // Text alone gets past the length field, which most mutations break.
    attempt([&] { berth::detail::parse_quant_state(input, "state").bytes(); });
    attempt([&] { berth::detail::parse_header(input, 16, "header"); });
  } else if (input.starts_with("{\"") || input.starts_with("{\n")) {
    attempt([&] { load_all(input.substr(0, split), input.substr(split + 1)); });
  } else {
    attempt([&] { load_all("{}", input); });
  }
  return 0;
}
