// A device that has no memory and computes nothing, but counts both. Loading a model on it lists
// the tensors, and running the model gives the planner and the ledger their figures.
#pragma once

#include <berth/detail/backend/attention.hpp>
#include <berth/detail/backend/records.hpp>

namespace berth::detail {

/// A base, so that the record is constructed before the device that refers to it.
struct owned_backend {
  backend own_record{};
};

class counting_device : private owned_backend, public device {
 public:
  /// A device for a dry run, which is tuned like one of that kind and drops every launch. Make it
  /// with `std::make_shared`: its tensors then keep it alive, also if a family leaks one.
  BERTH_LAZY explicit counting_device(device_kind kind)
      : owned_backend{{.tuning = backend_of(kind).tuning,
                       .launch = [](device&, const kernel_call&) {}}},
        device(own_record, {kind, 0}, text("dry run ", next_number(), " of the model")) {}

  /// The device of a tag. Launches go to the back end of its kind.
  BERTH_LAZY explicit counting_device(const device_request& request)
      : device(backend_of(request.id.kind), request.id, request.ordinal) {}

  /// Closes this thread's pending fault checks of a dry run, which refer to the device.
  ~counting_device() override {
    try {
      if (&backend() == &own_record) synchronize();
    } catch (...) {  // NOLINT(bugprone-empty-catch): nothing has run, so nothing has failed
    }
  }

  double multiply_adds = 0;

  using attention_factory = std::function<std::shared_ptr<attention_kernel>(
      const attention_arrays&, const attention_rule&, i64 longest)>;

  /// In a dry run, attention then runs the kernel that `make` gives.
  BERTH_LAZY void replace_attention(attention_factory make) {
    attention_ = std::move(make);
    own_record.own_attention = [](const attention_arrays& data, const attention_rule& rule,
                                  i64 longest) {
      return static_cast<counting_device&>(data.q.place()).attention_(data, rule, longest);
    };
  }

  void gemm(const gemm_call& call) override { multiply_adds += call.multiply_adds(); }

  void download(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) override {
    fail(
        "layer_loader: a block read a tensor on the host, but its tensors have no values while a "
        "model is listed or planned");
  }

  using device::record;
  event record(stream_kind /*queue*/, bool /*timed*/) override {
    return std::make_shared<completed_event>(this);
  }
  void wait(stream_kind /*queue*/, const event& /*point*/) override {}
  void upload(void* /*to*/, std::size_t /*bytes*/, const byte_source& /*source*/) override {}
  void copy(stream_kind /*queue*/, void* /*to*/, device& /*source*/, const void* /*from*/,
            std::size_t /*bytes*/) override {}
  std::shared_ptr<char> allocate_host(std::size_t bytes) override {
    return {static_cast<char*>(acquire(bytes, stream_kind::copy)), [](char*) {}};
  }
  std::size_t capacity() const override { return std::numeric_limits<std::size_t>::max(); }
  std::size_t available() override { return capacity() - memory().in_use; }

 private:
  /// Tells two dry runs apart in a message.
  BERTH_SHARED static int next_number() {
    static std::atomic<int> count = 0;
    return ++count;
  }

  struct completed_event final : event_state {
    using event_state::event_state;
    void wait() const override {}
    double seconds() const override { return 0; }
  };

  /// The addresses are aligned as CUDA's are, and never dereferenced.
  void* acquire(std::size_t bytes, stream_kind /*first_user*/) override {
    const std::uintptr_t address = std::exchange(next_, next_ + (bytes + 255) / 256 * 256);
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
  void release(void* /*data*/, std::size_t /*bytes*/,
               std::span<const event> /*users*/) noexcept override {}
  void drain() override {}

  std::span<fault> fault_records() override {
    faults_.resize(fault_record_count);
    return faults_;
  }

  attention_factory attention_;
  std::vector<fault> faults_;
  std::uintptr_t next_ = std::uintptr_t{1} << 40;
};

}  // namespace berth::detail
