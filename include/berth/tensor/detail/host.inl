// Reading one element, and printing arrays.
#pragma once

#include <berth/tensor/host.hpp>

#include <sstream>

namespace berth::detail {

BERTH_OUT_OF_LINE void download_scalar(void* to, const array& x) {
  require(x.elements() == 1, "to_scalar: the tensor has shape ", x.extents, ", not one element");
  download(to, x);
}

/// The slice `at` along `axis` of the concatenation of `parts` along the axis `cut`.
inline std::vector<array> sliced_parts(std::vector<array> parts, int cut, int axis, i64 at) {
  if (axis != cut) {
    for (array& each : parts) each = sliced(each, axis, at, 1);
    return parts;
  }
  auto part = parts.begin();
  for (; at >= part->extents[axis]; ++part) at -= part->extents[axis];
  return {sliced(*part, axis, at, 1)};
}

/// Prints the first and last three entries of each long axis, and reads only their rows.
BERTH_LAZY inline void print_elements(std::ostream& out, const std::vector<array>& parts, int cut,
                                      int axis) {
  constexpr i64 edge = 3;
  const array& x = parts[0];
  const bool innermost = axis + 1 >= x.rank();
  i64 count = x.rank() == 0 ? 1 : x.extents[axis];
  for (std::size_t i = 1; axis == cut && i < parts.size(); ++i) count += parts[i].extents[axis];
  std::vector<i64> row(innermost ? static_cast<std::size_t>(count) : 0);
  const view values{row.data(), x.type};
  if (innermost) {
    i64 first = 0;
    for (const array& each : parts) {
      download((values + first).data, each);
      first += each.elements();
    }
  }
  const std::string separator =
      innermost ? ", " : ",\n" + std::string(static_cast<std::size_t>(axis) + 1, ' ');
  if (x.rank() > 0) out << '[';
  for (i64 at = 0; at < count; ++at) {
    if (at > 0) out << separator;
    if (at == edge && count > 2 * edge + 2) {
      out << "..." << separator;
      at = count - edge;
    }
    if (!innermost)
      print_elements(out, sliced_parts(parts, cut, axis, at), cut, axis + 1);
    else if (is_floating(x.type))
      out << values.number(at);
    else
      out << values.get<i64>(at);
  }
  if (x.rank() > 0) out << ']';
}

BERTH_OUT_OF_LINE std::string printed_elements(const std::vector<array>& parts, int cut,
                                               const std::ios_base& format) {
  std::ostringstream out;
  out.imbue(std::locale::classic());  // a comma separates the elements
  out.precision(format.precision());
  out.flags(format.flags());
  print_elements(out, parts, cut, 0);
  return out.str();
}

BERTH_OUT_OF_LINE std::string printed(const array& x, const std::ios_base& format) {
  if (!x) return "tensor without a value";
  return text(x.type, " ", x.extents, " on ", x.place().name(), "\n",
              printed_elements({x}, 0, format));
}

}  // namespace berth::detail
