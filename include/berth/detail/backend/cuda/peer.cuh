// Peer-to-peer copies. On some machines (PCIe with ACS or an IOMMU, some drivers) direct copies
// report success and deliver wrong data, so a link is tested before it is trusted.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/detail/backend/cuda/pool.cuh>
#include <berth/detail/math/random.hpp>

#include <cstdio>
#include <set>
#include <vector>

namespace berth::detail {

struct link_end {
  const cuda_gpu* gpu;
  cuda_pool* pool;
};

/// Copies from one GPU to another: directly, or else through pinned host buffers.
class peer_link {
 public:
  /// Waits for the test, but not for the devices' queued work.
  peer_link(link_end from, link_end to) : from_(from), to_(to) {
    if (environment_number("BERTH_PEER_COPIES", 1) != 0 && connect(from, to) && connect(to, from)) {
      if (pattern_arrives()) return;
      warn();
    }
    outgoing_ = make_stream(*from.gpu);
    for (int i = 0; i < 2; ++i)
      relays_.push_back({make_pinned(*to.gpu, relay_bytes), marker(*from.gpu), marker(*to.gpu)});
  }

  /// Copies in the order of `stream`, which is on the receiving GPU. The host does not wait.
  void copy(stream_ref stream, void* to, const void* from, std::size_t bytes) {
    if (relays_.empty())
      return to_.gpu->check("cudaMemcpyPeerAsync", direct(stream, to, from, bytes));
    const std::scoped_lock lock(mutex_);
    const stream_ref outgoing{from_.gpu, outgoing_.get()};
    order_streams(stream, outgoing);
    for (std::size_t offset = 0; offset < bytes; offset += relay_bytes) {
      const std::size_t size = std::min(relay_bytes, bytes - offset);
      relay& next = relays_[offset / relay_bytes % relays_.size()];
      next.emptied.hold(outgoing);
      outgoing.copy(next.memory.get(), static_cast<const char*>(from) + offset, size,
                    cudaMemcpyDeviceToHost);
      next.filled.place(outgoing);
      next.filled.hold(stream);
      stream.copy(static_cast<char*>(to) + offset, next.memory.get(), size, cudaMemcpyHostToDevice);
      next.emptied.place(stream);
    }
  }

 private:
  static constexpr std::size_t relay_bytes = std::size_t{4} << 20;
  static constexpr std::size_t pattern_bytes = std::size_t{1} << 20;

  /// A bounce buffer. One GPU fills it while the other drains the previous one.
  struct relay {
    pinned_memory memory;
    marker filled, emptied;
  };

  /// A buffer for the test pattern on one GPU, and an idle stream.
  struct probe {
    explicit probe(link_end end)
        : idle(make_stream(*end.gpu)),
          stream{end.gpu, idle.get()},
          buffer(*end.pool, pattern_bytes, stream, "the test of peer copies") {}

    owned_stream idle;
    stream_ref stream;
    pool_scratch buffer;
  };

  /// Lets `user` copy to and from `owner`. That needs no access to its pool; see pool.cuh.
  static bool connect(link_end user, link_end owner) {
    int possible = 0;
    user.gpu->call("cudaDeviceCanAccessPeer", [&] {
      return cudaDeviceCanAccessPeer(&possible, user.gpu->index(), owner.gpu->index());
    });
    if (possible == 0) return false;
    const cudaError_t status =
        user.gpu->attempt([&] { return cudaDeviceEnablePeerAccess(owner.gpu->index(), 0); });
    return status == cudaSuccess || status == cudaErrorPeerAccessAlreadyEnabled;
  }

  cudaError_t direct(stream_ref stream, void* to, const void* from, std::size_t bytes) const {
    return to_.gpu->attempt([&] {
      return cudaMemcpyPeerAsync(to, to_.gpu->index(), from, from_.gpu->index(), bytes,
                                 stream.handle);
    });
  }

  bool pattern_arrives() const {
    std::vector<u64> sent(pattern_bytes / sizeof(u64));
    std::vector<u64> received(sent.size());
    for (std::size_t i = 0; i < sent.size(); ++i) sent[i] = random_bits(0, i);
    const probe source(from_);
    const probe target(to_);
    source.stream.copy(source.buffer.data(), sent.data(), pattern_bytes, cudaMemcpyHostToDevice);
    source.stream.synchronize();
    // Zeros first, as the memory may still hold the pattern of another link's test.
    target.stream.copy(target.buffer.data(), received.data(), pattern_bytes,
                       cudaMemcpyHostToDevice);
    if (direct(target.stream, target.buffer.data(), source.buffer.data(), pattern_bytes) !=
        cudaSuccess)
      return false;
    target.stream.copy(received.data(), target.buffer.data(), pattern_bytes,
                       cudaMemcpyDeviceToHost);
    target.stream.synchronize();
    return received == sent;
  }

  /// Warns once per pair of GPUs.
  BERTH_SHARED void warn() const {
    static std::mutex mutex;
    static std::set<std::pair<int, int>> warned;
    const int from = from_.gpu->index();
    const int to = to_.gpu->index();
    const std::scoped_lock lock(mutex);
    if (!warned.emplace(std::min(from, to), std::max(from, to)).second) return;
    std::fprintf(stderr,
                 "berth: a direct copy from cuda:%d to cuda:%d did not arrive intact, so copies go "
                 "through host memory, which is slower; check PCIe ACS and the IOMMU\n",
                 from, to);
  }

  link_end from_, to_;
  std::mutex mutex_;
  owned_stream outgoing_;
  std::vector<relay> relays_;  ///< none if copies are direct
};

}  // namespace berth::detail
