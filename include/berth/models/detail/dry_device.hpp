// A device that has no memory and computes nothing, but counts both. Making a block on it tells
// which tensors the block needs, and running the block tells what that costs.
#pragma once

#include <berth/detail/backend/attention.hpp>
#include <berth/detail/backend/records.hpp>

namespace berth::detail {

/// A base, so that it is made before the device that refers to it.
struct dry_record {
  backend own_record;
};

/// Make one with `std::make_shared`: its tensors then keep it alive, also if a family leaks one.
class dry_device : protected dry_record, public device {
 public:
  /// Work is cut as it is on a device of that kind.
  explicit dry_device(device_kind kind)
      : dry_record{{.tuning = backend_of(kind).tuning,
                    .launch = [](device&, const kernel_call&) {}}},
        device(own_record, {kind, 0}, text("dry run ", next_number(), " of the model")) {}

  /// This thread must not remember the checks of a device that is gone.
  ~dry_device() override {
    try {
      synchronize();
    } catch (...) {  // NOLINT(bugprone-empty-catch): nothing has run, so nothing has failed
    }
  }

  double multiply_adds = 0;

  void gemm(const gemm_call& call) override { multiply_adds += call.multiply_adds(); }

  void download(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) override {
    fail(
        "layer_loader: a block read a tensor on the host, but its tensors have no values while a "
        "model is listed or planned");
  }

  using device::record;
  event record(stream_kind /*queue*/, bool /*timed*/) override {
    return std::make_shared<passed>(this);
  }
  void wait(stream_kind /*queue*/, const event& /*point*/) override {}
  void upload(void* /*to*/, std::size_t /*bytes*/, const byte_source& /*source*/) override {}
  void copy(stream_kind /*queue*/, void* /*to*/, device& /*source*/, const void* /*from*/,
            std::size_t /*bytes*/) override {}
  std::size_t capacity() const override { return std::numeric_limits<std::size_t>::max(); }
  std::size_t available() override { return capacity(); }

 private:
  /// Tells two of them apart in a message.
  BERTH_SHARED static int next_number() {
    static std::atomic<int> count = 0;
    return ++count;
  }

  struct passed final : event_state {
    using event_state::event_state;
    void wait() const override {}
    double seconds() const override { return 0; }
  };

  /// Aligned, and never read or written.
  void* acquire(std::size_t /*bytes*/, stream_kind /*first_user*/) override {
    return reinterpret_cast<void*>(std::uintptr_t{1} << 20);  // NOLINT(performance-no-int-to-ptr)
  }
  void release(void* /*data*/, std::size_t /*bytes*/,
               std::span<const event> /*users*/) noexcept override {}
  void drain() override {}

  std::span<fault> fault_records() override {
    faults_.resize(fault_record_count);
    return faults_;
  }

  std::vector<fault> faults_;
};

}  // namespace berth::detail
