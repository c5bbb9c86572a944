// Putting the parts of a sharded tensor together for a file.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/io/safetensors.hpp>

namespace berth::detail {

/// They are joined on the host when their turn comes, so no card needs room for the whole.
inline void add_joined(safetensors_writer& writer, const std::string& name,
                       const std::vector<array>& parts, const shape& whole, int axis) {
  add_erased(writer, name, parts[0].type, whole, [=] {
    array joined = allocate(cpu_numbered(0), parts[0].type, whole);
    i64 first = 0;
    for (const array& part : parts) {
      copy_into(sliced(joined, axis, first, part.extents[axis]), part);
      part.place().record()->wait();
      part.place().throw_faults_of_thread();
      first += part.extents[axis];
    }
    require(first == whole[axis], "save: only some parts of ", name, " are here");
    return joined;
  });
}

}  // namespace berth::detail
