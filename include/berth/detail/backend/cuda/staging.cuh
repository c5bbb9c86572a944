// Uploads through pinned host memory, so that reading overlaps copying.
#pragma once

#include <berth/detail/backend/cuda/stream.cuh>

#include <algorithm>
#include <vector>

namespace berth::detail {

/// A ring of pinned buffers. It grows rather than wait, up to `max_buffers`.
class staging_ring {
 public:
  staging_ring(std::size_t buffer_bytes, std::size_t max_buffers)
      : buffer_bytes_(buffer_bytes), max_buffers_(max_buffers) {}

  /// Each call's `stream` must be ordered after that of the previous call.
  void upload(stream_ref stream, void* to, std::size_t bytes, const byte_source& source) {
    const std::scoped_lock lock(mutex_);
    for (std::size_t offset = 0; offset < bytes; offset += buffer_bytes_) {
      const std::size_t size = std::min(buffer_bytes_, bytes - offset);
      if (buffers_.empty() || filled_ + size > buffer_bytes_) advance(*stream.gpu);
      buffer& current = buffers_.back();
      char* staged = current.memory.get() + filled_;
      source(staged, offset, size);
      filled_ += (size + alignment - 1) / alignment * alignment;
      stream.copy(static_cast<char*>(to) + offset, staged, size, cudaMemcpyHostToDevice);
      current.copied.place(stream);
    }
  }

 private:
  static constexpr std::size_t alignment = 256;

  struct buffer {
    pinned_memory memory;
    marker copied;
  };

  void advance(const cuda_gpu& gpu) {
    const bool reusable = !buffers_.empty() && buffers_.front().copied.passed();
    if (!reusable && buffers_.size() < max_buffers_) {
      buffers_.push_back({make_pinned(gpu, buffer_bytes_), marker(gpu)});
    } else {
      if (!reusable) buffers_.front().copied.wait();
      std::rotate(buffers_.begin(), buffers_.begin() + 1, buffers_.end());
    }
    filled_ = 0;
  }

  std::size_t buffer_bytes_, max_buffers_;
  std::mutex mutex_;
  std::vector<buffer> buffers_;  ///< oldest first
  std::size_t filled_ = 0;       ///< of the newest
};

}  // namespace berth::detail
