#include "training.hpp"

#include <berth/train/compute_type.hpp>

#include <unistd.h>

#include <csignal>
#include <ctime>
#include <nlohmann/json.hpp>
#include <sstream>

#include "log_command.hpp"

namespace examples {

using namespace berth;

setting_names flag_names() {
  return {.model = "--model",
          .data = "--data or --max-length",
          .full = "--full",
          .type = "--dtype",
          .devices = "--devices",
          .dropout = "--lora-dropout",
          .batch = "--batch",
          .seed = "--seed",
          .no_shuffle = "--no-shuffle",
          .steps = "--steps",
          .epochs = "--epochs",
          .learning_rate = "--lr",
          .warmup = "--warmup",
          .decay = "--schedule",
          .weight_decay = "--weight-decay",
          .decay_only_matrices = "--decay-only-matrices",
          .clip = "--clip",
          .out = "--out",
          .resume = "--resume",
          .log = "--log",
          .trace = "--trace",
          .max_length = "--max-length",
          .adapter = "--adapter",
          .quantize = "--quantize",
          .lora_rank = "--lora-rank",
          .lora_alpha = "--lora-alpha",
          .lora_targets = "--lora-targets",
          .split = "--split",
          .micro_batches = "--micro-batches",
          .recompute = "--recompute",
          .shard_optimizer = "--shard-optimizer",
          .memory_limits = "--max-memory",
          .split_head = "--split-head",
          .offload = "--offload",
          .shard_weights = "--shard-weights",
          .eight_bit = "--adamw-8bit"};
}

namespace {

/// A new name in the working directory if that can be written, and otherwise among the temporary
/// files.
std::filesystem::path new_folder(const std::string& program) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> stamp{};
  std::strftime(stamp.data(), stamp.size(), "-%Y%m%d-%H%M%S-", localtime_r(&now, &local));
  std::error_code ignored;
  const auto parent = ::access(".", W_OK) == 0 ? std::filesystem::current_path(ignored)
                                               : std::filesystem::temp_directory_path(ignored);
  return parent / (program + stamp.data() + std::to_string(::getpid()));
}

std::string shown(double value) { return (std::ostringstream() << value).str(); }

bool is_first_rank() { return read_launcher().rank == 0; }

}  // namespace

training_program::training_program(program_defaults defaults)
    : flags(defaults.name, defaults.description), defaults_(std::move(defaults)) {
  model.request.default_quantize = defaults_.quantize;
  adapter.alpha_per_rank = defaults_.alpha_per_rank;
  options.optimizer.weight_decay = defaults_.weight_decay;
  options.names = flag_names();

  flags.config(config_);
  flags.section("Model and data");
  const flag model_flag = model.add_model(flags);
  if (defaults_.needs_model) model_flag.required();
  flags.text("--data", data, "FILE", defaults_.data);
  flags.text("--eval", eval, "FILE", "Data of the same kind, which is evaluated at the end");
  flags.number("--eval-every", options.evaluate_every, 0, "...and every N steps").needs("--eval");
  flags.number("--max-length", max_length_, 2, "Cut longer sequences, and report what was cut");

  model.add_devices(flags);
  add_plan_flags(flags, options, trained);
  flags.toggle("--shard-optimizer", options.shard_optimizer,
               "ZeRO-1: each rank keeps only its share of AdamW's state");
  flags.toggle("--shard-weights", trained.shard_weights,
               "FSDP: each rank keeps only its share of the weights, gradients and AdamW's state");
  flags
      .toggle("!--no-sharding", options.automatic.sharding,
              "Keep the plan from sharding over the ranks")
      .excludes("--shard-optimizer")
      .excludes("--shard-weights");
  add_trained_flags(flags, adapter, trained).excludes("--adapter");
  add_training();
  add_results();
}

void add_plan_flags(command_line& flags, training_options& options, decoder_options& trained) {
  options.automatic.sharding = options.automatic.split_head = true;
  flags.number("--micro-batches", options.micro_batches, 1,
               "Gradient accumulation: parts of a rank's batch (default: chosen by the plan)");
  flags.toggle("--recompute", trained.recompute,
               "Activation checkpointing: run each block again in the backward pass");
  flags.toggle("!--no-recompute", options.automatic.recompute, "Keep the plan from choosing that")
      .excludes("--recompute");
  flags.toggle("--split-head", trained.split_head,
               "Vocabulary parallelism: shard the head and a tied embedding over the devices");
  flags.toggle("!--no-split-head", options.automatic.split_head, "Keep the plan from choosing that")
      .excludes("--split-head");
  flags.toggles(
      "--offload",
      {{"weights", &trained.offload.weights}, {"activations", &trained.offload.activations}},
      "Keep frozen blocks' weights, the blocks' inputs, or both in host memory");
  flags.toggle("!--no-offload", options.automatic.offloading, "Keep the plan from choosing that")
      .excludes("--offload");
}

