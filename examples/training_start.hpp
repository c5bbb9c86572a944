// What the training programs start from, and where they save if they are not told.
#pragma once

#include <berth/io/open_model.hpp>
#include <berth/models/families.hpp>
#include <berth/optim/training_state.hpp>
#include <berth/train/save_folder.hpp>
#include <berth/train/training_job.hpp>

#include <unistd.h>

#include <ctime>

#include "flag_names.hpp"
#include "quantize_flag.hpp"

namespace examples {

/// The weights and the adapter of --model and --adapter, or those of the save to resume.
class training_start {
 public:
  /// `resumed` is --out if the run has --resume, and otherwise empty. Without a model it takes the
  /// weights from `built_in`, which is given the name of the format.
  training_start(berth::model_request request, const std::filesystem::path& resumed,
                 const std::function<berth::decoder_weights<berth::any_family>(const std::string&)>&
                     built_in = {})
      : saved(berth::saved_model_options(resumed)),
        weights(open(std::move(request), resumed, built_in)) {
    if (saved && saved->lora && exists(resumed / "adapter_model.safetensors")) {
      // The training state has all that learns, but not an embedding that is only resized.
      adapter.emplace(resumed);
      if (adapter->saved_weights().empty() && weights.own_adapter() == nullptr) adapter.reset();
    } else if (saved) {
      adapter.reset();
    }
    if (!adapter || berth::read_launcher().rank != 0) return;
    for (const std::string& key : adapter->unknown_keys())
      std::cout << "warning: peft does not know the adapter's setting " << nlohmann::json(key)
                << ", so it is ignored\n";
  }
  training_start(const training_start&) = delete;
  training_start& operator=(const training_start&) = delete;

  /// Goes on with the adapter of the save or of the start. Without either, it trains `fresh`.
  berth::decoder_options with_adapter(const berth::lora_options& fresh) const {
    berth::decoder_options model{.adapter = adapter ? &*adapter : nullptr};
    model.lora = saved && saved->lora ? saved->lora : weights.resolve(model).lora;
    if (!model.lora) model.lora = fresh;
    return model;
  }

  /// Adds what every program's job is told.
  void complete(berth::training_options& options, const std::string& program) const {
    options.names = flag_names();
    options.settings["--quantize"] = quantize;
    if (weights.source()) options.fallback_out = new_folder(program);
    for (const char* file :
         {"adapter_config.json", "adapter_model.safetensors", berth::training_state_file}) {
      if (adapter) options.inputs.emplace_back("--adapter", adapter->folder() / file);
    }
  }

  // Opening the weights sets these two.
  std::string quantize;  ///< the name of the format, or "off"
  std::optional<berth::peft_adapter> adapter;

  std::optional<berth::decoder_options> saved;  ///< what the save to resume trains
  berth::decoder_weights<berth::any_family> weights;

 private:
  berth::decoder_weights<berth::any_family> open(berth::model_request request,
                                                 const std::filesystem::path& resumed,
                                                 const auto& built_in) {
    const std::string given = request.quantize;
    if (saved) {
      const berth::training_state state(resumed / berth::training_state_file);
      if (given.empty())
        request.quantize = state.has_note("--quantize") ? state.note("--quantize") : "off";
      request.adapter.clear();
    }
    if (request.model.empty() && built_in) {
      if (!request.adapter.empty()) adapter.emplace(request.adapter);
      quantize = request.quantize.empty() ? "off" : request.quantize;
      return built_in(quantize);
    }
    const bool first = berth::read_launcher().rank == 0;
    if (!first) request.progress = nullptr;
    berth::opened_model opened = berth::open_model(request);
    quantize = opened.quantize;
    adapter = std::move(opened.adapter);
    if (first && given.empty() && quantize != request.default_quantize)
      std::cout << "--quantize is " << quantize << ", as when the adapter was trained\n";
    berth::decoder_weights<berth::any_family> all = opened.base;
    report_quantization(given, all, std::cout);
    return all;
  }

  /// In the working directory if that can be written, and otherwise among the temporary files.
  static std::filesystem::path new_folder(const std::string& program) {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    std::array<char, 32> stamp{};
    std::strftime(stamp.data(), stamp.size(), "-%Y%m%d-%H%M%S-", localtime_r(&now, &local));
    std::error_code ignored;
    const auto parent = ::access(".", W_OK) == 0 ? std::filesystem::current_path(ignored)
                                                 : std::filesystem::temp_directory_path(ignored);
    return parent / (program + stamp.data() + std::to_string(::getpid()));
  }
};

}  // namespace examples
