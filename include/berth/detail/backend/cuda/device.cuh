// A GPU device: streams, a memory pool, copies and cuBLAS on one GPU.
#pragma once

#include <berth/detail/backend/cuda/gemm.cuh>
#include <berth/detail/backend/cuda/peer.cuh>
#include <berth/detail/backend/cuda/staging.cuh>
#include <berth/detail/backend/cuda/widened_gemm.cuh>
#include <berth/detail/backend/gpu_device.hpp>
#include <berth/detail/backend/records.hpp>

#include <array>
#include <map>

namespace berth::detail {

class cuda_device final : public gpu_device {
 public:
  cuda_device(int index, int ordinal)
      : gpu_device(backend_of(device_kind::gpu), {device_kind::gpu, index}, ordinal),
        gpu_(index, name()) {
    gpu_.call("cudaGetDeviceProperties",
              [&] { return cudaGetDeviceProperties(&properties_, index); });
    const int real = 10 * properties_.major + properties_.minor;
    capability_ = std::min(real, environment_number("BERTH_CUDA_CAPABILITY", real));
    std::uninitialized_value_construct_n(reinterpret_cast<fault*>(faults_.get()),
                                         fault_record_count);
  }

  /// For calls of CUDA and its libraries: `gpu().call("name", [&] { return ...; })`.
  const cuda_gpu& gpu() const { return gpu_; }
  const cudaDeviceProp& properties() const { return properties_; }

  cudaStream_t stream(stream_kind queue) override { return stream_of(queue).handle; }

  void use_stream(std::optional<cudaStream_t> chosen) override {
    if (chosen) require_own("use_stream", *chosen);
    const stream_ref before = stream_of(stream_kind::compute);
    const std::scoped_lock lock(streams_mutex_);
    order_streams(before, {&gpu_, chosen ? *chosen : own_stream(slot_of(stream_kind::compute))});
    callers_stream_ = chosen;
  }

  void order(const char* operation, cudaStream_t earlier, cudaStream_t later) override {
    require_own(operation, earlier);
    require_own(operation, later);
    if (earlier != later) order_streams({&gpu_, earlier}, {&gpu_, later});
  }

  void with_gpu(const std::function<void()>& work) override {
    require_own_process();
    gpu_.call("a CUDA call", [&] {
      work();
      return cudaGetLastError();
    });
  }

  int capability() const override { return capability_; }

  /// The capability that `kernel` was compiled for, or this device's if that is lower. It is 0 if
  /// the program has no code of that kernel for this GPU.
  int capability_of(const void* kernel) {
    const std::scoped_lock lock(kernels_mutex_);
    int& compiled = kernels_[kernel].capability;
    if (compiled < 0) {
      cudaFuncAttributes found{};
      const cudaError_t status =
          gpu_.attempt([&] { return cudaFuncGetAttributes(&found, kernel); });
      if (status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction)
        gpu_.check("cudaFuncGetAttributes", status);
      compiled = status == cudaSuccess ? found.ptxVersion : 0;
    }
    return std::min(compiled, capability_);
  }

  /// Opts a kernel in to more than 48 KiB of shared memory, which must be done on each GPU.
  void allow_shared_bytes(const void* kernel, std::size_t bytes) {
    const std::scoped_lock lock(kernels_mutex_);
    std::size_t& allowed = kernels_[kernel].shared_bytes;
    if (bytes <= allowed) return;
    gpu_.call("cudaFuncSetAttribute", [&] {
      // Another tag on this GPU may have asked for more.
      cudaFuncAttributes found{};
      const cudaError_t status = cudaFuncGetAttributes(&found, kernel);
      if (status != cudaSuccess) return status;
      return cudaFuncSetAttribute(
          kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
          std::max(found.maxDynamicSharedSizeBytes, static_cast<int>(bytes)));
    });
    allowed = bytes;
  }

  std::string identity() const override {
    std::string out = "GPU-";
    for (int i = 0; i < 16; ++i) {
      const auto byte = static_cast<unsigned char>(properties_.uuid.bytes[i]);
      if (i == 4 || i == 6 || i == 8 || i == 10) out += '-';
      for (const int digit : {byte / 16, byte % 16}) out += "0123456789abcdef"[digit];
    }
    return out;
  }

  using device::record;
  event record(stream_kind queue, bool timed) override {
    return std::make_shared<cuda_event>(&streams_[slot_of(queue)], stream_of(queue), timed, clock_);
  }

  void wait(stream_kind queue, const event& point) override {
    if (point->queue() != &streams_[slot_of(queue)])
      cuda_event::point_of(point).hold(stream_of(queue));
  }

  void upload(void* to, std::size_t bytes, const byte_source& source) override {
    const profiler_range range("upload");
    (bytes <= mebibyte ? small_uploads_ : large_uploads_)
        .upload(stream_of(stream_kind::compute), to, bytes, source);
  }

  void download(void* to, const void* from, std::size_t bytes) override {
    const profiler_range range("download");
    const stream_ref compute = stream_of(stream_kind::compute);
    compute.copy(to, from, bytes, cudaMemcpyDeviceToHost);
    compute.synchronize();
  }

