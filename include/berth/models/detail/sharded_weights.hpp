// FSDP: each rank keeps a share of a part's weights, and the ranks all-gather them for its passes.
// The layers train the gathered tensors. Their gradients are reduce-scattered to the shards, which
// are the parameters that an optimizer sees.
#pragma once

#include <berth/detail/backend/host_copy.hpp>
#include <berth/io/detail/shared_reading.hpp>
#include <berth/models/detail/streamed_weights.hpp>
#include <berth/parallel/detail/lockstep.hpp>
#include <berth/parallel/detail/rank_shards.hpp>

namespace berth::detail {

/// A rank's share of frozen weights, which are cut as one flat buffer.
inline std::size_t bytes_per_rank(std::size_t bytes, int ranks) {
  return static_cast<std::size_t>(round_up(divide_up(static_cast<i64>(bytes), ranks), 16));
}

class sharded_weights final : public streamed_weights, public collective_weights {
 public:
  /// The weights are all frozen, or all trained and of `type`. With `offload`, a frozen share stays
  /// in host memory. A part that is no block takes no slot of theirs, and leaves after each use.
  sharded_weights(block_weights own, dtype type, bool offload, bool is_block)
      : streamed_weights(std::move(own)), ranks_(ranks_of(weights().place())), is_block_(is_block) {
    if (weights().parts().front().trained)
      cut_trained(type);
    else
      cut_frozen(offload);
    weights().unbind();
  }

  /// Replaces this part's trained tensors by their shards.
  BERTH_LAZY void list_shards(parameter_list& parameters) {
    for (trained_tensor& each : trained_) {
      const auto found = std::ranges::find(parameters, each.memory, [](const parameter& one) {
        return access::of(one).value.memory.get();
      });
      each.whole = access::of(*found).origin;
      each.shard =
          shard_leaf(each.shard.value, slice_for(found->shape(), ranks_.rank(), ranks_.size()));
      *found = access::typed<parameter>(found->name(), each.shard);
    }
  }

  void acquire(pass_direction pass) override {
    require(entered_,
            "decoder: its weights are sharded over the ranks, so it runs only in a pipeline from "
            "make_pipeline, or in a training job");
    streamed_weights::acquire(pass);
  }

  void enter(bool backward, bool reads) override {
    entered_ = true;
    has_gradients_ = has_gradients_ || (backward && !trained_.empty());
    if (!reads) return;
    const auto pass = backward ? pass_direction::backward : pass_direction::forward;
    acquire(pass);
    release(pass);  // they keep their slot until another part needs it
  }

  void leave() override {
    entered_ = false;
    if (!is_block_) drop();
    if (!std::exchange(has_gradients_, false)) return;
    collective call{.kind = collective_kind::reduce_scatter, .deadline = ranks_.deadline};
    for (trained_tensor& each : trained_) {
      node& whole = *each.whole;
      if (!whole.gradient) whole.gradient = filled(*whole.place, dtype::f32, whole.extents, 0.0F);
      each.sent = as_dense(std::exchange(whole.gradient, {}));
      each.sum = allocate(*whole.place, dtype::f32, each.shard.value.extents);
    }
    for (const trained_tensor& each : trained_) {
      call.blocks.push_back(
          shard_block(each.sent.read().data, each.sum.write().data, each.elements, ranks_.size()));
    }
    const event done = ranks_.link->start(std::move(call));
    for (const trained_tensor& each : trained_) {
      each.sent.memory->read_until(done);
      each.sum.memory->written_until(done);
    }
  }

  void settle() override {
    for (trained_tensor& each : trained_) {
      if (!each.sum) continue;
      each.sum.read_unchecked();
      each.sent = {};
      pending_gradients unused;
      add_pending(unused, each.shard.origin, std::exchange(each.sum, {}));
    }
  }

  void discard() override { drop(); }

 private:
  struct trained_tensor {
    const storage* memory;  ///< of the gathered tensor
    std::size_t offset;     ///< in the flat buffer
    i64 elements;
    variable shard;
    std::shared_ptr<node> whole{};
    array sent{}, sum{};  ///< during a reduce-scatter
  };

  static void copy_bytes(const array& to, std::size_t at, storage& from, std::size_t first,
                         std::size_t bytes) {
    if (bytes == 0) return;
    to.place().copy(stream_kind::compute, to.write_unchecked().as<char>() + at, to.place(),
                    static_cast<const char*>(from.for_reading()) + first, bytes);
    lineage::current().launched();
  }

  BERTH_LAZY void cut_trained(dtype type) {
    for (const block_weights::part& each : weights().parts()) {
      require(each.trained, "decoder: ", each.name, " is frozen among trained weights");
      const i64 elements = static_cast<i64>(each.memory->bytes()) / size_of(type);
      const region own = slice_for({elements}, ranks_.rank(), ranks_.size());
      const array shard = allocate(weights().place(), type, {own.count});
      copy_bytes(shard, 0, *each.memory, static_cast<std::size_t>(own.first * size_of(type)),
                 shard.bytes());
      trained_.push_back({each.memory.get(), each.offset, elements, shard});
    }
  }

