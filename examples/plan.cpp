// Says whether a fine-tuning job fits given GPUs, and how. It reads only the model's config.json,
// and needs no GPU. docs/command.md is the manual.
#include <berth/io/stored_format.hpp>

#include <fstream>
#include <nlohmann/json.hpp>

#include "common/training.hpp"

using namespace berth;

namespace {

nlohmann::json read_config(const std::filesystem::path& path) {
  std::ifstream file(path);
  if (!file) throw file_error(path.string() + " cannot be read");
  nlohmann::json config = nlohmann::json::parse(file, nullptr, false);
  if (!config.is_object()) throw file_error(path.string() + " does not hold a JSON object");
  return config;
}

/// Of a list such as 24GiB,16GiB or 4x24GiB.
std::vector<std::size_t> gpu_sizes(const std::string& list) {
  std::vector<std::size_t> sizes;
  for (const std::string& piece : examples::pieces_of(list)) {
    const bool repeated = piece.find('x') == 1 && piece[0] >= '1' && piece[0] <= '9';
    const std::optional<std::size_t> bytes = examples::bytes_in(piece.substr(repeated ? 2 : 0));
    if (bytes)
      sizes.insert(sizes.end(), repeated ? static_cast<std::size_t>(piece[0] - '0') : 1, *bytes);
    if (!bytes || sizes.size() > 8) {
      throw usage_error("--gpus: '" + list +
                        "' is not the memory of 1 to 8 GPUs, such as 24GiB,16GiB or 4x24GiB");
    }
  }
  return sizes;
}

/// A batch in which every sequence is as long as it may be, and every token has a label.
token_dataset worst_batch(std::int64_t sequences, std::int64_t length) {
  if (sequences > (1 << 26) / length)
    throw usage_error("--batch times --max-length may be at most 67,108,864 tokens");
  const std::vector<std::int32_t> ids(static_cast<std::size_t>(length));
  token_dataset rows;
  for (std::int64_t i = 0; i < sequences; ++i) rows.add({ids, ids});
  return rows;
}

}  // namespace

int main(int argc, char** argv) try {
  examples::command_line flags("plan", "Says whether a fine-tuning job fits given GPUs, and how.");
  std::string model, gpus, type = "bf16";
  std::int64_t length = 2048;
  model_request request;
  adapter_request adapter;
  decoder_options trained;
  training_options options{.names = examples::flag_names()};
  flags.section("The job");
  flags.text("--model", model, "DIR", "A folder with a config.json, or that file").required();
  flags.text("--gpus", gpus, "SIZES", "Each GPU's memory: 24GiB,16GiB or 4x24GiB").required();
  flags.number("--batch", options.batch.size, 1, "Sequences per step (default 8)");
  flags.number("--max-length", length, 2, "Tokens per sequence (default 2048, or the context)");
  flags.choice("--quantize", request.quantize, examples::quant_formats, "Of the frozen weights");
  flags.choice("--dtype", type, {"f32", "bf16", "f16"}, "Compute type (default bf16)");
  examples::add_plan_flags(flags, options, trained);
  flags.toggle("--adamw-8bit", options.optimizer.eight_bit, "AdamW's moments in 8 bits");
  examples::add_trained_flags(flags, adapter, trained);
  flags.footer("The exit code is 0 if the job fits. With data parallelism, describe one rank.");
  if (!flags.parse(argc, argv)) return 0;

  const std::vector<std::size_t> sizes = gpu_sizes(gpus);
  std::filesystem::path file = model;
  if (is_directory(file)) file /= "config.json";
  const nlohmann::json config = read_config(file);
  std::optional<quant_format> format = format_of_like_size(config, file);
  if (format) {
    request.quantize = to_string(*format);
    std::cout << "the checkpoint is quantized, so "
              << (format == quant_format::mxfp4 ? "its experts" : "all its blocks")
              << " are counted as " << request.quantize << '\n';
  } else if (!request.quantize.empty() && request.quantize != "off") {
    format = parse_quant_format(request.quantize);
  }
  const training_start start(request, options, [&](const std::string& /*quantize*/) {
    return decoder_weights<any_family>(config, 0, format);
  });
  if (!trained.full) trained.lora = start.lora_for(adapter, options.names);
  if (const std::int64_t context = start.weights.config().context;
      context > 1 && length > context) {
    if (flags.has("--max-length"))
      throw usage_error("--max-length is beyond the model's context of " + std::to_string(context));
    length = context;
  }
  training_job job(start.weights, trained, worst_batch(options.batch.size, length), options);
  const job_forecast forecast = job.forecast(sizes, examples::dtype_named(type));

  std::cout << "the plan for " << options.batch.size << " sequences of " << length << " tokens, in "
            << type << ":\n"
            << to_string(forecast.plan);
  if (!forecast.plan.fits()) {
    std::cout << "it does not fit, by " << format_bytes(forecast.plan.tightest().shortfall())
              << ", with --micro-batches " << forecast.micro_batches << forecast.switched_on << "; "
              << forecast.advice << '\n';
    return 1;
  }
  std::string devices, split;
  for (const planned_device& each : forecast.plan.devices) {
    devices += (devices.empty() ? "" : ",") + each.name;
    split += (split.empty() ? "" : ",") + std::to_string(each.blocks);
  }
  std::cout << "it fits, with --devices " << devices << " --split " << split << " --micro-batches "
            << forecast.micro_batches << forecast.switched_on << '\n';
} catch (const std::exception& error) {
  return examples::failed("plan", error);
}
