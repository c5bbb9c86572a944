// The `backend` record: function pointers and tuning for one kind of device. Shared code consults a
// device's record instead of testing for CPU or GPU.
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

/// Identifies a kernel's type without RTTI.
using kernel_key = const void*;

/// The key is the address of the kernel's `name`, which `BERTH_SHARED` makes unique in a process. A
/// variable template would not do: -fvisibility=hidden hides it along with its argument.
template <class Kernel>
kernel_key key_of() {
  return static_cast<kernel_key>(&Kernel::name);
}

/// Queues `*kernel`. Each launcher handles one kernel type.
using kernel_launcher = void (*)(device& target, const void* kernel);

/// A type-erased launch. `kernel` is valid only during the call.
struct kernel_call {
  kernel_key key;
  const char* name;  ///< for profilers and errors
  const void* kernel;
  /// The kernel's loop for a CPU device, compiled in the file that launches it.
  kernel_launcher host_loop = nullptr;
};

/// The device to open for a tag.
struct device_request {
  device_id id;
  int ordinal;
  const std::atomic<int>* siblings;  ///< live count of the process's devices of this kind
};

/// The library that runs collectives between ranks: MPI or NCCL.
struct rank_transport {
  /// Null until the optional part that has it registers itself.
  connection& (*connect)(device&, const launch_info&, const rank_options&) = nullptr;
  const char* part = "a transport";        ///< for errors: the part, and how to link it
  const char* refuses_torchrun = nullptr;  ///< the reason, if torchrun cannot start it
};

struct backend {
  backend_tuning tuning{};
  /// Its devices share the host's memory, which the host may touch once it has waited for them.
  bool host_memory = false;
  int dlpack_device = 0;  ///< a `DLDeviceType`

  /// Counts the visible devices, and sets `why` if there are none. Null if devices are made on
  /// demand, so that every index is valid.
  int (*count)(std::string& why) = nullptr;
  std::unique_ptr<device> (*open)(const device_request&) = nullptr;
  /// The index of the device whose memory holds `address`, if any. Optional.
  std::optional<int> (*holder_of)(const void* address) = nullptr;

  /// Queues a kernel on the compute queue.
  void (*launch)(device&, const kernel_call&) = nullptr;
  /// The table that `run_listed` uses.
  std::unordered_map<kernel_key, kernel_launcher> launchers{};

  /// A library that multiplies one tile of a CPU device's GEMM on the calling thread, or returns
  /// false to leave it to BLAS. Optional.
  bool (*multiply_tile)(const gemm_call&) = nullptr;
  /// Whether the device has a fast kernel for the fused loss's epilogue path that takes these
  /// operands. Optional.
  bool (*takes_epilogue)(device&, const exp_gemm_query&) = nullptr;
  /// Opens the fused attention library, or returns null for an unsupported device. Optional. The
  /// result is kept until the process ends, so the device must last as long.
  std::unique_ptr<attention_library> (*open_attention)(device&) = nullptr;
  /// Overrides all attention paths for one forward and backward pass. Optional.
  std::shared_ptr<attention_kernel> (*own_attention)(const attention_arrays&, const attention_rule&,
                                                     i64 longest_row) = nullptr;

  rank_transport transport{};
};

}  // namespace detail
}  // namespace berth
