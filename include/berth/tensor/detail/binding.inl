// Parsing device lists, and opening devices through the registry.
#pragma once

#include <berth/tensor/binding.hpp>
#include <berth/tensor/detail/registry.hpp>

namespace berth {

BERTH_OUT_OF_LINE int gpu_count() {
  std::string why;
  return detail::backend_of(device_kind::gpu).count(why);
}

BERTH_OUT_OF_LINE std::vector<device_id> parse_devices(std::string_view list) {
  std::vector<device_id> devices;
  if (detail::trimmed(list) != "auto") {
    for (const auto name : detail::comma_separated(list))
      devices.push_back(detail::parse_device(name));
    return devices;
  }
  const int visible = gpu_count();
  const launch_info launch = read_launcher();
  const int share = detail::gpus_per_rank(launch, visible);
  for (int index = 0; index < std::min(share, 8); ++index)
    devices.push_back({device_kind::gpu, index});
  if (devices.empty()) devices.push_back({device_kind::cpu, 0});
  return devices;
}

BERTH_OUT_OF_LINE void bind_devices(std::string_view list) {
  detail::registry::instance().bind(parse_devices(list));
}

namespace detail {

BERTH_OUT_OF_LINE device& cpu_numbered(int ordinal) {
  registry& all = registry::instance();
  if (device* known = all.find(device_kind::cpu, ordinal)) return *known;
  all.enable_cpus();
  return all.open(device_kind::cpu, ordinal);
}

BERTH_OUT_OF_LINE device& gpu_numbered(int ordinal) {
  return registry::instance().open(device_kind::gpu, ordinal);
}

BERTH_OUT_OF_LINE std::vector<device_id> bind_one_kind(std::string_view list, std::size_t most) {
  auto devices = parse_devices(list);
  require(devices.size() <= most, "devices: '", list, "' has ", devices.size(),
          " devices; at most ", most, " are taken");
  for (const device_id id : devices) {
    require(id.kind == devices[0].kind, "devices: '", list, "' mixes CPUs and GPUs; list one kind");
  }
  registry::instance().bind(devices);
  return devices;
}

BERTH_OUT_OF_LINE void set_cpu_threads(device& place, int threads) {
  static_cast<cpu_device&>(place).set_threads(threads);
}

BERTH_OUT_OF_LINE void enqueue_on_cpu(device& place, std::function<void()> work) {
  auto checked = [work = std::move(work), check = place.open_check()] {
    try {
      work();
    } catch (...) {
      check->fail_with(std::current_exception());
    }
  };
  static_cast<cpu_device&>(place).enqueue(stream_kind::compute, std::move(checked));
  lineage::current().launched();
}

}  // namespace detail

}  // namespace berth
