// Fine-tunes a Hugging Face checkpoint on one or more devices and ranks. docs/finetune.md is the
// manual.
#include <berth/parallel/communicator.hpp>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "config_file.hpp"
#include "settings.hpp"

namespace {

/// A number that is at least `least`. CLI11's own ranges print their upper end in full.
CLI::Validator at_least(int least) {
  return {[least](const std::string& given) {
            char* end = nullptr;
            const double value = std::strtod(given.c_str(), &end);
            const bool fine =
                !given.empty() && *end == '\0' && std::isfinite(value) && value >= least;
            return fine ? std::string()
                        : "'" + given + "' is not a number of at least " + std::to_string(least);
          },
          ""};
}

template <class Value, class Target>
void add_choice(CLI::App& app, const char* flag, Target& target,
                const std::map<std::string, Value>& choices, const char* help) {
  app.add_option_function<std::string>(
         flag, [&target, choices](const std::string& name) { target = choices.at(name); }, help)
      ->check(CLI::IsMember(choices))
      ->type_name("");
}

void describe(CLI::App& app, finetune::settings& s) {
  using berth::decay;
  using berth::dtype;
  const auto section = [&](const char* name) { app.option_defaults()->group(name)->take_last(); };
  const auto text = [&](const char* flag, std::string& target, const char* kind, const char* help) {
    return app.add_option(flag, target, help)->type_name(kind);
  };
  const auto number = [&](const char* flag, auto& target, int least, const char* help) {
    return app.add_option(flag, target, help)->check(at_least(least))->type_name("N");
  };
  const auto list = [&](const char* flag, std::vector<std::string>& target, const char* help) {
    app.add_option(flag, target, help)
        ->delimiter(',')
        ->take_all()
        ->transform([](const std::string& name) { return CLI::detail::trim_copy(name); })
        ->type_name("LIST");
  };

  app.set_config("--config", "", "Flags by name, in TOML or INI; the command line wins")
      ->type_name("FILE")
      ->each([&s](const std::string& file) { s.config = file; });
  app.config_formatter(std::make_shared<finetune::config_file>(app));

  section("Model and data");
  text("--model", s.model, "DIR", "A Hugging Face checkpoint folder, plain or quantized");
  text("--data", s.data, "FILE",
       "JSON Lines with input_ids and optional unshifted labels (-100 is ignored)");
  text("--eval", s.eval, "FILE", "Rows of the same kind, whose loss is measured at the end");
  number("--eval-every", s.eval_every, 0, "...and every N steps")->needs("--eval");
  number("--max-length", s.max_length, 2, "Cut longer rows, and report what was cut");
  text("--quantize", s.quantize, "", "Quantize a plain checkpoint while loading")
      ->check(CLI::IsMember({"nf4", "nf4-double", "fp4", "int8", "fp8"}));

  section("Devices");
  text("--devices", s.devices, "LIST",
       "auto (default), cuda:1, cuda:0,cuda:1, cpu:0,cpu:1, ...: 1 to 8, in the model's order");
  add_choice<dtype>(app, "--dtype", s.type,
                    {{"f32", dtype::f32}, {"bf16", dtype::bf16}, {"f16", dtype::f16}},
                    "Compute type (default: f32 on CPUs, f16 before sm_80, else bf16)");
  text("--split", s.split, "HOW",
       "auto (default), balanced, sequential, or the blocks on each device: 14,18");
  text("--max-memory", s.max_memory, "SIZES",
       "A limit for every device, or one for each: 10GiB,14GiB");
  number("--micro-batches", s.micro_batches, 1,
         "Parts of a rank's batch (default: 1 on one device, else up to 4 a device)");
  app.add_flag("--recompute", s.recompute,
               "Save memory by running each block again in the backward pass");

  section("What is trained");
  number("--lora-rank", s.lora_rank, 1, "Rank of a new adapter (default 16)");
  number("--lora-alpha", s.lora_alpha, 0, "Its scale times its rank (default: twice the rank)");
  number("--lora-dropout", s.lora_dropout, 0, "Dropout on the adapters' input (default 0)");
  list("--lora-targets", s.lora_targets,
       "Modules to adapt, such as q_proj,v_proj (default: all-linear)");
  list("--modules-to-save", s.modules_to_save,
       "Also train these whole, to teach new tokens: embed_tokens,lm_head");
  app.add_flag("--ensure-weight-tying", s.ensure_weight_tying,
               "Keep a tied model's embedding and head one weight, instead of two copies")
      ->needs("--modules-to-save");
  text("--adapter", s.adapter, "DIR", "Start from this PEFT adapter");
  app.add_flag("--full", s.full, "Train all weights instead of an adapter")
      ->excludes("--adapter", "--lora-rank", "--lora-alpha", "--lora-dropout", "--lora-targets",
                 "--modules-to-save", "--quantize");

  section("Training");
  number("--steps", s.steps, 0, "The run's total, which may grow on resuming");
  number("--epochs", s.epochs, 1, "Passes over the data, instead of --steps (default 1)")
      ->excludes("--steps");
  number("--batch", s.batch, 1, "Rows a step, over all ranks (default 8)");
  number("--lr", s.rate, 0, "AdamW's learning rate (default 2e-4, or 2e-5 with --full)");
  number("--warmup", s.warmup, 0,
         "Steps over which the rate rises from 0, or below 1 a share of all steps");
  add_choice<decay>(
      app, "--schedule", s.decay,
      {{"constant", decay::constant}, {"linear", decay::linear}, {"cosine", decay::cosine}},
      "How the rate falls after the warm-up (default constant)");
  number("--weight-decay", s.weight_decay, 0, "AdamW's weight decay (default 0.01)");
  app.add_flag("--decay-only-matrices", s.decay_only_matrices,
               "Exempt norms and biases from weight decay, as transformers' Trainer does");
  number("--clip", s.clip, 0, "Largest gradient norm, or 0 for no clipping (default 1)");
  app.add_flag("--no-shuffle", s.no_shuffle, "Take the rows in file order");
  number("--seed", s.seed, 0, "Of shuffling, new adapters and dropout (default 0)");

  section("Results");
  text("--out", s.out, "DIR",
       "Gets a PEFT adapter, or a checkpoint with --full, and the training state");
  number("--save-every", s.save_every, 0, "Save every N steps, besides at the end and on Ctrl-C")
      ->needs("--out");
  app.add_flag("--resume", s.resume,
               "Continue from the save in --out, if there is one; overrides --adapter")
      ->needs("--out");
  app.add_flag("--keep-best", s.keep_best, "Keep the save with the lowest --eval loss in OUT/best")
      ->needs("--out", "--eval");
  text("--log", s.log, "FILE", "A JSON line a step, with its loss, norm, rate, epoch and speed");
  text("--trace", s.trace, "FILE", "A Chrome trace with a row for each device");

  section("Instead of training");
  app.add_flag("--eval-only", s.eval_only,
               "Measure the loss of --model, with any --adapter, on --eval or else --data")
      ->excludes("--out", "--trace");
  text("--merge", s.merge, "DIR", "Write --model with --adapter added in, as a plain checkpoint")
      ->needs("--model")
      ->excludes("--out", "--eval-only", "--full");

  app.footer(
      "With no flags, trains all of a small built-in model on bundled text, with its own\n"
      "--steps and --lr. For your own:\n"
      "  examples/prepare.py HuggingFaceTB/SmolLM2-135M-Instruct chat.jsonl data.jsonl\n"
      "  examples/run --model FOLDER_THAT_IT_PRINTS --data data.jsonl --out adapter\n"
      "For data parallelism, start it with torchrun --no-python, mpirun or srun.");
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Fine-tunes a language model, split over devices.", "finetune");
  finetune::settings asked;
  describe(app, asked);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }
  std::signal(SIGXFSZ, SIG_IGN);  // a file that cannot grow is then an error like a full disk
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `| tee`, and the run has yet to save
  return app.count("--merge") > 0 ? finetune::merge(asked) : finetune::run(asked);
} catch (const std::exception& error) {
  std::string line = error.what();
  std::replace(line.begin(), line.end(), '\n', ' ');
  std::cout.flush();
  std::cerr << "finetune: " + line + "\n";
  berth::abandon_ranks();
  return 1;
}
