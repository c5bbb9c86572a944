#include "job.hpp"

#include "builtin.hpp"

namespace finetune {
namespace {

using namespace berth;

llama_weights open_weights(const settings& asked,
                           std::function<void(std::size_t, std::size_t)> progress) {
  std::optional<quant_format> format;
  for (const quant_format known :
       {quant_format::nf4, quant_format::fp4, quant_format::int8, quant_format::fp8}) {
    if (asked.quantize == to_string(known)) format = known;
  }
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

/// No output may be one of the inputs, or another output.
void check_paths(const settings& asked) {
  const std::vector<std::pair<const char*, std::string>> paths{
      {"--out", asked.out},     {"--log", asked.log},   {"--trace", asked.trace},
      {"--model", asked.model}, {"--data", asked.data}, {"--eval", asked.eval}};
  for (std::size_t output = 0; output < 3; ++output) {
    for (std::size_t other = output + 1; other < paths.size(); ++other) {
      std::error_code missing;
      if (!fs::equivalent(paths[output].second, paths[other].second, missing)) continue;
      throw usage_error(std::string(paths[output].first) + " would overwrite " +
                        paths[other].first + ": both are " + paths[other].second);
    }
  }
  const fs::path trace_folder = fs::path(asked.trace).parent_path();
  if (!trace_folder.empty()) fs::create_directories(trace_folder);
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
  check_paths(asked);
  if (asked.resume && exists(fs::path(asked.out) / state_file))
    resumed.emplace(fs::path(asked.out) / state_file);
  choose_what_to_train();

  const bool built_in = asked.model.empty();
  const std::int64_t steps =
      built_in && !asked.epochs ? builtin::steps : asked.epochs.value_or(1) * steps_an_epoch();
  schedule = {asked.rate.value_or(built_in ? builtin::rate : (model.full ? 2e-5 : 2e-4)),
              asked.warmup, asked.steps.value_or(steps), asked.decay};
  const std::int64_t own_rows =
      (std::min(asked.batch, static_cast<std::int64_t>(data.size())) - 1) / launch.size + 1;
  // More parts keep the devices busier, but tiny ones spend their time reading the weights.
  const auto stages = static_cast<std::int64_t>(devices);
  const std::int64_t own_tokens = own_rows * data.tokens() / static_cast<std::int64_t>(data.size());
  const std::int64_t parts = stages == 1 ? 1 : std::clamp(own_tokens / 128, stages, 4 * stages);
  micro_batches = static_cast<std::size_t>(std::min(own_rows, asked.micro_batches.value_or(parts)));

  if (resumed) {
    first_step = std::stoll(resumed->note("step"));
    for (const auto& [key, value] : notes(first_step)) {
      if (key == "lora" || resumed->note(key) == value) continue;
      throw usage_error(
          "--resume: the save was made with " +
          (key == "--data" ? "other --data" : key + " " + resumed->note(key) + ", not " + value) +
          "; to go on with other settings, start a new run from it with --adapter or --model");
    }
    out() << "resuming after step " << first_step << '\n';
  } else if (asked.resume) {
    out() << "there is no save in " << asked.out << " yet, so the run starts from the beginning\n";
  }
  if (!asked.out.empty() && launch.rank == 0) saves.emplace(asked.out, resumed.has_value());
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

training_state::notes_type job::notes(std::int64_t done) const {
  return {{"step", std::to_string(done)},
          {"lora", model.lora ? lora_note(*model.lora) : ""},
          {"--batch", std::to_string(asked.batch)},
          {"--data", std::to_string(data.fingerprint())},
          {"--no-shuffle", asked.no_shuffle ? "on" : "off"},
          {"--seed", std::to_string(asked.seed)}};
}

std::ostream& job::out() { return launch.rank == 0 ? std::cout : nowhere_; }

}  // namespace finetune
