// Copies between devices, and the events that order them across streams.
#pragma once

#include <berth/detail/backend/copy.hpp>

#include <cstring>

namespace berth::detail {

BERTH_OUT_OF_LINE void download(void* to, const array& x) {
  const array source = as_dense(x);
  device& place = x.place();
  const void* from = source.read().data;
  place.check_operands("download");
  if (source.bytes() > 0) place.wait_by([&] { place.download(to, from, source.bytes()); });
  place.throw_faults_of_thread();
}

/// Copies on the destination's copy stream, which must be free to write `to`. Both arrays are
/// dense.
inline void send(const array& to, const array& from) {
  device& source = from.place();
  device& target = to.place();
  const void* data = from.read().data;
  source.check_operands("transfer");
  try {
    target.wait(stream_kind::copy, source.record());
    target.copy(stream_kind::copy, (view{to.memory->address(), to.type} + to.offset).data, source,
                data, to.bytes());
  } catch (...) {
    // `to` may have been allocated on the copy stream, and must not be freed before that.
    to.memory->written_until(target.record(stream_kind::copy));
    throw;
  }
  const event done = target.record(stream_kind::copy);
  to.memory->written_until(done);
  from.memory->read_until(done);
  // Borrowed memory is used by its owner in compute-stream order, so that stream must wait.
  if (to.memory->borrowed()) target.wait(stream_kind::compute, done);
  if (from.memory->borrowed()) source.wait(stream_kind::compute, done);
}

/// A stream cannot wait for a worker thread without risking deadlock, so the host waits instead.
inline void send_through_host(const array& to, const array& from) {
  require(from.place().backend().host_memory || to.place().backend().host_memory,
          "transfer: ", from.place().name(), " and ", to.place().name(),
          " have different back ends; go through a CPU device");
  const view source = from.read();
  from.place().check_operands("transfer");
  const view target = to.write();
  to.place().check_operands("transfer");
  if (from.place().backend().host_memory) {
    from.place().record()->wait();
    to.place().upload(target.data, to.bytes(),
                      [&](void* staging, std::size_t offset, std::size_t bytes) {
                        std::memcpy(staging, source.as<char>() + offset, bytes);
                      });
  } else {
    to.place().record()->wait();
    from.place().download(target.data, source.data, to.bytes());
  }
  lineage::current().launched();
}

BERTH_OUT_OF_LINE void copy_into(const array& to, const array& from) {
  if (to.elements() == 0) return;
  if (&to.place() == &from.place()) {
    const bool may_overlap =
        to.memory == from.memory || to.memory->borrowed() || from.memory->borrowed();
    return assign(to, may_overlap ? copied(from, from.type) : from);
  }
  to.place().receive_from(from.place());
  if (!to.dense()) {
    const array staging = allocate_like(to);
    copy_into(staging, from);
    return assign(to, staging);
  }
  if (&to.place().backend() != &from.place().backend())
    return send_through_host(to, as_dense(from));
  to.write();
  to.place().check_operands("transfer");
  to.place().wait(stream_kind::copy, to.place().record());
  send(to, as_dense(from));
}

BERTH_OUT_OF_LINE array moved_to(device& target, const array& x) {
  if (!x || &x.place() == &target) return x;
  if (x.elements() == 0 || &target.backend() != &x.place().backend()) {
    array out = allocate(target, x.type, x.extents);
    copy_into(out, x);
    return out;
  }
  const array source = as_dense(x);
  array out = allocate(target, x.type, x.extents, stream_kind::copy);
  target.receive_from(x.place());
  send(out, source);
  return out;
}

}  // namespace berth::detail
