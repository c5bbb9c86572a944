// A back end that the library does not know, made of a record and a device.
#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/kernels/map.hpp>
#include <berth/detail/backend/records.hpp>
#include <berth/nn/detail/lora_padding.hpp>
#include <berth/tensor/binding.hpp>

#include "support/test.hpp"

using namespace berth;
using namespace berth::detail;

namespace {

/// Computes nothing, and records the kernels that it is given.
class noting_device final : public device {
 public:
  explicit noting_device(const detail::backend& own) : device(own, {device_kind::gpu, 0}, 0) {}

  std::vector<kernel_key> launched;

  using device::record;
  event record(stream_kind, bool) override { return std::make_shared<passed>(this); }
  void wait(stream_kind, const event&) override {}
  void upload(void*, std::size_t, const byte_source&) override {}
  void download(void*, const void*, std::size_t) override {}
  void copy(stream_kind, void*, device&, const void*, std::size_t) override {}
  void gemm(const gemm_call&) override {}
  std::size_t capacity() const override { return 1 << 30; }
  std::size_t available() override { return capacity(); }

 private:
  struct passed final : event_state {
    using event_state::event_state;
    void wait() const override {}
    double seconds() const override { return 0; }
  };

  std::span<fault> fault_records() override { return faults_; }
  void* acquire(std::size_t, stream_kind) override { return this; }
  void release(void*, std::size_t, std::span<const event>) noexcept override {}
  void drain() override {}

  std::vector<fault> faults_{fault_record_count};
};

backend noting_record(device_kind like) {
  return {.tuning = backend_of(like).tuning, .launch = [](device& target, const kernel_call& call) {
            static_cast<noting_device&>(target).launched.push_back(call.key);
          }};
}

}  // namespace

TEST_CASE("a device's record gets its launches, and decides its tuning") {
  for (const auto& [like, stride] : {std::pair{device_kind::cpu, 16}, {device_kind::gpu, 64}}) {
    const backend own = noting_record(like);
    noting_device place(own);
    const array x = allocate_padded(place, dtype::f32, 3, 5, 2);
    CHECK(x.strides[0] == stride);
    map_into(x, formula::copy, 0.0F);
    CHECK(place.launched == std::vector{key_of<map_kernel<float>>()});
  }
}

TEST_CASE("a thread keeps nothing of a device that is gone") {
  const backend own = noting_record(device_kind::gpu);
  std::weak_ptr<queued_check> check;
  {
    noting_device place(own);
    check = place.open_check();
  }
  synchronize<cpu<0>>();
  CHECK(check.expired());
}

TEST_CASE("two back ends exchange arrays only through the host's memory") {
  const backend first = noting_record(device_kind::gpu), second = noting_record(device_kind::gpu);
  noting_device from(first), to(second);
  const array x = allocate(from, dtype::f32, {4});
  testing::check_mentions(testing::message_of<usage_error>([&] { moved_to(to, x); }),
                          {"different back ends", "CPU"});
}
