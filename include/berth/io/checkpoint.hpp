// Loads a Hugging Face checkpoint, each tensor straight onto the device that uses it.
#pragma once

#include <berth/io/detail/json_fwd.hpp>
#include <berth/quant/weight.hpp>

#include <filesystem>

namespace berth {

/// How a `checkpoint` loads its weights.
struct load_options {
  /// Makes `load_weight` quantize plain matrices, other than embeddings and `lm_head`.
  std::optional<quant_format> quantize{};
  /// Is called as data is read, with the bytes read so far and those of all tensors. A tensor that
  /// is loaded again counts once.
  std::function<void(std::size_t done, std::size_t total)> progress{};
};

namespace detail {
struct checkpoint_state;
}  // namespace detail

/// A folder with config.json and safetensors files, plain or quantized. Tensors go by their plain
/// names, such as "model.layers.0.mlp.up_proj.weight". Several threads may load at once. Copies
/// share the open files.
///
/// MXFP4 experts, stored as NAME_blocks and NAME_scales, are the quantized stack NAME. Like every
/// stack it is [experts, out, in], though a plain gpt-oss checkpoint has [experts, in, out].
class checkpoint {
 public:
  /// Reads the headers and checks the whole checkpoint, but loads no tensor. Throws `file_error`.
  BERTH_LAZY explicit checkpoint(const std::filesystem::path& folder, load_options options = {});

  BERTH_LAZY const nlohmann::json& config() const;
  BERTH_LAZY const std::filesystem::path& folder() const;
  BERTH_LAZY const load_options& options() const;

  /// Whether the folder is also a `peft_adapter`, which transformers applies when it loads the
  /// model. This class gives the tensors without it.
  BERTH_LAZY bool has_adapter() const;

  /// The safetensors files.
  BERTH_LAZY std::vector<std::filesystem::path> files() const;

  /// In alphabetical order, without the scales and tables of quantized weights.
  BERTH_LAZY std::vector<std::string> names() const;

  BERTH_LAZY bool contains(std::string_view name) const;
  BERTH_LAZY shape shape_of(std::string_view name) const;

  /// Whether `load_weight` gives a quantized weight: as stored, or because of the options.
  BERTH_LAZY bool is_quantized(std::string_view name) const;

  /// What `load_weight` with elements of `type` will occupy. Reads no data.
  BERTH_LAZY std::size_t bytes_on_device(std::string_view name, dtype type) const;

  /// A hash of the tensor as it is stored, the same in every release. Reads its bytes.
  BERTH_LAZY std::uint64_t fingerprint(std::string_view name) const;

  /// A hash of config.json's contents, and of every tensor's name, type, shape and up to 3 KiB of
  /// its bytes. It is the same in every release, and however the tensors are split over files.
  BERTH_LAZY std::uint64_t sample_fingerprint() const;

  /// Calls `visit` with the bytes of each tensor, in pieces of 256 KiB, until it returns false.
  /// With several `parts`, only for the tensors of that `part`. The parts have about equal sizes.
  BERTH_LAZY void scan(
      const std::function<bool(std::string_view tensor, std::string_view piece)>& visit,
      int part = 0, int parts = 1) const;

  /// The values as `T`, dequantized if they are stored quantized. Touches no device but `D`.
  template <Element T, Device D>
  tensor<T, D> load(std::string_view name) const {
    return detail::access::make<T, D>(read_values(detail::device_for<D>(), dtype_of<T>, name));
  }

  /// A layer's matrix, which stays quantized if it is stored so. Touches no device but `D`.
  template <Floating T, Device D>
  weight<T, D> load_weight(std::string_view name) const {
    return detail::access::typed<weight<T, D>>(
        read_weight(detail::device_for<D>(), dtype_of<T>, name));
  }

 private:
  friend detail::weight_data load_erased(const checkpoint& source, std::string_view name,
                                         detail::device& place, dtype type, bool as_weight) {
    if (as_weight) return source.read_weight(place, type, name);
    return {source.read_values(place, type, name), nullptr};
  }

  /// Of a quantized weight's codes.
  friend int bits_in(const checkpoint& source, std::string_view name) { return source.bits(name); }

  BERTH_LAZY int bits(std::string_view name) const;

  /// Whether it is a packed layer's bias of zeros. AutoGPTQ gives one to layers that have none.
  friend bool is_blank_bias(const checkpoint& source, std::string_view name) {
    return source.blank_bias(name);
  }

  BERTH_LAZY bool blank_bias(std::string_view name) const;

  /// Quantizes a plain stack, one matrix at a time, to [matrices, out, in].
  friend detail::shared_quantized quantize_stack(const checkpoint& source, std::string_view name,
                                                 detail::device& place, quant_format format,
                                                 bool inputs_first) {
    return source.read_stack(place, name, format, inputs_first);
  }

  BERTH_LAZY detail::shared_quantized read_stack(detail::device& place, std::string_view name,
                                                 quant_format format, bool inputs_first) const;

  /// Loads a shard for each device. `axis` is not negative.
  friend std::vector<detail::weight_data> load_parts(
      const checkpoint& source, std::string_view name, const std::vector<detail::device*>& places,
      dtype type, int axis, const std::vector<std::int64_t>& sizes, bool as_weight) {
    return source.read_parts(places, type, name, axis, sizes, as_weight);
  }

  BERTH_LAZY std::vector<detail::weight_data> read_parts(const std::vector<detail::device*>& places,
                                                         dtype type, std::string_view name,
                                                         int axis,
                                                         const std::vector<std::int64_t>& sizes,
                                                         bool as_weight) const;

  BERTH_LAZY detail::array read_values(detail::device& place, dtype type,
                                       std::string_view name) const;

  BERTH_LAZY detail::weight_data read_weight(detail::device& place, dtype type,
                                             std::string_view name) const;

  std::shared_ptr<detail::checkpoint_state> state_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/io/detail/checkpoint.inl>
#endif
