// The settings in a checkpoint's metadata, and how a resumed run is checked against them.
#pragma once

#include <berth/io/detail/json.hpp>
#include <berth/models/model_weights.hpp>
#include <berth/optim/training_state.hpp>
#include <berth/train/training_options.hpp>

namespace berth::detail {

/// Format 1's keys for the settings that must match. They are data, not flags: messages name a
/// setting by `setting_names`.
inline constexpr const char *batch_key = "--batch", *data_key = "--data", *model_key = "--model",
                            *file_order_key = "--no-shuffle", *seed_key = "--seed",
                            *quantize_key = "--quantize";

/// Only the checkpoints of online GRPO have this key.
inline constexpr const char* sampling_key = "the sampling";

/// Only a checkpoint with a `reference_file` has this key.
inline constexpr const char* reference_key = "reference";

/// What resuming does about a setting that has changed.
enum class on_change : std::uint8_t { refuse, refuse_as_another, report };

struct recorded_setting {
  std::string key, value;
  std::string name{};  ///< comes before the value in a message
  on_change change = on_change::refuse;
  bool optional = false;  ///< the first checkpoints of format 1 lack it
};

/// Five entries, as in the first checkpoints, and two more if modules are saved whole.
inline std::string lora_metadata(const std::optional<lora_options>& lora) {
  if (!lora) return "";
  auto list = nlohmann::json::array(
      {lora->rank, lora->alpha, lora->dropout, lora->targets, lora->rank_stabilized});
  if (!lora->modules_to_save.empty()) {
    list.push_back(lora->modules_to_save);
    list.push_back(lora->ensure_weight_tying);
  }
  return list.dump();
}

inline std::optional<lora_options> lora_in(const training_state& state) {
  if (state.note("lora").empty()) return {};
  try {
    const auto list = nlohmann::json::parse(state.note("lora"));
    lora_options lora{.rank = list.at(0),
                      .alpha = list.at(1),
                      .dropout = list.at(2),
                      .targets = list.at(3),
                      .rank_stabilized = list.at(4)};
    if (list.size() > 5) {
      list.at(5).get_to(lora.modules_to_save);
      lora.ensure_weight_tying = list.at(6);
    }
    return lora;
  } catch (const nlohmann::json::exception&) {
    fail<file_error>("the training state is damaged: its metadata 'lora' is ", state.note("lora"));
  }
}

inline i64 step_in(const training_state& state) {
  const std::string& step = state.note("step");
  require<file_error>(!step.empty() && step.size() < 19 &&
                          step.find_first_not_of("0123456789") == std::string::npos,
                      "the training state is damaged: its metadata 'step' is ", step);
  return std::stoll(step);
}

/// Identifies an adapter's base model in the first checkpoints of format 1.
inline std::string two_tensor_hash(const model_weights& weights) {
  if (!weights.source()) return "built in";
  u64 hash = 0;
  for (const char* name : {"model.norm.weight", "model.layers.0.self_attn.k_proj.weight"}) {
    if (weights.contains(name)) hash ^= weights.source()->fingerprint(weights.stored_name(name));
  }
  return text(hash);
}

inline std::vector<recorded_setting> settings_of(const training_options& options,
                                                 const rate_schedule& schedule,
                                                 const token_dataset& data,
                                                 const model_weights& weights, bool full) {
  const setting_names& names = options.names;
  const batch_options& batch = options.batch;
  const std::array decays{"constant", "linear", "cosine"};
  const std::string examples =
      batch.rows_an_example == 1 ? "" : text(" (examples of ", batch.rows_an_example, " rows)");
  const std::string base = weights.source() ? text(weights.source()->sample_fingerprint()) : "";
  const std::string optimizer =
      options.custom_optimizer
          ? "a custom optimizer,"
          : text(names.weight_decay, " ", options.optimizer.weight_decay,
                 options.optimizer.decay_only_matrices ? " " + names.decay_only_matrices : "",
                 options.optimizer.eight_bit ? " " + names.eight_bit : "");
  std::vector<recorded_setting> recorded{
      {batch_key, text(batch.size, examples), names.batch},
      {data_key, text(data.fingerprint()), names.data, on_change::refuse_as_another},
      {model_key, full ? "" : two_tensor_hash(weights), names.model, on_change::refuse_as_another},
      {"base", base, names.model, on_change::refuse_as_another, true},
      {file_order_key, batch.shuffle ? "off" : "on", names.no_shuffle},
      {seed_key, text(batch.seed), names.seed},
      {"rate",
       text(names.learning_rate, " ", nlohmann::json(schedule.peak).dump(), " ", names.warmup, " ",
            schedule.warmup_steps, " ", names.decay, " ",
            decays.at(static_cast<std::size_t>(schedule.decay))),
       "", on_change::report},
      {"optimizer", text(optimizer, " ", names.clip, " ", options.clip), "", on_change::report,
       true}};
  for (const auto& [name, value] : options.settings) {
    const bool taken =
        std::ranges::count(recorded, name, &recorded_setting::key) > 0 ||
        std::ranges::count(
            std::array{"step", "lora", "dtype", "berth_format", "eval_loss", "eval_data",
                       "eval_contents", "base_contents", "data_contents", reference_key},
            name) > 0;
    require(!taken, "training_job: the setting '", name,
            "' has a name that the training state uses; choose another");
    // The first checkpoints of DPO have no quantization.
    const bool quantize = name == quantize_key;
    recorded.push_back(
        {name, value, quantize ? names.quantize : name, on_change::refuse, quantize});
  }
  return recorded;
}

/// Throws for a changed setting that must match, and returns lines that report the other changes.
inline std::string compare_settings(const training_state& save,
                                    const std::vector<recorded_setting>& recorded,
                                    const setting_names& names) {
  std::string report;
  for (const recorded_setting& setting : recorded) {
    if (setting.optional && !save.has_note(setting.key)) continue;
    const std::string& before = save.note(setting.key);
    if (before == setting.value) continue;
    const std::string name = setting.name.empty() ? "" : setting.name + " ";
    require(setting.change == on_change::report, names.resume, ": the checkpoint was made with ",
            setting.change == on_change::refuse ? text(name, before, ", not ", setting.value)
                                                : "another " + setting.name,
            "; to go on with other settings, start a new run from its weights");
    report += text("the checkpoint was made with ", name, before, "; going on with ", name,
                   setting.value, "\n");
  }
  return report;
}

/// The same for what is trained.
inline std::string compare_trained(const training_state& save, const decoder_options& model,
                                   const setting_names& names) {
  const std::optional<lora_options> before = lora_in(save);
  require(before.has_value() == model.lora.has_value(), names.resume, ": the checkpoint was made ",
          before ? "without " : "with ", names.full);
  if (!before) return "";
  const lora_options& now = *model.lora;
  require(
      before->rank == now.rank && before->scale() == now.scale() &&
          std::ranges::is_permutation(before->targets, now.targets) &&
          std::ranges::is_permutation(before->modules_to_save, now.modules_to_save) &&
          (now.modules_to_save.empty() || before->ensure_weight_tying == now.ensure_weight_tying),
      names.resume, ": the checkpoint's adapter has another rank, scale or other modules: ",
      lora_metadata(before), ", not ", lora_metadata(now));
  if (before->dropout == now.dropout) return "";
  return text("the checkpoint was made with ", names.dropout, " ", before->dropout,
              "; going on with ", names.dropout, " ", now.dropout, "\n");
}

}  // namespace berth::detail
