// The runtime's calls for memory and copies.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <simulator/runtime/machine.hpp>

namespace simulator {
namespace {

constexpr std::size_t margin = 256;
constexpr char unset = '\xFF';  // NaN in every floating-point type

pool& own_pool(cudaMemPool_t handle) { return find_own(state().pools, handle, "pool"); }
void expect_pools() { expect(state().has_pools, "the GPU has no memory pools"); }
std::size_t& used_bytes(int gpu) { return state().used_bytes[static_cast<std::size_t>(gpu)]; }

std::shared_ptr<block> allocate(int gpu, std::size_t bytes) {
  count_allocation();
  if (gpu != host && bytes > gpu_bytes - used_bytes(gpu)) throw refusal{cudaErrorMemoryAllocation};
  auto memory = std::make_shared<block>(gpu, bytes);
  if (gpu != host) {
    std::size_t& peak = state().peak_bytes[static_cast<std::size_t>(gpu)];
    peak = std::max(peak, used_bytes(gpu) += bytes);
  }
  return state().memory[memory->data] = memory;
}

void begin_use(block& memory) {
  std::memset(memory.data, state().runs_kernels ? unset : 0, memory.bytes);
  memory.usable = true;
}

std::shared_ptr<block> take_back(int gpu, void* address) {
  auto memory = memory_on(gpu, address, 0);
  expect(memory->data == address, "the pointer is not the start of an allocation");
  memory->returned = true;
  if (gpu != host) used_bytes(gpu) -= memory->bytes;
  return memory;
}

void end_use(block& memory) {
  if (!memory.usable) report("nothing orders it after the allocation");
  if (!memory.margins_intact())
    report(text("something wrote outside this block of ", memory.bytes, " bytes"));
  memory.usable = false;
  state().memory.erase(memory.data);
}

void free_now(int gpu, void* address) {
  if (address == nullptr) return;
  wait_for_gpu(current_gpu);
  end_use(*take_back(gpu, address));
}

void queue_copy(stream& queue, void* to, const void* from, std::size_t bytes, blocks touched) {
  queue.push({.work = [=] { std::memcpy(to, from, bytes); }, .touched = std::move(touched)});
}

void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, stream& queue) {
  if (bytes == 0) return;
  expect(kind != cudaMemcpyDefault && kind != cudaMemcpyHostToHost, "that kind is not simulated");
  const auto side = [&](const void* address, bool on_host) -> std::shared_ptr<block> {
    if (on_host && !block_at(address)) return nullptr;
    return memory_on(on_host ? host : current_gpu, address, bytes);
  };
  const auto target = side(to, kind == cudaMemcpyDeviceToHost);
  const auto source = side(from, kind == cudaMemcpyHostToDevice);
  if (target && source) return queue_copy(queue, to, from, bytes, {target, source});
  // Pageable memory is read or written before the call returns, which may wait for the stream.
  queue_copy(queue, to, from, bytes, {target ? target : source});
  wait_for({queue.end()});
}

}  // namespace

block::block(int owner, std::size_t size) : gpu(owner), bytes(size) {
  void* start = nullptr;
  if (posix_memalign(&start, margin, bytes + 2 * margin) != 0)
    throw refusal{cudaErrorMemoryAllocation};
  data = static_cast<char*>(start) + margin;
  // A read just beyond the block finds NaN.
  for (char* edge : {data - margin, data + bytes}) std::memset(edge, unset, margin);
}

block::~block() { std::free(data - margin); }

bool block::margins_intact() const {
  const auto intact = [](const char* edge) {
    return std::all_of(edge, edge + margin, [](char byte) { return byte == unset; });
  };
  return intact(data - margin) && intact(data + bytes);
}

std::shared_ptr<block> block_at(const void* address) {
  auto next = state().memory.upper_bound(address);
  if (next == state().memory.begin()) return nullptr;
  const auto& memory = (--next)->second;
  return std::less<const void*>{}(address, memory->data + memory->bytes) ? memory : nullptr;
}

std::shared_ptr<block> memory_on(int gpu, const void* address, std::size_t bytes) {
  auto memory = block_at(address);
  expect(memory != nullptr, "the pointer is not CUDA's memory");
  const auto name = [](int place) { return place == host ? "the host" : text("GPU ", place); };
  if (memory->gpu != gpu)
    expect(false, "the pointer belongs to ", name(memory->gpu), ", not to ", name(gpu));
  expect(!memory->returned, "the memory has been freed");
  const auto offset = static_cast<std::size_t>(static_cast<const char*>(address) - memory->data);
  expect(bytes <= memory->bytes - offset, bytes, " bytes at ", offset, " overrun a block of ",
         memory->bytes);
  return memory;
}

}  // namespace simulator

using namespace simulator;

// NOLINTBEGIN(readability-identifier-naming)
cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  return on_gpu(__func__, [&] {
    const auto memory = allocate(current_gpu, bytes);
    begin_use(*memory);
    *address = memory->data;
  });
}

