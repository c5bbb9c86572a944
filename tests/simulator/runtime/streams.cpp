// The runtime's calls for GPUs, streams and events, and the driver functions that berth uses.
#include <cuda.h>

#include <chrono>
#include <cstdio>
#include <simulator/runtime/in_flight.hpp>
#include <simulator/runtime/machine.hpp>
#include <string_view>
#include <utility>

using namespace simulator;

namespace {

CUresult context_state(CUdevice gpu, unsigned* flags, int* active) {
  query("cuDevicePrimaryCtxGetState", [&] { *active = state().contexts.contains(gpu) ? 1 : 0; });
  *flags = 0;
  return CUDA_SUCCESS;
}

CUresult pointer_attributes(unsigned count, CUpointer_attribute* names, void** values,
                            CUdeviceptr address) {
  const cudaError_t status = query("cuPointerGetAttributes", [&] {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto memory = block_at(reinterpret_cast<const void*>(address));
    for (unsigned i = 0; i < count; ++i) {
      int& value = *static_cast<int*>(values[i]);
      if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        value = memory ? std::max(memory->gpu, 0) : CU_DEVICE_INVALID;
      } else {
        expect(names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE, "that attribute is not simulated");
        value = !memory ? 0 : memory->gpu == host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      }
    }
  });
  return status == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

event& own_event(cudaEvent_t handle) { return find_own(state().events, handle, "event"); }

double seconds_of(cudaEvent_t handle) {
  const event& found = own_event(handle);
  expect(found.seconds != nullptr, "the event is not timed, or was never recorded");
  if (!found.at.passed()) throw refusal{cudaErrorNotReady};
  return *found.seconds;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorName(cudaError_t status) {
  switch (status) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorInvalidValue: return "cudaErrorInvalidValue";
    case cudaErrorInvalidDevice: return "cudaErrorInvalidDevice";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorLaunchFailure: return "cudaErrorLaunchFailure";
    default: return "cudaErrorUnknown";
  }
}

const char* cudaGetErrorString(cudaError_t /*status*/) { return "refused by the simulator"; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  return query(__func__, [&] {
    const std::map<std::string_view, void*> known{
        {"cuDevicePrimaryCtxGetState", reinterpret_cast<void*>(context_state)},
        {"cuPointerGetAttributes", reinterpret_cast<void*>(pointer_attributes)},
        {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode_tensor_map)}};
    expect(known.contains(name), name, " is not simulated");
    *address = known.at(name);
  });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return query(__func__, [&] { *count = gpus; });
}

cudaError_t cudaGetDevice(int* gpu) {
  return query(__func__, [&] { *gpu = current_gpu; });
}

cudaError_t cudaSetDevice(int gpu) {
  return query(__func__, [&] {
    require_gpu(gpu);
    if (!state().ignores_set_device) current_gpu = gpu;
    state().contexts.insert(current_gpu);
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  return query(__func__, [&] {
    require_gpu(gpu);
    *properties = {};
    std::snprintf(properties->name, sizeof properties->name, "simulated GPU");
    properties->uuid.bytes[15] = static_cast<char>(gpu + 1);
    properties->major = state().model.capability / 10;
    properties->minor = state().model.capability % 10;
    properties->totalGlobalMem = gpu_bytes;
    properties->multiProcessorCount = 4;
    properties->maxThreadsPerMultiProcessor = state().model.resident_threads;
    properties->sharedMemPerBlockOptin = state().model.shared_bytes;
    properties->memoryPoolsSupported = state().has_pools ? 1 : 0;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int gpu) {
  return query(__func__, [&] {
    require_gpu(gpu);
    expect(which == cudaDevAttrMemoryPoolsSupported, "that attribute is not simulated");
    *value = state().has_pools ? 1 : 0;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return on_gpu(__func__, [] { wait_for_gpu(current_gpu); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned /*flags*/) {
  return on_gpu(__func__,
                [&] { *handle = add(state().streams, std::make_shared<stream>(current_gpu)); });
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return on_gpu(__func__, [&] {
    own_stream(handle);
    state().streams.erase(handle);
  });
}

cudaError_t cudaStreamGetDevice(cudaStream_t handle, int* gpu) {
  return on_gpu(__func__, [&] { *gpu = any_stream(handle).gpu; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return on_gpu(__func__, [&] { wait_for({own_stream(handle).end()}); });
}

// The event may be another GPU's: that is how GPUs are ordered.
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t until, unsigned /*flags*/) {
  return on_gpu(__func__, [&] {
    own_stream(handle).push({.after = find(state().events, until, "event").at, .eager = true});
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return on_gpu(__func__, [&] {
    const event fresh{current_gpu, (flags & cudaEventDisableTiming) == 0};
    *handle = add(state().events, std::make_shared<event>(fresh));
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return on_gpu(__func__, [&] {
    own_event(handle);
    state().events.erase(handle);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  return on_gpu(__func__, [&] {
    event& target = own_event(handle);
    stream& queue = own_stream(on);
    if (target.timed) {
      target.seconds = std::make_shared<double>();
      const auto stamp = [seconds = target.seconds] {
        using namespace std::chrono;
        *seconds = duration<double>(steady_clock::now().time_since_epoch()).count();
      };
      queue.push({.work = stamp, .eager = true});
    }
    target.at = queue.end();
    target.queries = 0;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return on_gpu(__func__, [&] {
    event& target = own_event(handle);
    // A loop that polls is a wait too, and has to end.
    if (!target.at.passed() && ++target.queries == 1000) wait_for({target.at});
    if (!target.at.passed()) throw refusal{cudaErrorNotReady};
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return on_gpu(__func__, [&] { wait_for({own_event(handle).at}); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return on_gpu(__func__, [&] {
    *milliseconds = static_cast<float>(1000 * (seconds_of(end) - seconds_of(start)));
  });
}
// NOLINTEND(readability-identifier-naming)
