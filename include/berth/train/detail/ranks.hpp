// Numbers of the host, combined over the ranks.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/parallel/communicator.hpp>

namespace berth::detail {

inline rank_group ranks_of(device& place) {
  const rank_options options;
  return {connection_of(place, options), options.deadline};
}

/// Waits, unless the process is alone.
inline std::vector<i64> combined_over_ranks(device& place, std::vector<i64> values,
                                            collective_op op) {
  const rank_group ranks = ranks_of(place);
  if (ranks.size() == 1) return values;
  const array mine = upload(place, dtype::i64, {values.size()}, values.data());
  download(values.data(), ranks.run({.kind = collective_kind::all_reduce, .op = op}, mine));
  return values;
}

}  // namespace berth::detail
