// Gradient bucketing, and the all-reduce of each bucket once its gradients are complete.
#pragma once

#include <berth/parallel/detail/rank_shards.hpp>
#include <berth/parallel/gradient_reducer.hpp>

namespace berth {

BERTH_OUT_OF_LINE gradient_reducer::gradient_reducer(const parameter_list& parameters,
                                                     const rank_options& options,
                                                     std::size_t bucket_bytes) {
  connect(parameters, options, bucket_bytes);
}

BERTH_OUT_OF_LINE void gradient_reducer::connect(const parameter_list& parameters,
                                                 const rank_options& options,
                                                 std::size_t bucket_bytes) {
  std::vector<detail::rank_group> groups;
  for (const parameter& each : parameters) {
    detail::device& place = detail::access::of(each).value.place();
    groups.push_back({detail::connection_of(place, options), options.deadline});
  }
  if (!groups.empty() && groups[0].size() > 1) fill_buckets(parameters, groups, bucket_bytes);
}

BERTH_OUT_OF_LINE void gradient_reducer::overlap(const std::function<void()>& backward_pass) {
  if (buckets_.empty()) return backward_pass();
  mark_reducing(true);
  const detail::grad_ready_hook listener([this](const detail::node& leaf) {
    const auto found = waiting_.find(&leaf);
    if (found == waiting_.end() || std::exchange(found->second.complete, true)) return;
    ++buckets_[found->second.bucket].complete;
    while (sent_ < buckets_.size() && buckets_[sent_].complete == buckets_[sent_].members.size())
      send_next();
  });
  backward_pass();
  refuse_late_gradients();
}

BERTH_OUT_OF_LINE void gradient_reducer::finish() {
  refuse_late_gradients();
  while (sent_ < buckets_.size()) send_next();
  for (bucket& each : buckets_) {
    for (member& one : each.members) one.leaf->gradient = std::exchange(one.in_flight, {});
    each.complete = 0;
  }
  for (auto& entry : waiting_) entry.second.complete = false;
  sent_ = 0;
  mark_reducing(false);
}

BERTH_OUT_OF_LINE void gradient_reducer::fill_buckets(const parameter_list& parameters,
                                                      const std::vector<detail::rank_group>& groups,
                                                      std::size_t bucket_bytes) {
  // A tied parameter counts at its first place in the list, where its gradient is completed.
  std::vector<member> distinct;
  for (const parameter& each : parameters) {
    const auto& leaf = detail::access::of(each).origin;
    if (detail::is_rank_shard(*leaf)) continue;
    if (waiting_.try_emplace(leaf.get()).second) distinct.push_back({each.name(), leaf});
  }
  for (; !distinct.empty(); distinct.pop_back()) {
    const detail::node& leaf = *distinct.back().leaf;
    const auto group = std::find_if(groups.begin(), groups.end(), [&](const auto& each) {
      return each.link != nullptr && &each.link->place() == leaf.place;
    });
    detail::require(group != groups.end(), "gradient_reducer: ", distinct.back().name, " is on ",
                    leaf.place->name(), ", for which no communicator was given");
    const std::size_t bytes = static_cast<std::size_t>(leaf.extents.elements()) * sizeof(float);
    const auto kind = scatters_ && !leaf.part ? detail::collective_kind::reduce_scatter
                                              : detail::collective_kind::all_reduce;
    if (buckets_.empty() || buckets_.back().group.link != group->link ||
        buckets_.back().kind != kind || buckets_.back().bytes + bytes > bucket_bytes)
      buckets_.push_back({*group, kind});
    waiting_[&leaf].bucket = buckets_.size() - 1;
    buckets_.back().bytes += bytes;
    buckets_.back().members.push_back(std::move(distinct.back()));
  }
}

BERTH_OUT_OF_LINE void gradient_reducer::send_next() {
  bucket& next = buckets_[sent_];
  detail::collective call{.kind = next.kind, .deadline = next.group.deadline};
  for (const member& one : next.members) {
    detail::node& leaf = *one.leaf;
    if (!leaf.gradient) leaf.gradient = detail::filled(*leaf.place, dtype::f32, leaf.extents, 0.0F);
    const detail::view data = detail::writable(leaf.gradient, leaf).data.write();
    const detail::i64 count = leaf.extents.elements();
    call.blocks.push_back(next.kind == detail::collective_kind::all_reduce
                              ? detail::collective::block{data.data, data.data, count}
                              : detail::block_in_place(next.kind, data, count, next.group));
  }
  const detail::event done = next.group.link->start(std::move(call));
  for (member& one : next.members) {
    one.in_flight = std::exchange(one.leaf->gradient, {});
    one.in_flight.memory->written_until(done);
  }
  ++sent_;
}

BERTH_OUT_OF_LINE void gradient_reducer::refuse_late_gradients() const {
  for (std::size_t b = 0; b < sent_; ++b) {
    for (const member& one : buckets_[b].members) {
      detail::require(!one.leaf->has_gradient(), "gradient_reducer: a gradient for ", one.name,
                      " arrived after its bucket had left; give overlap only the step's last "
                      "backward pass, and call finish before the next step");
    }
  }
}

}  // namespace berth
