// Data parallelism (DDP): a bucketed all-reduce of gradients that overlaps the backward pass.
#pragma once

#include <berth/nn/parameters.hpp>
#include <berth/parallel/communicator.hpp>

#include <tuple>
#include <unordered_map>

namespace berth {

/// Sums the gradients of `parameters`, which may be on several devices, over all ranks. They are
/// reduced in place, in buckets that are sent in one order on every rank: from the end of the list
/// to its start. So a list in the model's order overlaps best. With a single rank it does nothing.
/// It leaves out the shards of `shard_weights`, whose gradients are sums already.
class gradient_reducer {
 public:
  static constexpr std::size_t default_bucket_bytes = std::size_t{16} << 20;

  /// Connects the parameters' devices that have no communicator yet, and then waits for the ranks.
  BERTH_LAZY explicit gradient_reducer(const parameter_list& parameters,
                                       const rank_options& options = {},
                                       std::size_t bucket_bytes = default_bucket_bytes);

  /// The same over given communicators, such as adopted ones: one for each device in the list.
  template <Device... D>
  gradient_reducer(const parameter_list& parameters, const std::tuple<communicator<D>...>& over,
                   std::size_t bucket_bytes = default_bucket_bytes) {
    const std::vector<detail::rank_group> groups{
        detail::access::of(std::get<communicator<D>>(over))...};
    if (groups.at(0).size() > 1) fill_buckets(parameters, groups, bucket_bytes);
  }

  gradient_reducer(gradient_reducer&&) = default;
  gradient_reducer& operator=(gradient_reducer&&) = delete;
  ~gradient_reducer() { mark_reducing(false); }

  /// Runs `backward_pass`, and starts each bucket as soon as its gradients are complete. A gradient
  /// is complete when this pass has added to it and no graph that uses its parameter is left, so
  /// every forward pass of the step must have run. Throws if a gradient arrives after that.
  BERTH_LAZY void overlap(const std::function<void()>& backward_pass);

  /// Starts the remaining buckets, with zeros for what has no gradient. From here on the gradients
  /// are the sums. Every rank calls it once a step, with or without `overlap`. Does not wait.
  BERTH_LAZY void finish();

  std::size_t buckets() const { return buckets_.size(); }

  /// How many buckets have been sent since the last `finish`.
  std::size_t buckets_started() const { return sent_; }

 private:
  friend struct detail::access;

  /// With `scatters`, a rank gets the sum only in its own slice of a gradient, as ZeRO-1 needs it.
  /// That is not for a parameter that is sharded over devices.
  gradient_reducer(bool scatters, const parameter_list& parameters) : scatters_(scatters) {
    connect(parameters, {}, default_bucket_bytes);
  }

  struct member {
    std::string name;
    std::shared_ptr<detail::node> leaf;
    detail::array in_flight{};  ///< moved out of the leaf, to detect a late gradient
  };
  struct bucket {
    detail::rank_group group;
    detail::collective_kind kind;
    std::vector<member> members{};
    std::size_t bytes = 0, complete = 0;
  };
  struct leaf_state {
    std::size_t bucket = 0;
    bool complete = false;
  };

  BERTH_LAZY void connect(const parameter_list& parameters, const rank_options& options,
                          std::size_t bucket_bytes);

  BERTH_LAZY void fill_buckets(const parameter_list& parameters,
                               const std::vector<detail::rank_group>& groups,
                               std::size_t bucket_bytes);

  BERTH_LAZY void send_next();

  BERTH_LAZY void refuse_late_gradients() const;

  void mark_reducing(bool on) const {
    for (const bucket& each : buckets_) each.group.link->reducing = on;
  }

  bool scatters_ = false;
  std::vector<bucket> buckets_;
  std::unordered_map<const detail::node*, leaf_state> waiting_;
  std::size_t sent_ = 0;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/gradient_reducer.inl>
#endif
