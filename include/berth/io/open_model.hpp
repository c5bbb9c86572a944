// Opens a model with its adapter as it was trained: on the same base, quantized the same way.
#pragma once

#include <berth/io/adapter.hpp>
#include <berth/io/checkpoint.hpp>

namespace berth {

/// The model and adapter to open, and how to quantize the base.
struct model_request {
  /// A checkpoint's folder, an adapter's folder, or the name of a model in the hub's local cache.
  std::string model;
  std::string adapter{};   ///< replaces any adapter that `model` brings
  std::string quantize{};  ///< a format's name, "off", or empty for what the adapter has recorded
  std::function<void(std::size_t done, std::size_t total)> progress{};  ///< as in `load_options`
  std::string default_quantize = "off";  ///< if neither `quantize` nor the adapter sets one
};

struct opened_model {
  checkpoint base;
  std::optional<peft_adapter> adapter;
  std::string quantize;  ///< the name of the format in force, or "off"
};

/// Loads no tensor and downloads nothing. Throws `file_error`.
BERTH_LAZY opened_model open_model(const model_request& request);

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/io/detail/open_model.inl>
#endif
