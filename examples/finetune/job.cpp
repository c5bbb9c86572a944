#include "job.hpp"

#include <nlohmann/json.hpp>

#include <sstream>

#include "builtin.hpp"

namespace finetune {
namespace {

using namespace berth;

llama_weights open_weights(const settings& asked,
                           std::function<void(std::size_t, std::size_t)> progress) {
  std::optional<quant_format> format;
  if (!asked.quantize.empty()) format = parse_quant_format(asked.quantize);
  if (asked.model.empty()) return {builtin::config(), asked.seed, format};
  if (asked.data.empty())
    throw usage_error("--model needs --data; examples/prepare.py makes that file from text");
  return checkpoint(asked.model, {.quantize = format, .progress = std::move(progress)});
}

token_dataset open_data(const std::string& path, const settings& asked, const llama_config& config,
                        std::ostream* report) {
  const dataset_options options{config.vocabulary, asked.max_length};
  token_dataset rows = path.empty() ? builtin::data(options) : token_dataset(path, options);
  std::int64_t counted = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) counted += rows[i].counted();
  if (report == nullptr) return rows;
  *report << (path.empty() ? "bundled text" : path) << ": " << rows.size() << " rows, "
          << rows.tokens() << " tokens, of which " << counted << " count\n";
  if (rows.cut_rows() > 0)
    *report << "--max-length " << asked.max_length << " cut " << rows.cut_tokens()
            << " tokens from " << rows.cut_rows() << " rows\n";
  if (counted == 0)
    *report << "warning: every label is ignored, so there is nothing to learn or measure\n";
  return rows;
}

std::string lora_note(const lora_options& lora) {
  return nlohmann::json::array(
             {lora.rank, lora.alpha, lora.dropout, lora.targets, lora.rank_stabilized})
      .dump();
}

lora_options lora_from_note(const std::string& note) {
  const auto list = nlohmann::json::parse(note);
  return {list.at(0), list.at(1), list.at(2), list.at(3), list.at(4)};
}

/// Tells apart the base models of adapters by two tensors, wherever their folders are.
std::string model_note(const llama_weights& weights) {
  if (!weights.source()) return "built in";
  return std::to_string(weights.source()->fingerprint("model.norm.weight") ^
                        weights.source()->fingerprint("model.layers.0.self_attn.k_proj.weight"));
}

std::string rate_note(const rate_schedule& schedule) {
  const std::array decays{"constant", "linear", "cosine"};
  return "--lr " + nlohmann::json(schedule.peak).dump() + " --warmup " +
         std::to_string(schedule.warmup_steps) + " --schedule " +
         decays.at(static_cast<std::size_t>(schedule.decay));
}

std::string optimizer_note(const settings& asked) {
  std::ostringstream note;
  note << "--weight-decay " << asked.weight_decay << " --clip " << asked.clip;
  return note.str();
}

usage_error other_settings(const std::string& flag, const std::string& before,
                           const std::string& now) {
  std::string difference = flag + " " + before + ", not " + now;
  if (flag == "--model") difference = "another --model";
  if (flag == "--data") difference = "another --data or --max-length";
  return usage_error(
      "--resume: the save was made with " + difference +
      "; to go on with other settings, start a new run from it with --adapter or --model");
}

}  // namespace

job::job(const settings& given, std::size_t devices)
    : asked(given),
      weights(open_weights(asked, launch.rank == 0
                                      ? loading.callback()
                                      : std::function<void(std::size_t, std::size_t)>())),
      data(
          open_data(asked.data, asked, weights.config(), launch.rank == 0 ? &std::cout : nullptr)) {
  if (!asked.eval.empty()) evaluation = open_data(asked.eval, asked, weights.config(), &out());
  check_paths(asked, weights);
  if (asked.resume && exists(fs::path(asked.out) / state_file))
    resumed.emplace(fs::path(asked.out) / state_file);
  choose_what_to_train();

  if (asked.epochs > std::numeric_limits<std::int64_t>::max() / steps_an_epoch())
    throw usage_error("--epochs: " + std::to_string(*asked.epochs) +
                      " are more steps than berth can count");
  const bool built_in = asked.model.empty();
  const std::int64_t steps =
      built_in && !asked.epochs ? builtin::steps : asked.epochs.value_or(1) * steps_an_epoch();
  schedule = {asked.rate.value_or(built_in ? builtin::rate : (model.full ? 2e-5 : 2e-4)),
              asked.warmup, asked.steps.value_or(steps), asked.decay};
  const std::int64_t own_rows = rows_a_rank();
  // More parts keep the devices busier, but tiny ones spend their time reading the weights.
  const auto stages = static_cast<std::int64_t>(devices);
  const std::int64_t own_tokens = own_rows * data.tokens() / static_cast<std::int64_t>(data.size());
  const std::int64_t parts = stages == 1 ? 1 : std::clamp(own_tokens / 128, stages, 4 * stages);
  micro_batches = static_cast<std::size_t>(std::min(own_rows, asked.micro_batches.value_or(parts)));

  model_note_ = model.full ? "" : model_note(weights);  // otherwise a save has every weight
  if (resumed) {
    first_step = std::stoll(resumed->note("step"));
    compare_with_save();
    out() << "resuming after step " << first_step << '\n';
  } else if (asked.resume) {
    out() << "there is no save in " << asked.out << " yet, so the run starts from the beginning\n";
    if (const fs::path rescued = fs::path(asked.out) / rescue_folder; exists(rescued / state_file))
      out() << "the steps of a run that failed are in " << rescued.string() << '\n';
  }
  if (asked.out.empty() && (asked.resume || asked.save_every > 0))
    out() << "warning: --out is empty, so nothing will be saved\n";
  if (launch.rank != 0) return;
  if (!asked.out.empty()) saves.emplace(asked.out, resumed.has_value());
  if (!asked.log.empty()) require_writable("--log", asked.log);
  if (!asked.trace.empty()) require_replaceable("--trace", asked.trace);
}

