// The planner's counting device as a GPU, which enters each launch and its time in an account.
#pragma once

#include <berth/models/detail/counting_device.hpp>

#include <cmath>
#include <string_view>

#include "account.hpp"
#include "launch_queue.hpp"

namespace ledger {

using berth::detail::i64;

inline double bytes_of(i64 elements, berth::dtype type) {
  return static_cast<double>(elements * berth::detail::size_of(type));
}

class timed_gpu final : public berth::detail::counting_device {
  using stream_kind = berth::detail::stream_kind;
  using event = berth::detail::event;

 public:
  using counting_device::counting_device;

  /// Starts a new account, as a GPU of that compute capability.
  void start(int capability) {
    capability_ = capability;
    account_ = {};
    decoding_ = false;
    received_bytes = host_bytes = computing_seconds = 0;
    host_waits = 0;
  }
  const account& counted() const { return account_; }

  launch_queue launches;
  double received_bytes = 0;     ///< from other GPUs
  double computing_seconds = 0;  ///< on the compute stream
  /// Of its link to the other GPUs, in each direction.
  double link_bytes_per_second = HUGE_VAL;
  double host_bytes = 0;  ///< offloaded and prefetched
  i64 host_waits = 0;
  i64 expert_rows = 0;  ///< of the latest GEMM with experts, padding included

  /// All that is launched inside the profiler ranges "attention" and "loss" is of that kind. Each
  /// range "next token" starts a new account.
  void open_range(std::string_view name) {
    ranges_.push_back(name);
    if (name != "next token") return;
    account_ = {};
    decoding_ = true;
  }
  void close_range() { ranges_.pop_back(); }

  void count(kind which, const std::string& name, const work& launch,
             stream_kind stream = stream_kind::compute) {
    launches.launch(stream, launch.seconds());
    if (stream == stream_kind::compute) computing_seconds += launch.seconds();
    for (const std::string_view range : ranges_) {
      if (range == "attention") which = kind::attention;
      if (range == "loss") which = kind::loss;
    }
    account_.add(which, name, launch);
  }

  void gemm(const berth::detail::gemm_call& call) override {
    const double read = bytes_of(call.k * (call.m + call.n), call.a.data.type);
    const double result = bytes_of(call.m * call.n, call.c.data.type);
    const auto batch = static_cast<double>(call.batch);
    if (call.addresses != nullptr) expert_rows = call.batch * call.m;
    // An adapter's GEMMs are thin: one of their extents is a sum of a few ranks. In decoding
    // the rows are always few.
    const i64 thinnest = std::min({decoding_ ? call.n : call.m, call.n, call.k});
    count(thinnest <= 64 ? kind::lora : kind::base, "gemm",
          {.bytes = batch * (read + (call.beta == 0 ? 1 : 2) * result),
           .tensor_flops = 2 * call.multiply_adds()});
  }

  void upload(void*, std::size_t bytes, const berth::detail::byte_source&) override {
    count(kind::elementwise, "upload", {.bytes = static_cast<double>(bytes)});
  }

  void copy(stream_kind stream, void*, device& source, const void*, std::size_t bytes) override {
    const auto size = static_cast<double>(bytes);
    if (&source != this) received_bytes += size;
    if (&source == this || std::isinf(link_bytes_per_second))
      return count(kind::elementwise, "copy", {.bytes = 2 * size}, stream);
    // A GPU's copies to several others share its link.
    double& link_free_at = static_cast<timed_gpu&>(source).sent_until_;
    launches.wait(stream, link_free_at);
    count(kind::elementwise, "copy",
          {.bytes = 2 * size, .least_seconds = size / link_bytes_per_second}, stream);
    link_free_at = launches.end_of(stream);
  }

  /// It occupies only the copy stream, so it is not in the account.
  void copy_host(void*, void*, std::size_t bytes, berth::detail::host_direction) override {
    const auto size = static_cast<double>(bytes);
    host_bytes += size;
    launches.launch(stream_kind::copy, size / host_bytes_per_second + seconds_per_launch);
  }

  /// Every value reads the same, so that attention's self-check finds no difference.
  void download(void* to, const void*, std::size_t bytes) override {
    ++host_waits;
    std::fill_n(static_cast<char*>(to), bytes, '?');
  }

  using device::record;
  event record(stream_kind stream, bool) override {
    return std::make_shared<passed>(this, stream, launches.end_of(stream));
  }
  void wait(stream_kind stream, const event& point) override {
    launches.wait(stream, point->seconds());
  }
  std::size_t capacity() const override { return std::size_t{80} << 30; }
  int capability() const { return capability_; }

 private:
  struct passed final : berth::detail::event_state {
    passed(timed_gpu* target, stream_kind stream, double when)
        : event_state(&target->streams_[static_cast<std::size_t>(stream)]),
          owner(target),
          time(when) {}
    void wait() const override { ++owner->host_waits; }
    double seconds() const override { return time; }

    timed_gpu* owner;
    double time;
  };

  void drain() override { ++host_waits; }

  int capability_ = 90;
  bool decoding_ = false;
  double sent_until_ = 0;
  std::array<char, berth::detail::stream_count> streams_{};  ///< their addresses name them
  account account_;
  std::vector<std::string_view> ranges_;
};

}  // namespace ledger
