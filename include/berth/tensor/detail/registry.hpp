// The process's table from tags to devices. A device opens when its tag is first used.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/detail/backend/cpu/device.hpp>
#include <berth/detail/backend/records.hpp>

#include <array>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace berth::detail {

class registry {
 public:
  BERTH_SHARED static registry& instance() {
    static immortal<registry> single;
    return single.value;
  }

  /// Binds the devices of each kind to that kind's tags, from 0 on. Changes nothing if it throws.
  void bind(const std::vector<device_id>& devices) {
    const std::scoped_lock lock(mutex_);
    std::array<std::vector<int>, device_kind_count> chosen;
    for (const device_id id : devices) {
      auto& list = chosen[static_cast<std::size_t>(id.kind)];
      const int ordinal = static_cast<int>(list.size());
      require(ordinal < max_devices, "bind_devices: there are only ", max_devices,
              " tags of a kind");
      list.push_back(index_for_rank(id, ordinal));
      if (const device* open = table(id.kind).open[static_cast<std::size_t>(ordinal)]) {
        require(open->id().index == list.back(), "bind_devices: ", open->name(),
                " is already in use and cannot become ", id,
                "; bind before the first tensor is made");
      }
    }
    for (std::size_t kind = 0; kind < device_kind_count; ++kind) {
      if (!chosen[kind].empty()) tables_[kind].bound = chosen[kind];
      tables_[kind].count_siblings();
    }
  }

  /// The device of a tag, if it has been used.
  device* find(device_kind kind, int ordinal) {
    return table(kind).open[static_cast<std::size_t>(ordinal)];
  }

  /// The device of a tag, which opens now if it has not been used.
  [[gnu::noinline]] device& open(device_kind kind, int ordinal) {
    if (device* known = find(kind, ordinal)) return *known;
    const std::scoped_lock lock(mutex_);
    if (device* known = find(kind, ordinal)) return *known;
    kind_table& home = table(kind);
    const device_id id{kind, index_of_tag(kind, ordinal)};
    device& made = *home.owned.emplace_back(
        backend_of(kind).open({.id = id, .ordinal = ordinal, .siblings = &home.siblings}));
    home.count_siblings();
    home.open[static_cast<std::size_t>(ordinal)] = &made;
    return made;
  }

  /// Enables the CPU back end. Only programs that use a CPU tag call this, so only they link BLAS.
  void enable_cpus() {
    const std::scoped_lock lock(mutex_);
    backend& record = backend_of(device_kind::cpu);
    if (record.open != nullptr) return;
    record.open = [](const device_request& request) -> std::unique_ptr<device> {
      return std::make_unique<cpu_device>(request);
    };
    // Workers must not be inside BLAS while that library shuts down.
    std::atexit([] { instance().drain_cpus(); });
  }

  void drain_cpus() {
    for (const auto& open : table(device_kind::cpu).open) {
      if (device* worker = open) static_cast<cpu_device*>(worker)->drain();
    }
  }

 private:
  struct kind_table {
    std::vector<int> bound;
    std::array<std::atomic<device*>, max_devices> open{};
    std::atomic<int> siblings = 1;
    std::vector<std::unique_ptr<device>> owned;

    void count_siblings() {
      siblings = static_cast<int>(std::max({bound.size(), owned.size(), std::size_t{1}}));
    }
  };

  kind_table& table(device_kind kind) { return tables_[static_cast<std::size_t>(kind)]; }

  int index_of_tag(device_kind kind, int ordinal) {
    const std::vector<int>& bound = table(kind).bound;
    if (ordinal < std::ssize(bound)) return bound[static_cast<std::size_t>(ordinal)];
    // No default once a list is bound: it could pick a GPU that the user has excluded.
    require<device_error>(bound.empty() || backend_of(kind).count == nullptr,
                          tag_name(kind, ordinal), " is not bound: bind_devices was given ",
                          bound.size(), " GPUs");
    return index_for_rank({kind, ordinal}, ordinal);
  }

  /// The device that `named` means to this rank. Throws if it is not there.
  static int index_for_rank(device_id named, int ordinal) {
    const auto count = backend_of(named.kind).count;
    if (count == nullptr) return named.index;
    std::string why;
    const int visible = count(why);
    const launch_info launch = read_launcher();
    const device_id id{named.kind, gpu_index_for(launch, named.index, visible)};
    if (visible > 0) why = text("this process sees ", visible, visible == 1 ? " GPU" : " GPUs");
    if (visible > 0 && launch.size > 1)
      why += text(", and is local rank ", launch.local_rank, " of ", launch.local_size);
    require<device_error>(id.index < visible, tag_name(id.kind, ordinal), " (", id,
                          ") is not there: ", why);
    return id.index;
  }

  std::mutex mutex_;
  std::array<kind_table, device_kind_count> tables_;
};

/// The device that holds `address`, or nothing for host memory.
BERTH_LAZY inline std::optional<device_id> holder_of(const void* address) {
  for (std::size_t each = 0; each < device_kind_count; ++each) {
    const auto kind = static_cast<device_kind>(each);
    const auto ask = backend_of(kind).holder_of;
    if (const auto index = ask != nullptr ? ask(address) : std::nullopt)
      return device_id{kind, *index};
  }
  return std::nullopt;
}

/// Throws unless `place` can use `address` as its own memory.
BERTH_LAZY inline void check_address(const char* operation, device& place, const void* address) {
  const auto holder = holder_of(address);
  if (holder || !place.backend().host_memory) {
    return require(holder == place.id(), operation, ": the pointer is ",
                   holder ? text("on ", *holder) : "in host memory", ", not on ", place.name(),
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
