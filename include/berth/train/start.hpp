// The weights and the adapter that a training run starts from, or resumes with.
#pragma once

#include <berth/io/open_model.hpp>
#include <berth/models/families.hpp>
#include <berth/train/training_job.hpp>

namespace berth {

/// The adapter that a user has asked for. What is left empty comes from the adapter that the run
/// continues, or has its default.
struct adapter_request {
  std::optional<std::int64_t> rank{};
  std::optional<double> alpha{}, dropout{};
  std::vector<std::string> targets{};  ///< or only "all-linear"
  std::vector<std::string> modules_to_save{};
  bool ensure_weight_tying = false, untie = false;
  double alpha_per_rank = 2;  ///< gives the default `alpha`

  bool empty() const {
    return !rank && !alpha && !dropout && targets.empty() && modules_to_save.empty();
  }
};

/// Opens the model of `request`. If the job resumes, its checkpoint gives the adapter and the
/// default quantization. Loads no tensor.
class training_start {
 public:
  /// Makes the weights where `request` names no model. It is given the quantization, or "off".
  using default_weights = std::function<decoder_weights<any_family>(const std::string& quantize)>;

  /// Adds the quantization and the adapter's files to the job's `options`, and prints notices to
  /// their `output`.
  BERTH_LAZY training_start(model_request request, training_options& options,
                            const default_weights& fallback = {});
  training_start(const training_start&) = delete;
  training_start& operator=(const training_start&) = delete;

  /// The settings of the adapter that the run continues, or else of a new one. Throws a
  /// `usage_error` if `asked` contradicts the adapter to continue.
  BERTH_LAZY lora_options lora_for(const adapter_request& asked,
                                   const setting_names& names = {}) const;

  // Opening `weights` sets the members before it.
  std::string quantize;  ///< the name of the format, or "off"
  std::optional<peft_adapter> adapter;
  std::optional<decoder_options> saved;  ///< what the checkpoint to resume trains
  decoder_weights<any_family> weights;

 private:
  BERTH_LAZY decoder_weights<any_family> open(model_request request,
                                              const training_options& options,
                                              const default_weights& fallback);

  std::filesystem::path adapter_origin_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/start.inl>
#endif
