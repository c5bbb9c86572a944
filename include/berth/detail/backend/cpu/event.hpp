// A point in a CPU device's queue.
#pragma once

#include <berth/detail/backend/cpu/queue.hpp>
#include <berth/detail/backend/device.hpp>

namespace berth::detail {

class cpu_event final : public event_state {
 public:
  cpu_event(work_queue& queue, u64 ticket, std::shared_ptr<double> time = nullptr)
      : event_state(&queue), queue_(&queue), ticket_(ticket), time_(std::move(time)) {}

  bool passed() const { return queue_->passed(ticket_); }
  void wait() const override { queue_->wait(ticket_); }

  double seconds() const override {
    wait();
    return *time_;
  }

 private:
  work_queue* queue_;
  u64 ticket_;
  std::shared_ptr<double> time_;
};

}  // namespace berth::detail
