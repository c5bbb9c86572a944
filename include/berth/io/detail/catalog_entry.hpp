// A weight and the stored tensors that it is made of.
#pragma once

#include <berth/io/detail/reader.hpp>
#include <berth/quant/detail/matrix.hpp>

namespace berth::detail {

/// Whose layout a quantized weight has in its file. All but the first are repacked while they load.
enum class packing : u8 { as_stored, compressed, awq, gptq, gptq_v2, modelopt };

/// A tensor under its plain name. Without a layout it is stored plain, in `main`.
struct catalog_entry {
  stored_tensor main;
  std::optional<quant_layout> layout{};
  packing packed_as = packing::as_stored;
  stored_tensor scales{}, levels{}, scale_levels{}, outer_scales{};
  stored_tensor zeros{}, group_of{}, global_scale{};

  const shape& extents() const { return layout ? layout->extents : main.shape; }
  std::size_t file_bytes() const {
    return main.bytes + scales.bytes + levels.bytes + scale_levels.bytes + outer_scales.bytes +
           zeros.bytes + group_of.bytes + global_scale.bytes;
  }
};

/// The tensors that no weight has claimed yet.
using unclaimed_tensors = std::map<std::string_view, stored_tensor>;

/// An empty one if there is none of that name.
inline stored_tensor claim(unclaimed_tensors& tensors, const std::string& name) {
  const auto node = tensors.extract(name);
  return node ? node.mapped() : stored_tensor{};
}

/// A part that the weight whose codes are in `main` cannot do without.
BERTH_LAZY inline stored_tensor claim(unclaimed_tensors& tensors, const stored_tensor& main,
                                      const std::string& name) {
  stored_tensor part = claim(tensors, name);
  if (!part) fail<file_error>(main.label(), " is quantized, but ", printable(name), " is missing");
  return part;
}

template <class T>
std::vector<T> on_the_host(const stored_tensor& from) {
  std::vector<T> values(from ? static_cast<std::size_t>(from.shape.elements()) : 0);
  if (from) read_converted({values.data(), dtype_of<T>}, from, 0, std::ssize(values));
  return values;
}

}  // namespace berth::detail
