// What a GPU offers beyond any device, in terms that need no CUDA header.
#pragma once

#include <berth/detail/backend/device.hpp>

#include <functional>
#include <optional>
#include <string>

struct CUstream_st;  // cudaStream_t is a pointer to this

namespace berth::detail {

class gpu_device : public device {
 public:
  using device::device;

  gpu_device* as_gpu() final { return this; }

  virtual CUstream_st* stream(stream_kind queue) = 0;

  /// Compute moves to `stream`, in order after what was queued. Nothing means berth's own stream.
  virtual void use_stream(std::optional<CUstream_st*> stream) = 0;

  /// Holds `later` until the work that `earlier` has now is done. Throws for another card's stream.
  virtual void order(const char* operation, CUstream_st* earlier, CUstream_st* later) = 0;

  /// Calls `work` with this card current, and throws if it leaves a CUDA error.
  virtual void with_gpu(const std::function<void()>& work) = 0;

  /// The compute capability as 10 * major + minor.
  virtual int capability() const = 0;

  /// Names the card among all cards of all machines.
  virtual std::string identity() const = 0;
};

}  // namespace berth::detail
