// A decoder's embedding and head, which an adapter may replace, resize, train whole, or untie.
#pragma once

#include <berth/models/model_weights.hpp>

#include <numeric>

namespace berth::detail {

/// Follows PEFT: a module in `modules_to_save` trains a copy of its own, unless tying is ensured.
/// An `end` is `embedding` or `head`.
struct model_ends {
  /// `resolved` is from `model.resolve`.
  model_ends(const model_weights& model, const decoder_options& resolved)
      : weights(&model),
        adapter(resolved.adapter),
        embedding(embedding_name(model.config())),
        head(head_name(model.config())),
        extents{model.vocabulary(adapter), model.config().hidden} {
    const auto saved = [&](const std::string& name) {
      return resolved.lora && trains_whole(*resolved.lora, name);
    };
    const bool either = saved(embedding) || saved(head);
    tied = model.config().tied && (!either || resolved.lora->ensure_weight_tying);
    trains_embedding = resolved.full || (tied ? either : saved(embedding));
    trains_head = resolved.full || (tied ? either : saved(head));
  }

  /// The name under which the adapter stores this end, or null.
  const std::string* in_adapter(const std::string& end) const {
    if (adapter == nullptr) return nullptr;
    // PEFT loads both into a tied weight, and the head comes last.
    if (tied && adapter->saves(head)) return &head;
    const std::string& name = tied || end == embedding ? embedding : head;
    return adapter->saves(name) ? &name : nullptr;
  }

  /// The name under which the base model stores this end.
  const std::string& in_model(const std::string& end) const {
    return weights->config().tied || end == embedding ? embedding : head;
  }

  /// Whether `read` gives a quantized weight. Only a frozen, untied head stays quantized.
  BERTH_LAZY bool is_quantized(const std::string& end) const {
    return end == head && !trains_head && !weights->config().tied && in_adapter(end) == nullptr &&
           weights->is_quantized(end);
  }

  BERTH_LAZY weight_data read(device& place, dtype type, const std::string& end) const {
    if (const std::string* name = in_adapter(end))
      return {load_erased(*adapter, *name, place, type), nullptr};
    return load_erased(*weights, in_model(end), place, type, is_quantized(end));
  }

  /// The rows that each of so many devices has of a split head. Large shards are aligned for GEMMs,
  /// and none cuts a block of 8-bit AdamW's state.
  std::vector<region> shards_on(std::size_t devices) const {
    const i64 step = 256 / std::gcd<i64, i64>(256, extents[1]);
    const bool large = extents[0] >= 2048 * static_cast<i64>(devices);
    return regions_of("split_head", extents, 0, devices, {}, large ? larger<i64>(step, 128) : step);
  }

  /// A shard for each device. A single device gets the whole.
  std::vector<weight_data> read(const std::vector<device*>& places, dtype type,
                                const std::string& end) const {
    if (places.size() == 1) return {read(*places[0], type, end)};
    const std::vector<region> rows = shards_on(places.size());
    const std::string* name = in_adapter(end);
    if (name == nullptr)
      return load_rows(*weights, in_model(end), places, rows, type, is_quantized(end));
    std::vector<weight_data> shards;
    shards.reserve(rows.size());
    for (const region& own : rows)
      shards.push_back({load_erased(*adapter, *name, *places[shards.size()], type, &own), nullptr});
    return shards;
  }

  const model_weights* weights;
  const peft_adapter* adapter;
  std::string embedding, head;  ///< their tensors' names
  shape extents;                ///< of both
  bool tied, trains_embedding, trains_head;
};

}  // namespace berth::detail
