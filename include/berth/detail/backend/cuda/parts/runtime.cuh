// Makes GPUs available to the program.
#pragma once

#include <berth/detail/backend/cuda/device.cuh>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace berth::detail {

BERTH_REGISTRATION void register_runtime() {
  backend& cuda = backend_of(device_kind::gpu);
  cuda.count = count_gpus;
  cuda.holder_of = gpu_holding;
  cuda.open = [](const device_request& request) -> std::unique_ptr<device> {
    return std::make_unique<cuda_device>(request.id.index, request.ordinal);
  };
#if __has_include(<nvtx3/nvToolsExt.h>)
  profiler.push = [](const char* name) { nvtxRangePushA(name); };
  profiler.pop = [] { nvtxRangePop(); };
#endif
  // Not `environment_number`, which throws: nothing can catch before `main`.
  const char* ranges = std::getenv("BERTH_NVTX");  // NOLINT(concurrency-mt-unsafe)
  if (ranges != nullptr && std::string_view(ranges) == "1") profiler.enabled = true;
}

}  // namespace berth::detail
