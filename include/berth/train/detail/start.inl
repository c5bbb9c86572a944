// Reconciling what a user asks for with a checkpoint and a starting adapter.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/train/detail/metadata.hpp>
#include <berth/train/save_folder.hpp>
#include <berth/train/start.hpp>

namespace berth {

BERTH_OUT_OF_LINE training_start::training_start(model_request request, training_options& options,
                                                 const default_weights& fallback)
    : adapter(std::nullopt),
      saved(saved_model_options(options.resume ? options.out : "")),
      weights(open(std::move(request), options, fallback)),
      adapter_origin_(saved ? options.out : (adapter ? adapter->folder() : "")) {
  if (saved) adapter.reset();
  if (saved && saved->lora && exists(options.out / "adapter_model.safetensors")) {
    // The training state has all that learns, but not an embedding that is only resized.
    adapter.emplace(options.out);
    if (adapter->saved_weights().empty() && weights.own_adapter() == nullptr) adapter.reset();
  }
  options.settings[detail::quantize_key] = quantize;
  if (!adapter) return;
  for (const char* file : {"adapter_config.json", "adapter_model.safetensors", training_state_file})
    options.inputs.emplace_back(options.names.adapter, adapter->folder() / file);
  if (read_launcher().rank != 0 || options.output == nullptr) return;
  for (const std::string& key : adapter->unknown_keys()) {
    *options.output << "warning: peft does not know the adapter's setting " << nlohmann::json(key)
                    << ", so it is ignored\n";
  }
}

BERTH_OUT_OF_LINE decoder_weights<any_family> training_start::open(
    model_request request, const training_options& options, const default_weights& fallback) {
  const bool given = !request.quantize.empty();
  if (saved) {
    const training_state state(options.out / training_state_file);
    if (!given)
      request.quantize =
          state.has_note(detail::quantize_key) ? state.note(detail::quantize_key) : "off";
    request.adapter.clear();
  }
  if (request.model.empty() && fallback) {
    if (!request.adapter.empty()) adapter.emplace(request.adapter);
    quantize = request.quantize.empty() ? request.default_quantize : request.quantize;
    return fallback(quantize);
  }
  const bool first = read_launcher().rank == 0;
  if (!first) request.progress = nullptr;
  opened_model opened = open_model(request);
  quantize = opened.quantize;
  adapter = std::move(opened.adapter);
  if (first && options.output != nullptr && !given && quantize != request.default_quantize) {
    *options.output << options.names.quantize << " is " << quantize
                    << ", as when the adapter was trained\n";
  }
  return opened.base;
}

BERTH_OUT_OF_LINE lora_options training_start::lora_for(const adapter_request& asked,
                                                        const setting_names& names) const {
  lora_options fresh{.rank = asked.rank.value_or(16)};
  fresh.alpha = asked.alpha.value_or(asked.alpha_per_rank * static_cast<double>(fresh.rank));
  if (!asked.targets.empty()) {
    const bool all = asked.targets == std::vector<std::string>{"all-linear"};
    fresh.targets = all ? weights.lora_targets() : asked.targets;
    // As in peft, naming the seven usual projections also adapts a vision tower. In their usual
    // order they would be taken for the default, which does not.
    if (weights.config().images) std::ranges::sort(fresh.targets);
  }
  fresh.modules_to_save = asked.modules_to_save;
  fresh.ensure_weight_tying = !asked.modules_to_save.empty() && !asked.untie;

  const decoder_options model{.adapter = adapter ? &*adapter : nullptr};
  lora_options lora = fresh;
  if (saved ? saved->lora.has_value() : adapter.has_value()) {
    lora = (saved ? saved->lora : weights.resolve(model).lora).value_or(fresh);
    // A router's target is recorded as peft spells it.
    const auto module = [](const std::string& target) {
      return target.substr(0, target.rfind(".weight"));
    };
    detail::require(
        (!asked.rank || fresh.rank == lora.rank) && (!asked.alpha || fresh.alpha == lora.alpha) &&
            (asked.targets.empty() ||
             std::ranges::is_permutation(fresh.targets, lora.targets, {}, module, module)),
        names.lora_rank, ", ", names.lora_alpha, " or ", names.lora_targets,
        " contradicts the adapter in ", adapter_origin_, ", whose rank is ", lora.rank,
        "; leave them out");
    if (!asked.modules_to_save.empty()) {
      // An adapter that already has whole modules has settled whether they are tied.
      if (lora.modules_to_save.empty() || asked.ensure_weight_tying || asked.untie)
        lora.ensure_weight_tying = fresh.ensure_weight_tying;
      lora.modules_to_save = fresh.modules_to_save;
    }
  }
  lora.dropout = asked.dropout.value_or(lora.dropout);
  return lora;
}

}  // namespace berth