cudaError_t cudaFree(void* address) {
  return on_gpu(__func__, [&] { free_now(current_gpu, address); });
}

cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  return on_gpu(__func__, [&] {
    const auto memory = allocate(host, bytes);
    begin_use(*memory);
    *address = memory->data;
  });
}

cudaError_t cudaFreeHost(void* address) {
  return on_gpu(__func__, [&] { free_now(host, address); });
}

cudaError_t cudaMemGetInfo(std::size_t* unclaimed, std::size_t* total) {
  return on_gpu(__func__, [&] {
    *total = gpu_bytes;
    *unclaimed = gpu_bytes - used_bytes(current_gpu);
  });
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* handle, const cudaMemPoolProps* properties) {
  return on_gpu(__func__, [&] {
    expect_pools();
    expect_current("pool", properties->location.id);
    *handle = add(state().pools, std::make_shared<pool>(pool{current_gpu}));
  });
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t handle) {
  return on_gpu(__func__, [&] {
    own_pool(handle);
    state().pools.erase(handle);
  });
}

// A simulated pool keeps no free memory, so it has nothing to set, trim or count.
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, cudaMemPoolAttr, void*) {
  return on_gpu(__func__, [&] { own_pool(handle); });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t handle, std::size_t) {
  return on_gpu(__func__, [&] { own_pool(handle); });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t handle, cudaMemPoolAttr, void* value) {
  return on_gpu(__func__, [&] {
    own_pool(handle);
    *static_cast<std::uint64_t*>(value) = 0;
  });
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t handle, const cudaMemAccessDesc* users,
                                 std::size_t count) {
  return on_gpu(__func__, [&] {
    pool& target = own_pool(handle);
    for (std::size_t i = 0; i < count; ++i)
      target.opened_to_peers = target.opened_to_peers || users[i].location.id != target.gpu;
  });
}

cudaError_t cudaMallocFromPoolAsync(void** address, std::size_t bytes, cudaMemPool_t from,
                                    cudaStream_t on) {
  return on_gpu(__func__, [&] {
    own_pool(from);
    stream& queue = own_stream(on);
    const auto memory = allocate(current_gpu, bytes);
    memory->source = state().pools.at(from);
    queue.push({.work = [memory] { begin_use(*memory); }});
    *address = memory->data;
  });
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t on) {
  return on_gpu(__func__, [&] {
    expect_pools();
    stream& queue = own_stream(on);
    queue.push(
        {.work = [memory = take_back(current_gpu, address)] { end_use(*memory); }, .eager = true});
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t on) {
  return on_gpu(__func__, [&] {
    own_stream(on).push({.work = [=] { std::memset(to, value, bytes); },
                         .touched = {memory_on(current_gpu, to, bytes)}});
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t on) {
  return on_gpu(__func__, [&] { copy(to, from, bytes, kind, own_stream(on)); });
}

cudaError_t cudaDeviceCanAccessPeer(int* possible, int gpu, int peer) {
  return query(__func__, [&] {
    *possible = gpu != peer && !state().missing_links.contains({gpu, peer}) ? 1 : 0;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  return on_gpu(__func__, [&] {
    require_gpu(peer);
    expect(peer != current_gpu && !state().missing_links.contains({current_gpu, peer}), "GPU ",
           current_gpu, " has no link to GPU ", peer);
    state().contexts.insert(peer);
    if (!state().peers.emplace(current_gpu, peer).second)
      throw refusal{cudaErrorPeerAccessAlreadyEnabled};
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_gpu, const void* from, int from_gpu,
                                std::size_t bytes, cudaStream_t on) {
  return on_gpu(__func__, [&] {
    stream& queue = own_stream(on);
    const auto target = memory_on(to_gpu, to, bytes);
    const auto source = memory_on(from_gpu, from, bytes);
    // The real driver would go through the host without a word, at a fraction of the speed.
    expect(state().peers.contains({to_gpu, from_gpu}), "GPU ", to_gpu,
           " has not been given access to GPU ", from_gpu);
    ++state().peer_copies;
    // NVIDIA's bug 6098762: after cudaMemPoolSetAccess, a copy into the pool may succeed and leave
    // zeros. Here the first two arrive, so that a test of the link does not show it.
    pool* home = target->source.get();
    if (home != nullptr && home->opened_to_peers && ++home->peer_copies_since % 3 == 0)
      queue.push({.work = [=] { std::memset(to, 0, bytes); }, .touched = {target, source}});
    else
      queue_copy(queue, to, from, bytes, {target, source});
    if (state().corrupt_links.contains({from_gpu, to_gpu}))
      queue.push({.work = [=] { static_cast<char*>(to)[bytes / 2] ^= 0x40; }, .touched = {target}});
  });
}
// NOLINTEND(readability-identifier-naming)
