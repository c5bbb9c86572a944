// Reading one element, and printing arrays.
#pragma once

#include <berth/tensor/host.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE void download_scalar(void* to, const array& x) {
  require(x.elements() == 1, "to_scalar: the tensor has shape ", x.extents, ", not one element");
  download(to, x);
}

/// Prints the first and last three entries of each long axis, and reads only their rows.
inline void print_elements(std::string& out, const array& x, int axis) {
  constexpr i64 edge = 3;
  const bool innermost = axis + 1 >= x.rank();
  const i64 count = x.rank() == 0 ? 1 : x.extents[axis];
  std::vector<i64> row(innermost ? static_cast<std::size_t>(count) : 0);
  if (innermost) download(row.data(), x);
  const view values{row.data(), x.type};
  const std::string separator =
      innermost ? ", " : ",\n" + std::string(static_cast<std::size_t>(axis) + 1, ' ');
  if (x.rank() > 0) out += '[';
  for (i64 at = 0; at < count; ++at) {
    if (at > 0) out += separator;
    if (at == edge && count > 2 * edge + 2) {
      out += "..." + separator;
      at = count - edge;
    }
    if (!innermost)
      print_elements(out, sliced(x, axis, at, 1), axis + 1);
    else
      out += is_floating(x.type) ? text(values.number(at)) : text(values.get<i64>(at));
  }
  if (x.rank() > 0) out += ']';
}

BERTH_OUT_OF_LINE std::string printed(const array& x) {
  if (!x) return "tensor without a value";
  std::string out = text(x.type, " ", x.extents, " on ", x.place().name(), "\n");
  print_elements(out, x, 0);
  return out;
}

}  // namespace berth::detail
