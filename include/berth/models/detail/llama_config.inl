// `llama_config` in terms of the family.
#pragma once

#include <berth/models/llama_config.hpp>

namespace berth {
namespace detail {

/// Copies the members that both structs have.
template <class To, class From>
To with_llama_sizes(const From& from) {
  const auto members = [](auto& c) {
    return std::tie(c.vocabulary, c.hidden, c.intermediate, c.blocks, c.heads, c.key_value_heads,
                    c.head_size, c.norm_epsilon, c.tied, c.padding_id, c.qkv_bias, c.output_bias,
                    c.mlp_bias, c.head_norms);
  };
  To to;
  members(to) = members(from);
  return to;
}

BERTH_OUT_OF_LINE llama_config flattened(const llama_family::config& config) {
  auto flat = with_llama_sizes<llama_config>(config);
  flat.frequencies = config.rope.frequencies;
  flat.rope_scale = config.rope.scale;
  return flat;
}

inline tensor_specs specs_of(const llama_config& config) {
  return list_tensors(typed_family<llama_family>(with_llama_sizes<llama_family::config>(config)))
      .specs;
}

}  // namespace detail

BERTH_OUT_OF_LINE std::map<std::string, shape> llama_config::linear_shapes() const {
  llama_config one = *this;
  one.blocks = 1;
  const std::size_t prefix = detail::block_prefix(0).size();
  std::map<std::string, shape> all;
  for (const auto& [name, spec] : detail::specs_of(one)) {
    if (spec.role == detail::tensor_role::projection)
      all[detail::module_of(name).substr(prefix)] = spec.extents;
  }
  return all;
}

BERTH_OUT_OF_LINE std::map<std::string, shape> llama_config::tensor_shapes() const {
  return detail::shapes_in(detail::specs_of(*this));
}

BERTH_OUT_OF_LINE double llama_config::block_cost() const {
  double sum = 0;
  for (const auto& [name, extents] : linear_shapes())
    sum += static_cast<double>(extents.elements());
  return sum;
}

BERTH_OUT_OF_LINE llama_config parse_llama_config(const nlohmann::json& contents,
                                                  const std::filesystem::path& path) {
  const auto family = detail::configure(detail::entries_of<llama_family>(), contents, path);
  return detail::flattened(static_cast<const llama_family::config&>(family->config()));
}

}  // namespace berth