  BERTH_LAZY void cut_frozen(bool offload) {
    const std::size_t bytes = bytes_per_rank(weights().bytes(), ranks_.size());
    const std::size_t first = bytes * static_cast<std::size_t>(ranks_.rank());
    share_ = allocate(weights().place(), dtype::u8, {bytes});
    for (const block_weights::part& each : weights().parts()) {
      require(!each.trained, "decoder: ", each.name, " is trained among frozen weights");
      const std::size_t from = std::max(first, each.offset);
      const std::size_t end = std::min(first + bytes, each.offset + each.memory->bytes());
      if (from < end)
        copy_bytes(share_, from - first, *each.memory, from - each.offset, end - from);
    }
    if (offload) host_.emplace(std::exchange(share_, {}));
  }

  array fetch() override {
    device& place = weights().place();
    const auto bytes = static_cast<i64>(bytes_per_rank(weights().bytes(), ranks_.size()));
    array flat = allocate(place, dtype::u8, {bytes * ranks_.size()});
    char* to = flat.write_unchecked().as<char>();
    collective call{
        .kind = collective_kind::all_gather, .type = dtype::u8, .deadline = ranks_.deadline};
    if (host_) {
      char* own = to + bytes * ranks_.rank();
      place.wait(stream_kind::collective, host_->fetch_to(own));
      call.blocks.push_back({own, to, bytes});
    }
    if (share_) call.blocks.push_back({share_.read().data, to, bytes});
    for (const trained_tensor& each : trained_) {
      call.type = each.shard.value.type;
      call.blocks.push_back(shard_block(each.shard.value.read().data, to + each.offset,
                                        each.elements, ranks_.size()));
    }
    const event done = ranks_.link->start(std::move(call));
    flat.memory->written_until(done);
    if (share_) share_.memory->read_until(done);
    for (const trained_tensor& each : trained_) each.shard.value.memory->read_until(done);
    return flat;
  }

  rank_group ranks_;
  bool is_block_, entered_ = false, has_gradients_ = false;
  // One of these three holds this rank's share.
  array share_;
  std::optional<host_copy> host_;
  std::vector<trained_tensor> trained_;
};

/// Shards the parts of a model as they are loaded. Meanwhile each rank reads only its share of a
/// tensor from the files, and gets the rest from the others.
class weight_sharder {
 public:
  /// It does nothing without `shard_weights`, or with a single rank.
  weight_sharder(const decoder_options& options, dtype type, device& first)
      : ranks_(options.shard_weights ? ranks_of(first) : rank_group{}),
        type_(type),
        offload_(options.offload.weights),
        reading_{&first,
                 [ranks = ranks_](i64 elements) {
                   return slice_for({elements}, ranks.rank(), ranks.size());
                 },
                 [](const array& x) { gather_in_place({&x, 1}); }},
        scope_(shared_reading::current(), active() ? &reading_ : nullptr) {}

  bool active() const { return ranks_.size() > 1; }

  BERTH_LAZY std::shared_ptr<sharded_weights> block(block_weights own, bool is_block = true) {
    return parts.emplace_back(
        std::make_shared<sharded_weights>(std::move(own), type_, offload_, is_block));
  }

  /// Shards a part that is no block, and adds it to the weights of its stage.
  BERTH_LAZY void add(std::vector<stage_weights>& stage, const std::vector<loaded_tensor>& loaded,
                      bool read_in_backward) {
    block_weights own(loaded);
    if (!active() || own.empty()) return;
    const auto part = block(std::move(own), false);
    streamed_weights::link({part});
    stage.push_back({part, read_in_backward});
  }

  std::vector<std::shared_ptr<sharded_weights>> parts;

 private:
  rank_group ranks_;
  dtype type_;
  bool offload_;
  shared_reading reading_;
  scoped_value<const shared_reading*> scope_;
};

/// Keeps all of a model's weights gathered until the end of the scope. That serves generation,
/// where each rank runs another number of passes. Collective.
class gathered_model {
 public:
  BERTH_LAZY explicit gathered_model(const std::vector<std::shared_ptr<sharded_weights>>& parts) {
    const recording_scope off(false);
    for (const auto& each : parts) {
      each->enter(false, false);
      each->acquire(pass_direction::forward);
      held_.push_back(each);
    }
  }
  gathered_model(const gathered_model&) = delete;
  gathered_model& operator=(const gathered_model&) = delete;

  ~gathered_model() {
    try {
      for (const auto& each : held_) {
        each->release(pass_direction::forward);
        each->leave();
        each->discard();
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch): a failed device reports at its next wait
    }
  }

 private:
  std::vector<std::shared_ptr<sharded_weights>> held_;
};

}  // namespace berth::detail
