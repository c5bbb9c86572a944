// Writes every weight of a checkpoint under its plain name, as float32.
#include <berth/io/checkpoint.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/io/same_file.hpp>
#include <berth/ops/layout.hpp>

#include "common/flags.hpp"
#include "common/progress_bar.hpp"

using namespace berth;

namespace {

/// One weight is in memory at a time: the writer asks for each when its turn comes.
template <Device D>
void write_plain(const checkpoint& model, const std::string& out) {
  safetensors_writer writer;
  writer.set_metadata("format", "pt");
  for (const std::string& name : model.names()) {
    // A plain checkpoint has the inputs of a stack of experts first.
    shape extents = model.shape_of(name);
    const bool stack = extents.rank() == 3 && model.is_quantized(name);
    if (stack) std::swap(extents[1], extents[2]);
    writer.add(name, extents, [&model, name, stack] {
      const weight<float, D> loaded = model.load_weight<float, D>(name);
      if (!loaded.is_quantized()) return loaded.plain();
      const tensor<float, D> values = dequantize<float>(loaded.packed());
      return stack ? transpose(values, 1, 2) : values;
    });
  }
  writer.save(out);
}

void refuse_to_overwrite(const checkpoint& model, const std::string& out) {
  auto inputs = model.files();
  inputs.push_back(model.folder() / "config.json");
  inputs.push_back(model.folder() / "model.safetensors.index.json");
  inputs.push_back(model.folder() / "model.safetensors");  // it would hide the shards
  for (const auto& input : inputs) {
    if (berth::same_file(out, input))
      throw usage_error(out + " is part of the checkpoint; choose another name for the output");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  std::string folder;
  std::string out;
  std::string device = "cpu:0";
  std::string format = "off";
  examples::command_line flags(
      "dequantize", "Writes every weight of a checkpoint under its plain name, as float32.");
  flags.text("MODEL_DIR", folder, "DIR", "A Hugging Face checkpoint folder").required();
  flags.text("OUT", out, "FILE", "The safetensors file to write").required();
  flags.text("--device", device, "DEVICE", "Where to dequantize: cpu:N or cuda:N").show_default();
  flags.choice("--quantize", format, examples::quant_formats, "First quantize plain weights");
  if (!flags.parse(argc, argv)) return 0;

  examples::progress_bar bar("dequantizing");
  load_options options{.progress = bar.callback()};
  if (format != "off") options.quantize = parse_quant_format(format);
  const checkpoint model(folder, options);
  refuse_to_overwrite(model, out);
  with_devices<1>(device, [&]<Device D>(D /*tag*/) { write_plain<D>(model, out); });
  std::printf("wrote %zu tensors to %s\n", model.names().size(), out.c_str());
  return 0;
} catch (const std::exception& error) {
  return examples::failed("dequantize", error);
}
