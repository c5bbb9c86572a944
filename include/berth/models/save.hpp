// Trained weights in the forms that peft and transformers open.
#pragma once

#include <berth/models/model_weights.hpp>
#include <berth/nn/parameters.hpp>

namespace berth {

/// Writes a model's adapters into an existing folder, for `PeftModel.from_pretrained`. The rank is
/// that of the matrices, and the scale that of `options`. Waits.
void save_adapter(const std::filesystem::path& folder, const parameter_list& parameters,
                  const lora_options& options, const std::string& base_model);

/// The same for any decoder that was made from these weights and options. It also writes what
/// `modules_to_save` trains, and any embedding or head that the starting adapter brought along.
void save_adapter(const std::filesystem::path& folder, const parameter_list& parameters,
                  const model_weights& weights, const decoder_options& options,
                  const std::string& base_model);

/// What `save_checkpoint` and `merge_adapter` copy from the first checkpoint's folder, where that
/// has it.
inline constexpr std::array companion_files{"generation_config.json",
                                            "tokenizer.json",
                                            "tokenizer_config.json",
                                            "tokenizer.model",
                                            "special_tokens_map.json",
                                            "added_tokens.json",
                                            "vocab.json",
                                            "merges.txt",
                                            "chat_template.jinja",
                                            "chat_template.json",
                                            "preprocessor_config.json",
                                            "video_preprocessor_config.json",
                                            "processor_config.json"};

/// Writes a fully trained model into an existing folder, in the type it computes in, with the
/// tokenizer of the checkpoint that it started from. Waits.
void save_checkpoint(const std::filesystem::path& folder, const parameter_list& parameters,
                     const model_weights& start);

/// The contents of the `companion_files` that a checkpoint has, by name.
using companion_contents = std::map<std::string, std::string>;

/// A long run reads them at its start, since by its end they may be gone.
companion_contents read_companions(const model_weights& start);

/// `save_checkpoint` with companions that were read earlier. It opens no file of `start`.
void save_checkpoint(const std::filesystem::path& folder, const parameter_list& parameters,
                     const model_weights& start, const companion_contents& companions);

/// Writes into an existing folder a plain model that computes what the base does with the adapter.
/// It works on `cpu<0>` in float, one tensor at a time, and stores `type`: by default the `dtype`
/// of the base's config.json. Quantized weights are dequantized. Waits.
void merge_adapter(const std::filesystem::path& folder, const model_weights& base,
                   const peft_adapter& adapter, std::optional<dtype> type = {});

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/impl/save.hpp>
#endif
