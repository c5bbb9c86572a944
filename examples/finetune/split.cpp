#include "split.hpp"

#include <berth/parallel/communicator.hpp>
#include <berth/tensor/host.hpp>

#include "advice.hpp"
#include "split_flags.hpp"

namespace finetune {
namespace {

using namespace berth;

/// Gradients are reduced device by device, so all ranks plan with the least that any of them has.
template <class First>
std::vector<plan_device> agreed(std::vector<plan_device> devices) {
  const communicator<First> ranks;
  if (ranks.size() == 1) return devices;
  std::vector<std::int64_t> limits(most_devices, -1);
  for (std::size_t d = 0; d < devices.size(); ++d)
    limits[d] = static_cast<std::int64_t>(devices[d].limit);
  limits.insert(limits.end(), {std::ssize(devices), -std::ssize(devices)});
  limits =
      to_vector(ranks.all_reduce(from_vector<std::int64_t, First>(limits), collective_op::min));
  if (limits[most_devices] != -limits[most_devices + 1]) {
    throw usage_error("the ranks have from " + std::to_string(limits[most_devices]) + " to " +
                      std::to_string(-limits[most_devices + 1]) +
                      " devices; give each the same number with --devices");
  }
  for (std::size_t d = 0; d < devices.size(); ++d)
    devices[d].limit = static_cast<std::size_t>(limits[d]);
  return devices;
}

}  // namespace

template <class First>
void choose_split(job& work, dtype type, device_lister list,
                  const std::vector<void (*)(std::size_t)>& set_limits) {
  const auto limits = parse_limits(work.asked.max_memory, set_limits.size());
  const auto choice =
      parse_split(work.asked.split, set_limits.size(), work.weights.config().blocks);
  const auto unlimited = agreed<First>(list({}));
  const scenario now{
      work.weights, work.model,        type, First::kind, agreed<First>(list(limits)),
      choice,       work.micro_batches};
  const split_plan plan = plan_for(work, now);
  work.out() << "the plan, in " << to_string(type) << ":\n" << to_string(plan) << std::flush;
  try {
    work.model.blocks = plan.blocks();
  } catch (const out_of_memory& error) {
    throw out_of_memory(error.what() + ("; " + advice(work, now, unlimited)));
  }
  for (std::size_t d = 0; d < set_limits.size() && !limits.empty(); ++d)
    set_limits[d](now.devices[d].limit);
}

template void choose_split<cpu<0>>(job&, dtype, device_lister,
                                   const std::vector<void (*)(std::size_t)>&);
template void choose_split<gpu<0>>(job&, dtype, device_lister,
                                   const std::vector<void (*)(std::size_t)>&);

}  // namespace finetune
