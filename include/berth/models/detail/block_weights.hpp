// The weights of one block as one flat buffer, which can leave the device and come back elsewhere.
#pragma once

#include <berth/models/detail/layer_source.hpp>

#include <set>

namespace berth::detail {

class block_weights {
 public:
  /// One allocation: a tensor, a group's joined matrix, or an array of a quantized matrix.
  struct part {
    std::string name;  ///< of the tensor; for a joined matrix, of its first
    std::shared_ptr<storage> memory;
    std::size_t offset;  ///< in the flat buffer
    bool trained;
  };

  /// Takes what the block has kept of `loaded`. Adapters and buffers are not among those.
  explicit block_weights(const std::vector<loaded_tensor>& loaded) {
    std::set<const storage*> seen;
    for (const loaded_tensor& each : loaded) {
      const auto add = [&](const std::shared_ptr<storage>& memory) {
        if (!memory || memory->borrowed() || !seen.insert(memory.get()).second) return;
        parts_.push_back({each.name, memory, bytes_, each.trained});
        bytes_ += (memory->bytes() + alignment - 1) / alignment * alignment;
      };
      add(each.plain.lock());
      const shared_quantized packed = each.packed.lock();
      if (!packed) continue;
      const bool stack = !packed->matrices.empty();
      if (stack) stacks_.push_back(packed);
      for (const shared_quantized& matrix : stack ? packed->matrices : std::vector{packed}) {
        ++quantized_;
        for (const auto member : quantized_data::arrays()) add(((*matrix).*member).memory);
      }
    }
  }

  const std::vector<part>& parts() const { return parts_; }
  bool empty() const { return parts_.empty(); }
  device& place() const { return parts_.front().memory->owner(); }

  /// The size of the flat buffer.
  std::size_t bytes() const { return bytes_; }

  /// For a dry run, whose quantized matrices have one array each: the most that real ones take.
  std::size_t most_bytes() const {
    return bytes_ + quantized_ * quantized_data::arrays().size() * alignment;
  }

  /// Moves the weights into a new flat buffer, of type u8, and leaves them unbound.
  array take() {
    array flat = allocate(place(), dtype::u8, {bytes_});
    char* to = flat.write_unchecked().as<char>();
    for (const part& each : parts_) {
      place().copy(stream_kind::compute, to + each.offset, place(), each.memory->for_reading(),
                   each.memory->bytes());
    }
    lineage::current().launched();
    unbind();
    return flat;
  }

  /// The layers read `flat` from now on. The compute stream waits for whatever is writing it.
  void bind(const array& flat) {
    flat.read_unchecked();
    for (const part& each : parts_)
      each.memory->restore_in(flat.memory, static_cast<std::size_t>(flat.offset) + each.offset);
    for (const shared_quantized& stack : stacks_) update_descriptors(*stack);
  }

  /// Frees the weights' memory after the work so far. Reading them throws until `bind`.
  void unbind() {
    for (const part& each : parts_) each.memory->evict();
  }

 private:
  static constexpr std::size_t alignment = 256;  // as a GPU's allocations have

  std::vector<part> parts_;
  std::vector<shared_quantized> stacks_;  ///< their descriptors hold addresses, and stay resident
  std::size_t bytes_ = 0, quantized_ = 0;
};

}  // namespace berth::detail
