// Listing parameters.
#pragma once

#include <berth/nn/parameters.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE void list_leaf(parameter_list& found, const std::string& path,
                                 const variable& x) {
  const auto is_x = [&](const parameter& known) { return access::of(known).origin == x.origin; };
  if (x.origin && std::none_of(found.begin(), found.end(), is_x))
    found.push_back(access::typed<parameter>(path, x));
}

BERTH_OUT_OF_LINE void list_parts(parameter_list& found, const std::string& path,
                                  const std::vector<variable>& parts, const shape& whole,
                                  int axis) {
  i64 first = 0;
  for (const variable& each : parts) {
    require(!each.origin == !parts[0].origin, "parameters: only some parts of ", path,
            " are trainable");
    if (!each.origin) continue;
    list_leaf(found, path, each);
    const i64 count = each.value.extents[axis];
    each.origin->part =
        std::make_shared<leaf_part>(leaf_part{{whole, axis, first, count}, parts[0].origin->order});
    first += count;
  }
}

BERTH_OUT_OF_LINE void member_lister::operator()(const char* member, const variable& x) const {
  list_leaf(*found, member_path(*path, member), x);
}

BERTH_OUT_OF_LINE void append(parameter_list& all, const parameter_list& more) {
  all.insert(all.end(), more.begin(), more.end());
}

BERTH_OUT_OF_LINE void list_all(parameter_list& found, const std::string& path,
                                const parameter_list& more) {
  for (const parameter& each : more)
    list_leaf(found, member_path(path, each.name()), access::of(each));
}

BERTH_OUT_OF_LINE own_listing* own_listing::of(object_id model) {
  own_listing* call = innermost();
  while (call != nullptr && call->model_ != model) call = call->scope_.before();
  return call;
}

BERTH_OUT_OF_LINE bool own_listing::called_from(const std::source_location& caller) const {
  return std::any_of(callers_.begin(), callers_.end(), [&](const std::source_location& known) {
    return known.line() == caller.line() && known.column() == caller.column() &&
           std::string_view(known.file_name()) == caller.file_name();
  });
}

}  // namespace berth::detail
