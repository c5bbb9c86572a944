// The process's table from tags to devices. A device opens when its tag is first used.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/detail/backend/cpu/device.hpp>
#include <berth/detail/backend/gpu.hpp>

#include <array>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace berth::detail {

/// The number of cards that this process can see. If it is 0, `why` tells the reason.
inline int visible_cards(std::string& why) {
  if (cuda_backend().count != nullptr) return cuda_backend().count(why);
  why =
      "this program was built without CUDA (link berth::cuda, or include <berth/cuda.cuh> in one "
      ".cu file)";
  return 0;
}

class registry {
 public:
  BERTH_SHARED static registry& instance() {
    static immortal<registry> single;
    return single.value;
  }

  /// The devices of each kind go to that kind's tags, from 0 on. Changes nothing if it throws.
  void bind(const std::vector<device_id>& devices) {
    const std::scoped_lock lock(mutex_);
    std::array<std::vector<int>, 2> chosen;
    for (const device_id id : devices) {
      auto& list = chosen[static_cast<std::size_t>(id.kind)];
      const int ordinal = static_cast<int>(list.size());
      require(ordinal < max_devices, "bind_devices: there are only ", max_devices,
              " tags of a kind");
      list.push_back(id.kind == device_kind::gpu ? card(id.index, ordinal) : id.index);
      if (const device* open = table(id.kind).open[static_cast<std::size_t>(ordinal)]) {
        require(open->id().index == list.back(), "bind_devices: ", open->name(),
                " is already in use and cannot become ", id,
                "; bind before the first tensor is made");
      }
    }
    for (std::size_t kind = 0; kind < 2; ++kind) {
      if (!chosen[kind].empty()) tables_[kind].bound = chosen[kind];
    }
    count_sharers();
  }

  /// The device of a tag, if it has been used.
  device* find(device_kind kind, int ordinal) {
    return table(kind).open[static_cast<std::size_t>(ordinal)];
  }

  [[gnu::noinline]] device& cpu(int ordinal) {
    if (device* open = find(device_kind::cpu, ordinal)) return *open;
    const std::scoped_lock lock(mutex_);
    if (device* open = find(device_kind::cpu, ordinal)) return *open;
    const device_id id{device_kind::cpu, bound_index(device_kind::cpu, ordinal).value_or(ordinal)};
    auto made = std::make_unique<cpu_device>(id, ordinal, cpu_sharers_);
    // Workers must not be inside BLAS while that library shuts down.
    if (table(device_kind::cpu).owned.empty()) std::atexit([] { instance().drain_cpus(); });
    return keep(std::move(made), ordinal);
  }

  [[gnu::noinline]] device& gpu(int ordinal) {
    if (device* open = find(device_kind::gpu, ordinal)) return *open;
    const std::scoped_lock lock(mutex_);
    if (device* open = find(device_kind::gpu, ordinal)) return *open;
    const auto bound = bound_index(device_kind::gpu, ordinal);
    // A default beside a chosen list could be a card that the program has been told to keep off.
    require<device_error>(
        bound || table(device_kind::gpu).bound.empty(), tag_name(device_kind::gpu, ordinal),
        " is not bound: bind_devices was given ", table(device_kind::gpu).bound.size(), " GPUs");
    const int chosen = bound ? *bound : card(ordinal, ordinal);
    return keep(cuda_backend().open(chosen, ordinal), ordinal);
  }

 private:
  struct kind_table {
    std::vector<int> bound;
    std::array<std::atomic<device*>, max_devices> open{};
    std::vector<std::unique_ptr<device>> owned;
  };

  kind_table& table(device_kind kind) { return tables_[static_cast<std::size_t>(kind)]; }

  std::optional<int> bound_index(device_kind kind, int ordinal) {
    const auto at = static_cast<std::size_t>(ordinal);
    return at < table(kind).bound.size() ? std::optional(table(kind).bound[at]) : std::nullopt;
  }

  /// The card that `cuda:index` means to this rank. Throws if it is not there.
  static int card(int index, int ordinal) {
    std::string why;
    const int visible = visible_cards(why);
    const launch_info launch = read_launcher();
    const device_id id{device_kind::gpu, card_for(launch, index, visible)};
    if (visible > 0) why = text("this process sees ", visible, visible == 1 ? " card" : " cards");
    if (visible > 0 && launch.size > 1)
      why += text(", and is local rank ", launch.local_rank, " of ", launch.local_size);
    require<device_error>(id.index < visible, tag_name(id.kind, ordinal), " (", id,
                          ") is not there: ", why);
    return id.index;
  }

  device& keep(std::unique_ptr<device> made, int ordinal) {
    kind_table& home = table(made->id().kind);
    device& kept = *home.owned.emplace_back(std::move(made));
    count_sharers();
    home.open[static_cast<std::size_t>(ordinal)] = &kept;
    return kept;
  }

  void count_sharers() {
    const kind_table& cpus = table(device_kind::cpu);
    cpu_sharers_ =
        static_cast<int>(std::max({cpus.bound.size(), cpus.owned.size(), std::size_t{1}}));
  }

  void drain_cpus() {
    for (const auto& open : table(device_kind::cpu).open) {
      if (device* worker = open) static_cast<cpu_device*>(worker)->drain();
    }
  }

  std::mutex mutex_;
  std::array<kind_table, 2> tables_;
  std::atomic<int> cpu_sharers_ = 1;
};

/// Throws unless `place` can use `address` as its own memory.
inline void check_address(const char* operation, device& place, const void* address) {
  const auto card =
      cuda_backend().card_of != nullptr ? cuda_backend().card_of(address) : std::nullopt;
  if (!place.is_cpu() || card) {
    const device_id real{device_kind::gpu, card.value_or(-1)};
    return require(real == place.id(), operation, ": the pointer is ",
                   card ? text("on ", real) : "in host memory", ", not on ", place.name(),
                   "; wrap it where it is and call transfer");
  }
  for (int ordinal = 0; ordinal < max_devices; ++ordinal) {
    const device* other = registry::instance().find(device_kind::cpu, ordinal);
    if (other == nullptr || other == &place) continue;
    require(!static_cast<const cpu_device*>(other)->owns(address), operation,
            ": the pointer is on ", other->name(), ", not on ", place.name(),
            "; wrap it where it is and call transfer");
  }
}

}  // namespace berth::detail