void job::compare_with_save() {
  for (const auto& [key, value] : notes(first_step)) {
    if (key == "optimizer" && !resumed->has_note(key)) continue;
    const std::string& before = resumed->note(key);
    if (key == "lora" || before == value) continue;
    if (key != "rate" && key != "optimizer") throw other_settings(key, before, value);
    out() << "the save was made with " << before << "; going on with " << value << '\n';
  }
}

void job::choose_what_to_train() {
  const bool lora_flags =
      asked.lora_rank || asked.lora_alpha || asked.lora_dropout || !asked.lora_targets.empty();
  // The built-in model starts from random weights, so by default all of them learn.
  model.full = asked.full || (asked.model.empty() && !lora_flags && asked.adapter.empty() &&
                              asked.quantize.empty());
  model.recompute = asked.recompute;
  model.seed = asked.seed;
  if (resumed && resumed->note("lora").empty() != model.full) {
    throw usage_error(std::string("--resume: the save was made ") +
                      (model.full ? "without" : "with") + " --full");
  }
  if (model.full) return;

  if (!resumed && !asked.adapter.empty()) model.adapter = &adapter.emplace(asked.adapter);
  lora_options lora{.rank = asked.lora_rank.value_or(16)};
  lora.alpha = asked.lora_alpha.value_or(2 * lora.rank);
  if (!asked.lora_targets.empty()) lora.targets = asked.lora_targets;
  if (resumed || adapter) {
    lora = resumed ? lora_from_note(resumed->note("lora")) : adapter->options();
    const bool same_targets =
        asked.lora_targets.empty() ||
        std::is_permutation(lora.targets.begin(), lora.targets.end(), asked.lora_targets.begin(),
                            asked.lora_targets.end());
    if (asked.lora_rank.value_or(lora.rank) != lora.rank ||
        asked.lora_alpha.value_or(lora.alpha) != lora.alpha || !same_targets) {
      throw usage_error("--lora-rank, --lora-alpha or --lora-targets contradicts the adapter in " +
                        (resumed ? asked.out : asked.adapter) + ", whose rank is " +
                        std::to_string(lora.rank) + "; leave them out");
    }
  }
  lora.dropout = asked.lora_dropout.value_or(lora.dropout);
  model.lora = lora;
}

step_rows job::rows_after(std::int64_t done) {
  const std::int64_t epoch = done / steps_an_epoch();
  if (!asked.no_shuffle && epoch != ordered_epoch_)
    order_ = shuffled_order(data.size(), (asked.seed << 24) + static_cast<std::uint64_t>(epoch));
  ordered_epoch_ = epoch;
  step_rows step;
  const auto first = static_cast<std::size_t>(done % steps_an_epoch() * asked.batch);
  for (std::size_t i = first;
       i < std::min(data.size(), first + static_cast<std::size_t>(asked.batch)); ++i) {
    step.rows.push_back(data[asked.no_shuffle ? i : order_[i]]);
    if (model.lora && model.lora->dropout > 0)
      step.dropout_seeds.push_back(static_cast<std::uint64_t>(epoch) * data.size() + i);
  }
  return step;
}

std::vector<std::vector<token_row>> job::evaluation_batches() const {
  std::vector<std::vector<token_row>> batches;
  for (std::size_t row = 0; evaluation && row < evaluation->size(); ++row) {
    if (row % static_cast<std::size_t>(asked.batch) == 0) batches.emplace_back();
    batches.back().push_back((*evaluation)[row]);
  }
  return batches;
}

training_state::notes_type job::notes(std::int64_t done) const {
  return {{"step", std::to_string(done)},
          {"lora", model.lora ? lora_note(*model.lora) : ""},
          {"--batch", std::to_string(asked.batch)},
          {"--data", std::to_string(data.fingerprint())},
          {"--model", model_note_},
          {"--quantize", asked.quantize.empty() ? "off" : asked.quantize},
          {"rate", rate_note(schedule)},
          {"optimizer", optimizer_note(asked)},
          {"--no-shuffle", asked.no_shuffle ? "on" : "off"},
          {"--seed", std::to_string(asked.seed)}};
}

std::ostream& job::out() { return launch.rank == 0 ? std::cout : nowhere_; }

}  // namespace finetune
