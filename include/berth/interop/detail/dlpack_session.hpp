// A device on loan to another library for one call, with that library's stream and allocator.
//
// Devices are opened here and not by a tag, which would mean the rank's own GPU.
#pragma once

#include <berth/detail/backend/cpu/device.hpp>
#include <berth/interop/detail/dlpack_arrays.hpp>

#include <dlfcn.h>
#include <sys/mman.h>

#include <functional>
#include <map>
#include <mutex>
#include <optional>

namespace berth::detail {

/// The caller's state for one call, which is on one device.
struct caller_context {
  CUstream_st* stream = nullptr;  ///< on a GPU; all work is queued there
  int threads = 1;                ///< on the CPU
  /// Scratch memory that the caller frees after the call, in the stream's order. It may throw.
  std::function<void*(std::size_t bytes)> allocate;
};

/// A caller such as PyTorch maps each large block anew, and faulting that in by 4 KiB pages takes
/// longer than a small batch's GEMMs. NumPy gives its own arrays the same advice.
inline void advise_huge_pages(void* data, std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  if (std::align(huge_page, huge_page, data, bytes) != nullptr)
    madvise(data, bytes / huge_page * huge_page, MADV_HUGEPAGE);
}

class caller_memory final : public memory_source {
 public:
  caller_memory(const caller_context& caller, bool on_host) : caller_(&caller), on_host_(on_host) {}

  void* take(std::size_t bytes, std::string& /*why*/) override {
    void* data = caller_->allocate(std::max<std::size_t>(bytes, 1));
    if (on_host_) advise_huge_pages(data, bytes);
    return data;
  }
  void give(void* /*data*/, std::size_t /*bytes*/) override {}

 private:
  const caller_context* caller_;
  bool on_host_;
};

/// A library's thread count, by the functions that this module's libraries would call.
struct thread_setting {
  thread_setting(const char* getter, const char* setter)
      : get(reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, getter))),
        set(reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, setter))) {}

  int (*get)();
  void (*set)(int);
};

/// A CPU device spreads single-threaded GEMMs over its own threads. PyTorch and NumPy may share
/// OpenMP and OpenBLAS with it, so they get their counts back.
class single_threaded {
 public:
  explicit single_threaded(const thread_setting& setting)
      : setting_(&setting), before_(setting.get != nullptr ? setting.get() : 1) {
    if (before_ != 1) setting_->set(1);
  }
  single_threaded(const single_threaded&) = delete;
  single_threaded& operator=(const single_threaded&) = delete;
  ~single_threaded() {
    if (before_ != 1) setting_->set(before_);
  }

 private:
  const thread_setting* setting_;
  int before_;
};

struct borrowed_device {
  std::mutex in_use;
  std::shared_ptr<device> opened;
};

BERTH_SHARED inline borrowed_device& borrowed_device_of(device_id id) {
  static std::mutex mutex;
  static immortal<std::map<std::pair<device_kind, int>, borrowed_device>> slots;
  const std::scoped_lock lock(mutex);
  return slots.value[{id.kind, id.index}];
}

inline device_id id_of_dlpack_device(const char* operation, DLDevice where) {
  if (where.device_type == kDLCUDA) return {device_kind::gpu, where.device_id};
  require(where.device_type == kDLCPU || where.device_type == kDLCUDAHost, operation,
          ": DLPack's device type ", static_cast<int>(where.device_type),
          " is neither a CPU nor CUDA");
  return {device_kind::cpu, 0};
}

inline std::shared_ptr<device> open_borrowed_device(const char* operation, device_id id) {
  static const std::atomic<int> siblings = 1;
  const device_request request{.id = id, .ordinal = id.index, .siblings = &siblings};
  if (id.kind == device_kind::cpu) {
    auto host = std::make_shared<cpu_device>(request);
    host->compute_on_calling_thread();
    return host;
  }
  const backend& cuda = backend_of(device_kind::gpu);
  std::string why = "this process does not see it";
  const bool present = id.index >= 0 && id.index < cuda.count(why);
  require<device_error>(present, operation, ": berth cannot use ", id, ": ", why);
  return cuda.open(request);
}

/// Exclusive use of a device, with the caller's stream, threads and allocator.
class borrowed_session {
 public:
  borrowed_session(const char* operation, DLDevice where, const caller_context& caller)
      : operation_(operation), stream_(caller.stream) {
    const device_id id = id_of_dlpack_device(operation, where);
    borrowed_device& slot = borrowed_device_of(id);
    lock_ = std::unique_lock(slot.in_use);
    if (id.kind == device_kind::cpu) {
      static const thread_setting openmp("omp_get_max_threads", "omp_set_num_threads");
      static const thread_setting blas("openblas_get_num_threads", "openblas_set_num_threads");
      // In this order, since an OpenBLAS that is built on OpenMP sets both.
      openmp_.emplace(openmp);
      blas_.emplace(blas);
    }
    if (!slot.opened) slot.opened = open_borrowed_device(operation, id);
    place_ = slot.opened.get();
    place_->require_own_process();
    if (gpu_device* gpu = place_->as_gpu()) {
      if (gpu->stream(stream_kind::compute) != stream_) gpu->use_stream(stream_);
      throw_earlier_fault();
    } else {
      static_cast<cpu_device*>(place_)->set_threads(caller.threads);
    }
    place_->use_source(std::make_shared<caller_memory>(caller, on_host()));
  }
  borrowed_session(const borrowed_session&) = delete;
  borrowed_session& operator=(const borrowed_session&) = delete;

  ~borrowed_session() {
    try {
      place_->use_source(nullptr);
      // After an exception, a fault of this call must not be left for the next.
      if (!finished_) finish();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the first exception says more
    }
  }

  device& place() const { return *place_; }

  void finish() {
    finished_ = true;
    if (on_host()) place_->synchronize();
  }

  array read(const char* name, const DLTensor* tensor, std::initializer_list<dtype> types) const {
    if (tensor == nullptr) return {};
    const DLDataType given = tensor->dtype;
    std::string names;
    for (const dtype type : types) {
      const DLDataType taken = dlpack_type(type);
      if (given.code == taken.code && given.bits == taken.bits)
        return import_dlpack(*place_, type, *tensor, stream_, /*read_only=*/false, [] {});
    }
    for (const dtype type : types)
      names += text(names.empty() ? "" : " or ", dlpack_type_name(dlpack_type(type)));
    fail(operation_, ": ", name, " has elements of ", dlpack_type_name(given), ", not ", names);
  }

  array written(const char* name, const DLTensor* tensor,
                std::initializer_list<dtype> types) const {
    array out = read(name, tensor, types);
    if (out && on_host() && out.dense())
      advise_huge_pages(static_cast<char*>(tensor->data) + tensor->byte_offset, out.bytes());
    return out;
  }

 private:
  bool on_host() const { return place_->backend().host_memory; }

  void throw_earlier_fault() try { place_->throw_faults(); } catch (const usage_error& error) {
    fail(error.what(), ", in an earlier call");
  }

  const char* operation_;
  CUstream_st* stream_;
  std::unique_lock<std::mutex> lock_;
  std::optional<single_threaded> openmp_, blas_;
  device* place_ = nullptr;
  bool finished_ = false;
};

}  // namespace berth::detail
