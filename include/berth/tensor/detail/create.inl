// Generating arrays, and borrowing the caller's memory.
#pragma once

#include <berth/detail/backend/kernels/map.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/detail/registry.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array random_array(device& place, dtype type, const shape& extents, u64 seed,
                                     bool normal, float base, float scale, i64 first) {
  array out = allocate(place, type, extents);
  launch(place, random_kernel{.out = out.write(),
                              .count = out.elements(),
                              .seed = seed,
                              .normal = normal,
                              .base = base,
                              .scale = scale,
                              .first = first});
  return out;
}

BERTH_OUT_OF_LINE array counting_array(device& place, dtype type, i64 count) {
  array out = allocate(place, type, {count});
  launch(place, iota_kernel{.out = out.write(), .count = count});
  return out;
}

BERTH_OUT_OF_LINE array borrow(const char* operation, device& place, dtype type, void* data,
                               const shape& extents, const shape& strides) {
  require(strides.rank() == extents.rank() &&
              std::all_of(strides.begin(), strides.end(), [](i64 s) { return s >= 0; }),
          operation, ": the shape ", extents, " needs one stride of at least 0 for each axis, not ",
          strides);
  if (extents.elements() == 0) return allocate(place, type, extents);
  require(data != nullptr, operation, ": the pointer is null");
  require(reinterpret_cast<std::uintptr_t>(data) % static_cast<u64>(size_of(type)) == 0, operation,
          ": the pointer is not aligned for ", type);
  check_address(operation, place, data);
  array out;
  out.memory = std::make_shared<storage>(place, data);
  out.type = type;
  out.extents = extents;
  out.strides = strides;
  return out;
}

}  // namespace berth::detail
