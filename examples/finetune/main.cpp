// Fine-tunes a Hugging Face checkpoint on one or more devices and ranks. docs/finetune.md is the
// manual.
#include <berth/io/same_file.hpp>
#include <berth/models/save.hpp>
#include <berth/tensor/binding.hpp>
#include <berth/train/save_folder.hpp>

#include <nlohmann/json.hpp>

#include "../common/training.hpp"
#include "builtin.hpp"

using namespace berth;
using examples::training_program;

namespace {

/// The built-in model shows a split even where there is one GPU, or none that works.
std::string demo_devices() {
  const auto found = parse_devices("auto");
  if (found[0].kind == device_kind::cpu) return "cpu:0,cpu:1";
  const char* gpus = found.size() > 1 ? "cuda:0,cuda:1" : "cuda:0,cuda:0";
  try {
    bind_devices(gpus);
    to_scalar(ones<float, gpu<0>>({}));
    to_scalar(ones<float, gpu<1>>({}));
    return gpus;
  } catch (const device_error& error) {
    std::cout << "using the CPU, because " << error.what() << '\n';
    return "cpu:0,cpu:1";
  }
}

/// Opens the built-in model. Its weights are random, so by default all of them learn.
void open_built_in(training_program& program) {
  const model_request& asked = program.model.request;
  training_options& options = program.options;
  if (!program.flags.has("--devices")) program.model.devices = demo_devices();
  if (!program.flags.has("--lr")) options.optimizer.learning_rate = finetune::builtin::rate;
  if (!options.steps && !program.flags.has("--epochs")) options.steps = finetune::builtin::steps;
  program.open([&](const std::string& quantize) {
    const bool plain = quantize == "off";
    program.trained.full |= plain && program.adapter.empty() && asked.adapter.empty();
    return decoder_weights<any_family>(
        finetune::builtin::config(), options.batch.seed,
        plain ? std::nullopt : std::optional(parse_quant_format(quantize)));
  });
}

training_program::data_sets read_data(const training_program& program) {
  const auto check = [&](const token_dataset& rows) { program.refuse_pairs(rows); };
  if (!program.data.empty()) return program.read(check);
  training_program::data_sets sets{finetune::builtin::data(program.data_options()), {}};
  program.describe("bundled text", sets.data, true);
  if (!program.eval.empty()) sets.evaluation = program.read_one(program.eval, check);
  return sets;
}

int merge(training_program& program, const std::filesystem::path& into) {
  const training_start start(program.model.request, program.options);
  program.model.report_quantization(start.weights, std::cout);
  if (!start.adapter) throw usage_error("--merge needs --adapter");
  const auto& base = start.weights.source();
  if (into.empty() || same_file(into, program.model.request.model) ||
      (base && same_file(into, base->folder())) || same_file(into, start.adapter->folder()))
    throw usage_error("--merge needs a folder other than those of --model and --adapter");
  if (read_launcher().rank != 0) return 0;
  dtype stored{};
  save_folder(into, {.name = "--merge", .output = &std::cout})
      .save([&](const std::filesystem::path& folder) {
        stored = merge_adapter(folder, start.weights, *start.adapter, program.model.type());
      });
  program.model.loading.erase();
  std::cout << "wrote the merged model to " << into.string() << ", in " << to_string(stored)
            << '\n';
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  training_program program(
      {.name = "finetune",
       .description = "Fine-tunes a language model, split over devices.",
       .data =
           "JSON Lines with input_ids, and optional unshifted labels (-100 is ignored) and images",
       .examples = "Sequences",
       .rate = 2e-4,
       .full_rate = 2e-5,
       .weight_decay = 0.01,
       .needs_model = false});
  std::filesystem::path merged;
  program.flags
      .path("--merge", merged, "DIR",
            "Write --model with --adapter added in, as a plain checkpoint")
      .needs("--model")
      .excludes("--out")
      .excludes("--eval-only")
      .excludes("--full");
  program.flags.footer(
      "With no flags, trains all of a small built-in model on bundled text, with its own\n"
      "--steps and --lr. For your own:\n"
      "  examples/prepare.py HuggingFaceTB/SmolLM2-135M-Instruct chat.jsonl data.jsonl\n"
      "  examples/run --model FOLDER_THAT_IT_PRINTS --data data.jsonl --out adapter\n"
      "For data parallelism, start it with torchrun --no-python, mpirun or srun.");
  if (!program.parse(argc, argv)) return 0;
  if (program.flags.has("--merge")) return merge(program, merged);

  if (program.model.request.model.empty())
    open_built_in(program);
  else
    program.open();
  auto [data, evaluation] = read_data(program);
  training_job job(program.weights(), program.trained, std::move(data), program.options,
                   std::move(evaluation));
  return job.run(program.load(job));
} catch (const std::exception& error) {
  return examples::failed("finetune", error);
}
