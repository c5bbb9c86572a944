// A GPU that computes nothing. It hands out addresses, and enters each call in an account.
#pragma once

#include <berth/detail/backend/gpu_device.hpp>
#include <berth/detail/backend/records.hpp>

#include <string_view>

#include "account.hpp"
#include "launch_queue.hpp"

namespace ledger {

using berth::detail::i64;

inline double bytes_of(i64 elements, berth::dtype type) {
  return static_cast<double>(elements * berth::detail::size_of(type));
}

class counting_device final : public berth::detail::gpu_device {
  using stream_kind = berth::detail::stream_kind;
  using event = berth::detail::event;

 public:
  explicit counting_device(const berth::detail::device_request& request)
      : gpu_device(berth::detail::backend_of(request.id.kind), request.id, request.ordinal) {}

  /// Starts a new account, as a card of that compute capability.
  void start(int capability) {
    capability_ = capability;
    account_ = {};
    decoding_ = false;
    received_bytes = 0;
    host_waits = 0;
  }
  const account& counted() const { return account_; }

  launch_queue launches;
  double received_bytes = 0;  ///< from other cards
  i64 host_waits = 0;
  i64 expert_rows = 0;  ///< of the latest product with experts, padding included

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
    // An adapter's products are thin: one of their extents is a sum of a few ranks. In decoding
    // the rows are always few.
    const i64 thinnest = std::min({decoding_ ? call.n : call.m, call.n, call.k});
    count(thinnest <= 64 ? kind::lora : kind::base, "gemm",
          {.bytes = batch * (read + (call.beta == 0 ? 1 : 2) * result),
           .tensor_flops = 2 * batch * static_cast<double>(call.m * call.n * call.k)});
  }

  void upload(void*, std::size_t bytes, const berth::detail::byte_source&) override {
    count(kind::elementwise, "upload", {.bytes = static_cast<double>(bytes)});
  }

  void copy(stream_kind stream, void*, device& source, const void*, std::size_t bytes) override {
    if (&source != this) received_bytes += static_cast<double>(bytes);
    count(kind::elementwise, "copy", {.bytes = 2 * static_cast<double>(bytes)}, stream);
  }

  /// Every value reads the same, so that attention's trial finds no difference.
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
  std::size_t available() override { return capacity() - memory().in_use; }

  CUstream_st* stream(stream_kind) override { return nullptr; }
  void use_stream(std::optional<CUstream_st*>) override {}
  void order(const char*, CUstream_st*, CUstream_st*) override {}
  void with_gpu(const std::function<void()>& call) override { call(); }
  int capability() const override { return capability_; }
  std::string identity() const override { return "the ledger"; }

 private:
  struct passed final : berth::detail::event_state {
    passed(counting_device* card, stream_kind stream, double when)
        : event_state(&card->streams_[static_cast<std::size_t>(stream)]), owner(card), time(when) {}
    void wait() const override { ++owner->host_waits; }
    double seconds() const override { return time; }

    counting_device* owner;
    double time;
  };

  /// Aligned as CUDA's are, and never read or written.
  void* acquire(std::size_t bytes, stream_kind) override {
    const std::uintptr_t address = std::exchange(next_, next_ + (bytes + 255) / 256 * 256);
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
  void release(void*, std::size_t, std::span<const event>) noexcept override {}
  void drain() override { ++host_waits; }
  std::span<berth::detail::fault> fault_records() override { return faults_; }

  int capability_ = 90;
  bool decoding_ = false;
  std::array<char, berth::detail::stream_count> streams_{};  ///< their addresses name them
  account account_;
  std::vector<std::string_view> ranges_;
  std::vector<berth::detail::fault> faults_{fault_record_count};
  std::uintptr_t next_ = std::uintptr_t{1} << 40;
};

}  // namespace ledger