flag add_trained_flags(command_line& flags, adapter_request& adapter, decoder_options& trained) {
  flags.section("What is trained");
  flags.number("--lora-rank", adapter.rank, 1, "Rank of a new adapter (default 16)");
  flags.number(
      "--lora-alpha", adapter.alpha, 0,
      "Its scale times its rank (default: " + shown(adapter.alpha_per_rank) + " times the rank)");
  flags.number("--lora-dropout", adapter.dropout, 0, "Dropout on the adapters' input (default 0)");
  flags.list("--lora-targets", adapter.targets,
             "Modules to adapt, such as q_proj,v_proj, or all-linear (default: all but a tower's)");
  flags.list("--modules-to-save", adapter.modules_to_save,
             "Also train these whole, to teach new tokens: embed_tokens,lm_head");
  flags
      .toggle("--ensure-weight-tying", adapter.ensure_weight_tying,
              "Keep a tied model's embedding and head one weight, even if --adapter does not")
      .needs("--modules-to-save");
  flags.toggle("--untie", adapter.untie, "Train a tied model's embedding and head as two copies")
      .needs("--modules-to-save")
      .excludes("--ensure-weight-tying");
  const flag full = flags.toggle("--full", trained.full, "Train all weights instead of an adapter");
  for (const char* other : {"--lora-rank", "--lora-alpha", "--lora-dropout", "--lora-targets",
                            "--modules-to-save", "--quantize"})
    full.excludes(other);
  return full;
}

void training_program::add_training() {
  flags.section("Training");
  flags.number("--steps", options.steps, 0, "The run's total, which may grow on resuming");
  flags
      .number("--epochs", options.epochs, 1, "Passes over the data, instead of --steps (default 1)")
      .excludes("--steps");
  flags.number("--batch", options.batch.size, 1,
               defaults_.examples + " per step, over all ranks (default 8)");
  const bool alike = defaults_.full_rate == defaults_.rate;
  flags.number("--lr", options.optimizer.learning_rate, 0,
               "AdamW's learning rate (default " + shown(defaults_.rate) +
                   (alike ? ")" : ", or " + shown(defaults_.full_rate) + " with --full)"));
  flags.number("--warmup", options.warmup, 0,
               "Steps over which the rate rises from 0, or below 1 a share of all steps");
  flags.choice("--schedule", schedule_, {"constant", "linear", "cosine"},
               "How the rate falls after the warm-up (default constant)");
  flags.number("--weight-decay", options.optimizer.weight_decay, 0,
               "AdamW's weight decay (default " + shown(defaults_.weight_decay) + ")");
  flags.toggle("--decay-only-matrices", options.optimizer.decay_only_matrices,
               "Exempt norms and biases from weight decay, as transformers' Trainer does");
  flags.toggle("--adamw-8bit", options.optimizer.eight_bit,
               "Keep AdamW's moments in 8 bits, as bitsandbytes does");
  flags.number("--clip", options.clip, 0,
               "Largest gradient norm, or 0 for no clipping (default 1)");
  flags.number(
      "--router-loss", options.router_loss, 0,
      "Weight of the experts' load-balancing loss (default: as config.json says, usually 0)");
  flags.toggle("!--no-shuffle", options.batch.shuffle, "Take the data in file order");
  flags.number("--seed", options.batch.seed, 0,
               "Of shuffling, new adapters, dropout and any sampling (default 0)");
}

void training_program::add_results() {
  flags.section("Results");
  flags.path("--out", options.out, "DIR",
             "Gets a PEFT adapter, or the model with --full, and the training state (default: a "
             "new folder, once the run has lasted a minute)");
  flags
      .number("--save-every", options.save_every, 0,
              "Save every N steps, besides at the end and on Ctrl-C")
      .needs("--out");
  flags.number("--save-minutes", options.save_minutes, 0,
               "...and after N minutes without saving (default 10; 0 for never)");
  flags
      .toggle("--resume", options.resume,
              "Continue from the checkpoint in --out, if there is one; overrides --adapter")
      .needs("--out");
  flags
      .toggle("--keep-best", options.keep_best,
              "Keep the checkpoint with the best --eval in OUT/best")
      .needs("--out")
      .needs("--eval");
  flags.path("--log", options.log, "FILE",
             "A JSON line per step, with its loss, norm, rate, epoch, speed and metrics");
  flags.text("--log-command", log_command_, "COMMAND", "Stays running, and reads such lines");
  flags.path("--trace", options.trace, "FILE", "A Chrome trace with a track for each device");

  flags.toggle("--detect-nan", options.detect_nan,
               "Stop at the first operation that gives a NaN, and name it; slow");

  flags.section("Instead of training");
  flags
      .toggle("--eval-only", options.only_evaluate,
              "Evaluate --model, with any --adapter, on --eval or else --data")
      .excludes("--out")
      .excludes("--trace");
}

