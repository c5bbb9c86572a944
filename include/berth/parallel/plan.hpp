// The planner: partitions a model's blocks over the devices of a pipeline.
#pragma once

#include <berth/tensor/binding.hpp>

#include <optional>
#include <variant>

namespace berth {

/// What a block, or an end of the model, costs. Sizes are in bytes.
struct part_cost {
  std::size_t weights = 0, gradients = 0, optimizer = 0;
  std::size_t activations = 0;  ///< kept for each micro-batch until its backward pass
  std::size_t scratch = 0;      ///< needed only while this part runs
  double time = 0;              ///< forward and backward, in any unit
  /// The KV cache. A model that also trains uses the same memory for its activations.
  std::size_t cache = 0;
  std::size_t slots = 0;  ///< for offloaded or sharded weights; a device's blocks share them
  /// Offloaded to pinned host memory, and not among the bytes above.
  std::size_t host_weights = 0, host_activations = 0;
  std::size_t gathered =
      0;  ///< the whole of the weights that the ranks shard; not among them either

  /// The cost of both parts on one device, where they run one after the other.
  part_cost& operator+=(const part_cost& other) {
    weights += other.weights;
    gradients += other.gradients;
    optimizer += other.optimizer;
    activations += other.activations;
    scratch = std::max(scratch, other.scratch);
    time += other.time;
    cache += other.cache;
    slots = std::max(slots, other.slots);
    gathered += other.gathered;
    host_weights += other.host_weights;
    host_activations += other.host_activations;
    return *this;
  }

  std::size_t bytes() const {
    return weights + slots + gradients + optimizer + std::max(activations, cache) + scratch;
  }
};

/// All that the planner knows of a model; `decoder_costs` gives one.
struct model_cost {
  part_cost embedding{};  ///< on the first device
  std::vector<part_cost> blocks{};
  part_cost head{};            ///< on the last device
  bool tied = false;           ///< the head is on the first device instead
  part_cost each_device{};     ///< anything else that each device holds
  std::size_t boundary = 0;    ///< the bytes that one stage hands to the next
  std::size_t side_bytes = 0;  ///< a micro-batch's side tensors, on each device for a whole step
  std::size_t micro_batches = 1;
  std::optional<part_cost> tower{};  ///< on the first device, before the embedding
  /// Of a split head, on each device. `head` is then the rest, on the last device, and `tied` says
  /// that the shards are the embedding too.
  std::optional<part_cost> head_shard{};
  /// So many micro-batches should pass a block together. A plan takes fewer if they do not fit.
  std::size_t group = 1;
  double copy_time = 0;  ///< of a byte between the host and a device
  /// The bytes beside `boundary` before each block and after the last, or empty. A stage keeps
  /// those that it receives until backward. A block's `activations` include those that it adds.
  std::vector<std::size_t> passed{};
};

/// A device, and the bytes that a plan may use on it.
struct plan_device {
  std::string name;
  std::size_t limit = std::numeric_limits<std::size_t>::max();
  /// The host memory that all devices together may use, for offloading and as `in_host_memory`.
  std::size_t host_limit = std::numeric_limits<std::size_t>::max();
  bool in_host_memory = false;  ///< it is a CPU
};

/// What the planner aims for.
enum class split_policy : std::uint8_t {
  fastest,    ///< the busiest device has as little work as the limits allow
  balanced,   ///< the fullest device has as few bytes as the limits allow
  sequential  ///< each device is filled to its limit in turn
};

/// A policy, or the number of blocks on each device.
using split_choice = std::variant<split_policy, std::vector<std::int64_t>>;

/// What a plan puts on one device.
struct planned_device : plan_device {
  bool embedding = false, head = false;
  std::int64_t first_block = 0, blocks = 0;
  part_cost cost{};  ///< with the activations of all micro-batches in flight
  bool tower = false;
  bool head_shard = false, embedding_shard = false;  ///< it has only a shard of these

  std::size_t shortfall() const { return cost.bytes() - std::min(cost.bytes(), limit); }
};

/// The result of `plan_split`, which need not fit.
struct split_plan {
  std::vector<planned_device> devices;
  planned_device host{};  ///< the weights and activations that are offloaded
  std::size_t group = 1;  ///< for `offload_options::group`

  /// The device that is furthest above its limit, or the host.
  const planned_device& tightest() const {
    detail::require(!devices.empty(), "split_plan: it has no device; get one from plan_split");
    const auto& worst = *std::ranges::max_element(devices, {}, &planned_device::shortfall);
    return host.shortfall() > worst.shortfall() ? host : worst;
  }
  bool fits() const { return tightest().shortfall() == 0; }

  /// The blocks on each device. Throws `out_of_memory`, with the shortfall, unless they fit.
  std::vector<std::int64_t> blocks() const {
    const planned_device& worst = tightest();
    detail::require<out_of_memory>(fits(), "the model does not fit: ", worst.name, " needs ",
                                   format_bytes(worst.cost.bytes()), ", which is ",
                                   format_bytes(worst.shortfall()), " more than its limit of ",
                                   format_bytes(worst.limit));
    std::vector<std::int64_t> counts;
    counts.reserve(devices.size());
    for (const planned_device& each : devices) counts.push_back(each.blocks);
    return counts;
  }
};

namespace detail {
BERTH_LAZY std::vector<plan_device> plan_devices_of(const std::vector<device*>& places,
                                                    const std::vector<std::size_t>& limits);
}

/// The devices with what each has available now. Tags on one GPU, and CPU devices, get even
/// shares. `limits` has one value for all or one for each, and is capped at the memory that is
/// there.
template <Device... D>
std::vector<plan_device> plan_devices(const std::vector<std::size_t>& limits = {}) {
  return detail::plan_devices_of({&detail::device_for<D>()...}, limits);
}

/// Gives each device a run of consecutive blocks, which may be empty. If a policy finds no split
/// that fits, the result is the one with the least shortfall. Throws if given counts do not add up.
BERTH_LAZY split_plan plan_split(const model_cost& model, const std::vector<plan_device>& devices,
                                 const split_choice& choice = split_policy::fastest);

/// The plan as a table, with a line for each device.
BERTH_LAZY std::string to_string(const split_plan& plan);

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/plan.inl>
#endif
