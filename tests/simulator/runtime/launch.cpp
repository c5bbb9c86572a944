// Checks a launch as a GPU would, and the GPU of every pointer among its arguments.
#include <simulator/runtime/kernels.hpp>
#include <simulator/runtime/machine.hpp>

namespace simulator {
namespace {

/// The dynamic shared memory that a kernel may have on the current GPU.
int& allowed_shared_bytes(const void* kernel) {
  static berth::detail::immortal<std::map<std::pair<int, const void*>, int>> allowed;
  return allowed.value.try_emplace({current_gpu, kernel}, 48 << 10).first->second;
}

void queue(cudaStream_t on, std::function<void()> work, const std::vector<const void*>& words) {
  task next;
  for (const void* word : words) {
    const auto memory = block_at(word);
    if (memory)
      next.touched.push_back(memory_on(memory->gpu == host ? host : current_gpu, word, 0));
  }
  if (state().runs_kernels) next.work = std::move(work);
  own_stream(on).push(std::move(next));
}

}  // namespace

cudaError_t queue_kernel(const cudaLaunchConfig_t& config, const void* kernel,
                         std::function<void()> thread, const std::vector<const void*>& words) {
  return on_gpu("cudaLaunchKernelEx", [&] {
    grid_shape shape{config.gridDim.x, config.blockDim.x, 1, config.dynamicSmemBytes};
    for (unsigned i = 0; i < config.numAttrs; ++i) {
      expect(config.attrs[i].id == cudaLaunchAttributeClusterDimension,
             "that attribute is not simulated");
      expect(state().model.capability >= 90 &&
                 berth::detail::environment_number("BERTH_CUDA_CAPABILITY", 90) >= 90,
             "this GPU has no clusters");
      shape.cluster = config.attrs[i].val.clusterDim.x;
    }
    expect(config.gridDim.y * config.gridDim.z * config.blockDim.y * config.blockDim.z == 1,
           "only one-dimensional launches are simulated");
    expect(shape.blocks >= 1 && shape.threads >= 1 && shape.threads <= 1024, "no GPU runs ",
           shape.blocks, " blocks of ", shape.threads, " threads");
    expect(shape.cluster >= 1 && shape.cluster <= 8 && shape.blocks % shape.cluster == 0,
           "no GPU runs ", shape.blocks, " blocks in clusters of ", shape.cluster);
    expect(shape.shared_bytes <= static_cast<std::size_t>(allowed_shared_bytes(kernel)),
           "the kernel has not asked this GPU for ", shape.shared_bytes, " shared bytes");
    queue(config.stream, [shape, thread = std::move(thread)] { run_grid(shape, thread); }, words);
  });
}

cudaError_t queue_host_loop(const char* call, cudaStream_t on, std::function<void()> work,
                            const std::vector<const void*>& words) {
  return on_gpu(call, [&] { queue(on, std::move(work), words); });
}

}  // namespace simulator

using namespace simulator;

// NOLINTBEGIN(readability-identifier-naming)
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  return on_gpu(__func__, [&] {
    *attributes = {};
    attributes->ptxVersion = attributes->binaryVersion = state().model.capability;
    // Without code for sm_90a, a kernel that needs it is empty.
    attributes->numRegs = state().model.has_wgmma ? registers_a_thread : 32;
    attributes->maxDynamicSharedSizeBytes = allowed_shared_bytes(kernel);
  });
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute which, int value) {
  return on_gpu(__func__, [&] {
    expect(which == cudaFuncAttributeMaxDynamicSharedMemorySize, "that attribute is not simulated");
    expect(static_cast<std::size_t>(value) <= state().model.shared_bytes, "this GPU does not have ",
           value, " shared bytes");
    allowed_shared_bytes(kernel) = value;
  });
}
// NOLINTEND(readability-identifier-naming)
