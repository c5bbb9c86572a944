// Trained weights in the forms that peft and transformers open.
#pragma once

#include <berth/models/model_weights.hpp>
#include <berth/nn/parameters.hpp>

namespace berth {

/// Writes a model's adapters into an existing folder, for `PeftModel.from_pretrained`. The rank is
/// that of the matrices, and the scale that of `options`. Waits.
BERTH_LAZY void save_adapter(const std::filesystem::path& folder, const parameter_list& parameters,
                             const lora_options& options, const std::string& base_model);

/// The same for any decoder that was made from these weights and options. It also writes what
/// `modules_to_save` trains, and any embedding or head that the starting adapter brought along, and
/// it records how the weights were quantized. By default it names them by their hub name and
/// revision if they lie in the hub's cache, and otherwise by their folder.
BERTH_LAZY void save_adapter(const std::filesystem::path& folder, const parameter_list& parameters,
                             const model_weights& weights, const decoder_options& options,
                             const std::string& base_model = {});

/// The files that go with a trained model: its tokenizer, chat template and stop tokens.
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
BERTH_LAZY void save_checkpoint(const std::filesystem::path& folder,
                                const parameter_list& parameters, const model_weights& start);

/// The contents of the `companion_files` that a checkpoint has, by name.
using companion_contents = std::map<std::string, std::string>;

/// Reads the checkpoint's companion files, overridden by those in an adapter's folder, and then by
/// those in the folder of the tokenizer that tokenized the data. Either may be empty or missing. A
/// tokenizer replaces the one before it whole, and adds its stop tokens. A long run reads them at
/// its start, since by its end they may be gone.
BERTH_LAZY companion_contents read_companions(const model_weights& start,
                                              const std::filesystem::path& adapter = {},
                                              const std::filesystem::path& tokenizer = {});

/// `save_checkpoint` with companions that were read earlier. It opens no file of `start`.
BERTH_LAZY void save_checkpoint(const std::filesystem::path& folder,
                                const parameter_list& parameters, const model_weights& start,
                                const companion_contents& companions);

/// Writes into an existing folder a plain model that computes what the base does with the adapter.
/// It works on `cpu<0>` in float, one tensor at a time. What `base` has or loads quantized is
/// dequantized. The adapter's tokenizer takes the place of the base's. Returns the type that it has
/// stored: by default the `dtype` of the base's config.json, or f32 if rounding to that would take
/// away over a tenth of the adapter's update. Waits.
BERTH_LAZY dtype merge_adapter(const std::filesystem::path& folder, const model_weights& base,
                               const peft_adapter& adapter, std::optional<dtype> type = {});

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/save.inl>
#endif