bool training_program::parse(int argc, char** argv) {
  if (!flags.parse(argc, argv)) return false;
  std::signal(SIGXFSZ, SIG_IGN);  // a file that cannot grow is then an error like a full disk
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `| tee`, and the run has yet to save
  if (schedule_ == "linear") options.decay = decay::linear;
  if (schedule_ == "cosine") options.decay = decay::cosine;
  if (!flags.has("--lr"))
    options.optimizer.learning_rate = trained.full ? defaults_.full_rate : defaults_.rate;
  if (trained.full) model.request.default_quantize = "off";
  trained.seed = options.batch.seed;
  if (!log_command_.empty() && is_first_rank())
    options.observers.push_back(std::make_shared<log_command>(log_command_));
  options.inputs = {{"--data", data}, {"--eval", eval}, {"--config", config_}};
  if (options.only_evaluate && !eval.empty()) data = std::exchange(eval, "");
  return true;
}

void training_program::open(const training_start::default_weights& fallback) {
  with_devices(model.devices, [](auto...) {});  // a bad list is refused before any file is read
  start.emplace(model.request, options, fallback);
  model.report_quantization(weights(), std::cout);
  if (data.empty() && (defaults_.needs_model || weights().source())) {
    throw usage_error(std::string("--model needs ") +
                      (options.only_evaluate ? "--eval" : "--data") +
                      "; examples/prepare.py makes that file from text");
  }
  if (weights().own_adapter() != nullptr && !start->saved && is_first_rank()) {
    std::cout << model.request.model << " also holds an adapter, which "
              << (model.request.adapter.empty() ? "is part of the model\n"
                                                : "--adapter replaces\n");
  }
  if (weights().source()) options.fallback_out = new_folder(defaults_.name);
  options.memory_limits = model.memory_limits();
  options.split = model.split(weights());

  if (start->adapter) trained.adapter = &*start->adapter;
  if (options.only_evaluate && !start->adapter)
    trained.full = false;
  else if (trained.full && start->adapter)
    throw usage_error("--full cannot train a model that holds an adapter; --merge it first");
  else if (!trained.full)
    trained.lora = start->lora_for(adapter, options.names);
}

dataset_options training_program::data_options() const {
  return {weights().vocabulary(weights().resolve(trained).adapter), max_length_};
}

void training_program::describe(const std::string& name, const token_dataset& rows,
                                bool labelled) const {
  if (!is_first_rank()) return;
  std::int64_t counted = 0;
  std::size_t images = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    counted += rows[i].counted();
    images += rows[i].images.size();
  }
  std::cout << name << ": " << rows.size() << " sequences, " << rows.tokens() << " tokens"
            << (labelled ? ", of which " + std::to_string(counted) + " count" : "")
            << (images > 0 ? ", and " + std::to_string(images) + " images\n" : "\n");
  if (rows.cut_rows() > 0)
    std::cout << "--max-length " << max_length_ << " cut " << rows.cut_tokens() << " tokens from "
              << rows.cut_rows() << " sequences\n";
  if (labelled && counted == 0)
    std::cout << "warning: every label is ignored, so there is nothing to learn or measure\n";
}

token_dataset training_program::read_one(const std::string& path, const data_check& check,
                                         bool labelled) const {
  token_dataset rows = open_data(path, weights(), data_options(), check);
  describe(path, rows, labelled);
  return rows;
}

void training_program::refuse_pairs(const token_dataset& rows) const {
  if (start->saved) return;  // a checkpoint that was trained on them resumes
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const nlohmann::json extras = rows.extras(i);
    if (extras.contains("pair") && extras.contains("chosen")) {
      throw file_error(rows.origin(i) + ": this is half of a preference pair, and " +
                       defaults_.name +
                       " would learn the rejected answers too; train on pairs with dpo");
    }
  }
}

training_program::data_sets training_program::read(const data_check& check, bool labelled) const {
  return {read_one(data, check, labelled),
          eval.empty() ? std::nullopt : std::optional(read_one(eval, check, labelled))};
}

// Only here do the list of devices and the element type become types.
decoder_handle training_program::load(training_job& job) {
  decoder_handle loaded =
      with_type_and_devices(model.type(), model.devices, [&]<class T, class... D>(T, D...) {
        return decoder_handle(decoder<any_family, T, D...>(weights(), job.plan<D...>(dtype_of<T>)));
      });
  model.loading.erase();
  return loaded;
}

}  // namespace examples
