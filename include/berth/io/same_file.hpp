// Whether writing one path would overwrite another.
#pragma once

#include <filesystem>

namespace berth {

/// The files need not exist yet. An empty path, or a device such as /dev/null, matches nothing.
inline bool same_file(const std::filesystem::path& one, const std::filesystem::path& other) {
  if (one.empty() || other.empty()) return false;
  std::error_code missing;
  if (exists(one, missing)) return is_character_file(one) ? false : equivalent(one, other, missing);
  if (exists(other, missing)) return false;  // it may be a pipe, which has no canonical name
  return weakly_canonical(absolute(one)) == weakly_canonical(absolute(other));
}

}  // namespace berth
