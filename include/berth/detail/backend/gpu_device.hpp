// The interface that GPUs add to `device`. It needs no CUDA header.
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

  /// Makes `stream` the compute stream, ordered after the work so far. Nullopt restores berth's
  /// own.
  virtual void use_stream(std::optional<CUstream_st*> stream) = 0;

  /// Makes `later` wait for the work now in `earlier`. Throws for another GPU's stream.
  virtual void order(const char* operation, CUstream_st* earlier, CUstream_st* later) = 0;

  /// Calls `work` with this GPU current, and throws if it leaves a CUDA error.
  virtual void with_gpu(const std::function<void()>& work) = 0;

  /// The compute capability as 10 * major + minor.
  virtual int capability() const = 0;

  /// The GPU's UUID.
  virtual std::string identity() const = 0;
};

}  // namespace berth::detail
