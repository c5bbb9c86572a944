// Printing distributed tensors.
#pragma once

#include <berth/parallel/spread_types.hpp>
#include <berth/tensor/host.hpp>

namespace berth::detail {

inline constexpr const char* no_value = "tensor without a value";

/// " on cpu<0> (cpu:0), cpu<1> (cpu:1)"
inline std::string on_devices(const place_list& places) {
  std::string out;
  for (const device* each : places) out += text(out.empty() ? " on " : ", ", each->name());
  return out;
}

BERTH_OUT_OF_LINE std::string printed_shards(const shards& x, const std::ios_base& format) {
  if (x.parts.empty()) return no_value;
  std::vector<array> values;
  values.reserve(x.parts.size());
  for (const variable& each : x.parts) values.push_back(each.value);
  return text(values[0].type, " ", x.whole(), " sharded along axis ", x.axis,
              on_devices(places_in(x.parts)), "\n", printed_elements(values, x.axis, format));
}

BERTH_OUT_OF_LINE std::string printed_replicas(const replicas& x, const std::ios_base& format) {
  if (!x.has_value()) return no_value;
  const array& first = x.stored()[0].value;
  return text(first.type, " ", first.extents, " replicated", on_devices(places_in(x.stored())),
              "\n", printed_elements({first}, 0, format));
}

BERTH_OUT_OF_LINE std::string printed_terms(const variables& terms, const std::ios_base& format) {
  if (terms.empty()) return no_value;
  const array sum = sum_of_parts(terms[0].value.place(), terms).value;
  return text(sum.type, " ", sum.extents, " partial", on_devices(places_in(terms)), "\n",
              printed_elements({sum}, 0, format));
}

BERTH_OUT_OF_LINE std::string printed_weights(const std::vector<weight_data>& parts, int axis,
                                              const std::ios_base& format) {
  if (parts.empty()) return no_value;
  variables plain;
  std::vector<shape> extents;
  place_list places;
  for (const weight_data& each : parts) {
    plain.push_back(each.plain);
    extents.push_back(each.extents());
    places.push_back(&each.place());
  }
  if (!parts[0].packed) return printed_shards({std::move(plain), axis}, format);
  return text(parts[0].packed->format, " ", joined_shape(extents, axis), " sharded along axis ",
              axis, on_devices(places));
}

}  // namespace berth::detail
