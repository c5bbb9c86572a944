// A model with a tower may keep its decoder's keys apart, in config.json's `text_config`.
#pragma once

#include <berth/io/detail/json.hpp>

namespace berth::detail {

inline const nlohmann::json& text_setting(const nlohmann::json& config, const char* key) {
  const nlohmann::json& outer = member(config, key);
  return outer.is_null() ? member(member(config, "text_config"), key) : outer;
}

inline void set_text_setting(nlohmann::json& config, const char* key, const nlohmann::json& value) {
  config[key] = value;
  if (member(config, "text_config").is_object()) config["text_config"][key] = value;
}

}  // namespace berth::detail
