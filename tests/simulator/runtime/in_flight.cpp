// Shared memory as Hopper's asynchronous instructions see it, and the conflicts among them.
#include <algorithm>
#include <optional>
#include <simulator/runtime/in_flight.hpp>

namespace simulator {
namespace {

/// Empty for most kernels, which use none of these instructions.
std::optional<cluster_state>& running() {
  static berth::detail::immortal<std::optional<cluster_state>> cluster;
  return cluster.value;
}

bool left_behind(const char* what) {
  report(text("a block ends while ", what));
  return false;
}

}  // namespace

cluster_state& in_flight() {
  if (running()) return *running();
  insist(state().model.has_wgmma, "uses an instruction that needs code for sm_90a");
  return running().emplace();
}

void forget_in_flight() { running().reset(); }

shared_range own_range(u32 address, std::size_t bytes) {
  insist(
      address >= first_shared_address && address - first_shared_address + bytes <= shared_bytes(),
      "names ", bytes, " bytes at ", address, ", outside its dynamic shared memory");
  return {this_thread().rank, address, address + static_cast<u32>(bytes)};
}

void check_conflicts(const shared_range& range, bool writes, const char* operation) {
  for (const box_load& load : in_flight().loads) {
    insist(!load.shared.overlaps(range), "starts ", operation,
           " in shared memory that a load is still writing");
  }
  if (!writes) return;
  for (const auto& [where, group] : in_flight().warpgroups) {
    for (std::size_t i = group.finished_wgmmas; i < group.products.size(); ++i) {
      for (const shared_range& operand : group.products[i].operands) {
        insist(!operand.overlaps(range), "starts ", operation,
               " in shared memory that a product is still reading");
      }
    }
  }
  for (const auto& [thread, queue] : in_flight().stores) {
    for (auto store = queue.stores.rbegin(); store != queue.stores.rend() && !store->has_read;
         ++store) {
      insist(!store->shared.overlaps(range), "starts ", operation,
             " in shared memory that a store is still reading");
    }
  }
}

bool land_awaited_load() {
  if (!running()) return false;
  auto& loads = running()->loads;
  const auto awaited = std::ranges::find_if(
      loads, [](const box_load& load) { return !load.barrier->waiting.empty(); });
  if (awaited == loads.end()) return false;
  land(*awaited);
  loads.erase(awaited);
  return true;
}

bool finish_in_flight() {
  if (!running()) return true;
  if (!running()->loads.empty()) return left_behind("a load is still writing its shared memory");
  for (const auto& [where, group] : running()->warpgroups) {
    if (group.finished_wgmmas < group.products.size())
      return left_behind("a product is still reading its shared memory");
  }
  for (const auto& [thread, queue] : running()->stores) {
    for (const box_store& store : queue.stores) {
      if (!store.has_read) return left_behind("a store is still reading its shared memory");
      write_box(store);
    }
  }
  return true;
}

}  // namespace simulator

namespace berth::detail::hopper {

using namespace simulator;

void* swizzled_shared() { return shared_memory_of(this_thread().rank); }

u32 shared_address(const void* shared) {
  const auto offset = reinterpret_cast<std::uintptr_t>(shared) -
                      reinterpret_cast<std::uintptr_t>(swizzled_shared());
  insist(offset < shared_bytes(), "names memory outside its dynamic shared memory");
  return first_shared_address + static_cast<u32>(offset);
}

}  // namespace berth::detail::hopper
