// Reading a tensor on the host. Everything here waits, and throws what queued work has met.
#pragma once

#include <berth/backend/copy.hpp>
#include <berth/tensor/tensor.hpp>

#include <ostream>
#include <vector>

namespace berth {

/// The elements in row-major order.
template <Element T, Device D>
std::vector<T> to_vector(const tensor<T, D>& x) {
  std::vector<std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>> values(
      static_cast<std::size_t>(x.size()));
  detail::download(values.data(), detail::access::of(x).value);
  if constexpr (std::same_as<T, bool>)
    return {values.begin(), values.end()};
  else
    return values;
}

/// The only element. Throws if there is not exactly one.
template <Element T, Device D>
T to_scalar(const tensor<T, D>& x) {
  detail::require(x.size() == 1, "to_scalar: the tensor has shape ", x.shape(),
                  ", not one element");
  return to_vector(x)[0];
}

namespace detail {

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

inline std::string printed(const array& x) {
  if (!x) return "tensor without a value";
  std::string out = text(x.type, " ", x.extents, " on ", x.place().name(), "\n");
  print_elements(out, x, 0);
  return out;
}

}  // namespace detail

/// Prints the type, shape and device, then the elements. Long axes are abridged.
template <Element T, Device D>
std::ostream& operator<<(std::ostream& out, const tensor<T, D>& x) {
  return out << detail::printed(detail::access::raw(x).value);
}

}  // namespace berth
