// A back end is one record. Every device refers to its own, and shared code asks that record
// wherever back ends differ.
#pragma once

#include <berth/base/device.hpp>
#include <berth/detail/backend/tuning.hpp>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

namespace berth {

struct launch_info;
struct rank_options;

namespace detail {

struct attention_arrays;
class attention_kernel;
class attention_library;
struct attention_rule;
class connection;
class device;
struct exp_gemm_query;
struct gemm_call;

/// Stands for a kernel's type without RTTI.
using kernel_key = const void*;

/// The address of the kernel's own `name`, which is `BERTH_SHARED` and so one in a process. That of
/// a variable template would not be: -fvisibility=hidden hides it along with its argument.
template <class Kernel>
kernel_key key_of() {
  return static_cast<kernel_key>(&Kernel::name);
}

/// Queues the kernel that `kernel` points to, whose type the function knows.
using kernel_launcher = void (*)(device& target, const void* kernel);

/// What `launch` hands to a back end. `kernel` is valid only during the call.
struct kernel_call {
  kernel_key key;
  const char* name;  ///< for profilers and errors
  const void* kernel;
  /// The kernel's loop for a CPU device, compiled in the file that launches it.
  kernel_launcher host_loop = nullptr;
};

/// What a tag is about to be bound to.
struct device_request {
  device_id id;
  int ordinal;
  const std::atomic<int>* siblings;  ///< the process's devices of this kind, now and later
};

/// What carries collectives between the devices of several ranks.
struct rank_transport {
  /// Null until the optional part that has it registers itself.
  connection& (*connect)(device&, const launch_info&, const rank_options&) = nullptr;
  const char* part = "a transport";        ///< names that part, and tells how to get it
  const char* refuses_torchrun = nullptr;  ///< why, if it does
};

struct backend {
  backend_tuning tuning{};
  /// Its devices share the host's memory, which the host may touch once it has waited for them.
  bool host_memory = false;
  int dlpack_device = 0;  ///< a `DLDeviceType`

  /// The devices that this process can see; if there are none, `why` tells the reason. Null if
  /// devices are made on demand, so that every index is there.
  int (*count)(std::string& why) = nullptr;
  std::unique_ptr<device> (*open)(const device_request&) = nullptr;
  /// The index of the device whose memory holds `address`, if any. Optional.
  std::optional<int> (*holder_of)(const void* address) = nullptr;

  /// Queues a kernel on the compute queue.
  void (*launch)(device&, const kernel_call&) = nullptr;
  /// For a `launch` that is `run_listed`.
  std::unordered_map<kernel_key, kernel_launcher> launchers{};

  /// A library that multiplies one tile of a CPU device's GEMM on the calling thread, or returns
  /// false to leave it to BLAS. Optional.
  bool (*multiply_tile)(const gemm_call&) = nullptr;
  /// Whether the device has a fast kernel for the fused loss's epilogue path that takes these
  /// operands. Optional.
  bool (*takes_epilogue)(device&, const exp_gemm_query&) = nullptr;
  /// Fused attention, or null for a device that the library does not take. Optional. What it gives
  /// is kept until the process ends, and the device must last as long.
  std::unique_ptr<attention_library> (*open_attention)(device&) = nullptr;
  /// Takes the place of every path of attention, for one forward and backward pass. Optional.
  std::shared_ptr<attention_kernel> (*own_attention)(const attention_arrays&, const attention_rule&,
                                                     i64 longest_row) = nullptr;

  rank_transport transport{};
};

}  // namespace detail
}  // namespace berth
