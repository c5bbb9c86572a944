// A decoder's embedding and head, which an adapter may replace, resize, train whole, or untie.
#pragma once

#include <berth/models/model_weights.hpp>

namespace berth::detail {

/// Follows PEFT: a module in `modules_to_save` trains a copy of its own, unless tying is ensured.
struct model_ends {
  /// `resolved` is from `model.resolve`.
  model_ends(const model_weights& model, const decoder_options& resolved)
      : weights(&model),
        adapter(resolved.adapter),
        extents{model.vocabulary(adapter), model.config().hidden} {
    const auto saved = [&](const char* name) {
      return resolved.lora && trains_whole(*resolved.lora, name);
    };
    const bool either = saved(embedding_name) || saved(head_name);
    tied = model.config().tied && (!either || resolved.lora->ensure_weight_tying);
    trains_embedding = resolved.full || (tied ? either : saved(embedding_name));
    trains_head = resolved.full || (tied ? either : saved(head_name));
  }

  /// The name under which the adapter has this end, or null.
  const char* in_adapter(const char* end) const {
    if (adapter == nullptr) return nullptr;
    // PEFT loads both into a tied weight, and the head comes last.
    if (tied && adapter->saves(head_name)) return head_name;
    const char* name = tied ? embedding_name : end;
    return adapter->saves(name) ? name : nullptr;
  }

  /// The same for the base model.
  const char* in_model(const char* end) const {
    return weights->config().tied ? embedding_name : end;
  }

  /// Whether `read` gives a quantized weight. Only a frozen head of its own stays so.
  bool is_quantized(const char* end) const {
    return end == std::string_view(head_name) && !trains_head && !weights->config().tied &&
           in_adapter(end) == nullptr && weights->is_quantized(end);
  }

  weight_data read(device& place, dtype type, const char* end) const {
    if (const char* name = in_adapter(end))
      return {load_erased(*adapter, name, place, type), nullptr};
    return load_erased(*weights, in_model(end), place, type, is_quantized(end));
  }

  const model_weights* weights;
  const peft_adapter* adapter;
  shape extents;  ///< of both
  bool tied, trains_embedding, trains_head;
};

}  // namespace berth::detail