  void copy(stream_kind queue, void* to, device& source, const void* from,
            std::size_t bytes) override {
    const profiler_range range(&source == this ? "copy" : "transfer");
    if (source.id() == id())
      return stream_of(queue).copy(to, from, bytes, cudaMemcpyDeviceToDevice);
    link_from(static_cast<cuda_device&>(source)).copy(stream_of(queue), to, from, bytes);
  }

  std::shared_ptr<char> allocate_host(std::size_t bytes) override {
    return make_pinned(gpu_, bytes);
  }

  void copy_host(void* on_device, void* on_host, std::size_t bytes,
                 host_direction direction) override {
    const bool out = direction == host_direction::to_host;
    const profiler_range range(out ? "offload" : "prefetch");
    stream_of(stream_kind::copy)
        .copy(out ? on_host : on_device, out ? on_device : on_host, bytes,
              out ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice);
  }

  void gemm(const gemm_call& call) override {
    const profiler_range range("gemm");
    const stream_ref compute = stream_of(stream_kind::compute);
    if (call.a.data.type != dtype::bf16 || capability_ >= 80) return gemm_(compute, call);
    // Before sm_80 cuBLAS has no bf16 GEMM with a float result, and some GPUs have none at all.
    if (call.c.data.type == dtype::f32 || !gemm_.attempt(compute, call))
      widened_gemm(*this, gemm_, pool_, compute, call).run();
  }

  bool takes_addresses(dtype type) const override {
    return type != dtype::bf16 || capability_ >= 80;
  }

  std::size_t capacity() const override { return properties_.totalGlobalMem; }

  std::size_t available() override {
    const memory_stats now = memory();
    return std::min(pool_.available(), now.limit - std::min(now.limit, now.in_use));
  }

 private:
  static constexpr std::size_t mebibyte = std::size_t{1} << 20;
  /// One more stream, which only frees memory.
  static constexpr std::size_t release_slot = stream_count;

  struct kernel_facts {
    int capability = -1;
    std::size_t shared_bytes = 0;
  };

  static std::size_t slot_of(stream_kind queue) { return static_cast<std::size_t>(queue); }

  std::span<fault> fault_records() override {
    return {reinterpret_cast<fault*>(faults_.get()), fault_record_count};
  }

  /// The caller holds `streams_mutex_`.
  cudaStream_t own_stream(std::size_t slot) {
    if (!streams_[slot]) streams_[slot] = make_stream(gpu_);
    return streams_[slot].get();
  }

  stream_ref stream_at(std::size_t slot) {
    require_own_process();
    const std::scoped_lock lock(streams_mutex_);
    const bool callers = slot == slot_of(stream_kind::compute) && callers_stream_;
    return {&gpu_, callers ? *callers_stream_ : own_stream(slot)};
  }
  stream_ref stream_of(stream_kind queue) { return stream_at(slot_of(queue)); }

  void require_own([[maybe_unused]] const char* operation,
                   [[maybe_unused]] cudaStream_t stream) const {
#if CUDART_VERSION >= 12080
    int owner = 0;
    gpu_.call("cudaStreamGetDevice", [&] { return cudaStreamGetDevice(stream, &owner); });
    require(owner == gpu_.index(), operation, ": the stream is on cuda:", owner, ", not on ",
            name(), "; create it with that GPU current");
#endif
  }

  peer_link& link_from(cuda_device& source) {
    const std::scoped_lock lock(links_mutex_);
    return links_
        .try_emplace(&source, link_end{&source.gpu_, &source.pool_}, link_end{&gpu_, &pool_})
        .first->second;
  }

  void* acquire(std::size_t bytes, stream_kind first_user) override {
    return bytes > capacity() ? nullptr : pool_.take(bytes, stream_of(first_user));
  }

  void release(void* data, std::size_t /*bytes*/, std::span<const event> users) noexcept override {
    try {
      const stream_ref compute = stream_of(stream_kind::compute);
      if (users.empty()) return pool_.give(data, compute);
      // If the compute stream waited for the users, a copy would hold up the next kernel.
      const stream_ref side = stream_at(release_slot);
      order_streams(compute, side);
      for (const event& user : users) cuda_event::point_of(user).hold(side);
      pool_.give(data, side);
    } catch (...) {  // NOLINT(bugprone-empty-catch): a failed GPU reports at its next wait
    }
  }

  void drain() override {
    for (std::size_t slot = 0; slot < streams_.size(); ++slot) {
      std::unique_lock lock(streams_mutex_);
      const bool used = streams_[slot] != nullptr;
      lock.unlock();
      if (used) stream_at(slot).synchronize();
    }
  }

  cuda_gpu gpu_;
  cudaDeviceProp properties_{};
  int capability_ = 0;
  pinned_memory faults_ = make_pinned(gpu_, fault_record_count * sizeof(fault));
  cuda_pool pool_{gpu_};
  gpu_clock clock_{gpu_};
  cuda_gemm gemm_;
  // Two rings, so that a batch's upload never waits behind a checkpoint's tensor.
  staging_ring small_uploads_{2 * mebibyte, 256};
  staging_ring large_uploads_{8 * mebibyte, 4};

  std::mutex streams_mutex_, links_mutex_, kernels_mutex_;
  std::array<owned_stream, stream_count + 1> streams_;
  std::optional<cudaStream_t> callers_stream_;
  std::map<const cuda_device*, peer_link> links_;  ///< by source
  std::unordered_map<const void*, kernel_facts> kernels_;
};

}  // namespace berth::detail
