// A frozen teacher's forward passes, which are queued a batch ahead of the student's.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/train/task.hpp>

#include <deque>

namespace berth::detail {

class teacher_passes {
 public:
  /// A pass takes whole sequences: as many as fit in `bounds.tokens`.
  teacher_passes(std::shared_ptr<const decoder_core> model, std::vector<stage_site> sites,
                 attention_bounds bounds)
      : model_(std::move(model)), sites_(std::move(sites)), bounds_(bounds) {}

  /// Notes the batch, and queues nothing yet.
  void announce(const task_batch& batch) {
    ahead(batch) = {batch.rows.dropout_seeds,
                    {batch.micro_batches.begin(), batch.micro_batches.end()}};
  }

  /// Queues the next micro-batch of the announced batch of this kind, if any is left. A whole batch
  /// at once could fill the GPU's launch queue, and keep the host from the student's work.
  void advance(bool training) {
    pending_batch& batch = ahead_[training ? 1 : 0];
    if (batch.waiting.empty()) return;
    // Nothing of the student's pass applies to the teacher, such as its routers' statistics.
    const scoped_value context(pass_context::current(), pass_context{.attention = bounds_});
    const recording_scope off(false);
    std::vector<array>& pieces = batch.hidden.emplace_back();
    for (std::span<const token_row> rest = batch.waiting.front().rows; !rest.empty();) {
      std::size_t count = 1;
      for (i64 tokens = std::ssize(rest[0].ids); count < rest.size(); ++count) {
        tokens += std::ssize(rest[count].ids);
        if (tokens > bounds_.tokens) break;
      }
      const any_tokens packed = [&] {
        const erased_device_scope scope(sites_[0].place());
        return pack_rows<erased_device>(rest.first(count));
      }();
      pieces.push_back(model_->hidden_states(sites_, &packed).value);
      rest = rest.subspan(count);
    }
    batch.waiting.pop_front();
  }

  /// Each micro-batch's hidden states, on `place`. They cross only now, since an earlier copy would
  /// hold up that device's other copies until the teacher is done.
  std::vector<array> take(const task_batch& batch, device& place) {
    if (ahead(batch).seeds != batch.rows.dropout_seeds) announce(batch);
    while (!ahead(batch).waiting.empty()) advance(batch.training);
    std::vector<array> all;
    for (const std::vector<array>& pieces : std::exchange(ahead(batch), {}).hidden) {
      const i64 tokens = batch.micro_batches[all.size()].tokens();
      all.push_back(allocate(place, pieces.at(0).type, {tokens, pieces[0].extents[1]}));
      for (i64 first = 0; const array& each : pieces) {
        copy_into(sliced(all.back(), 0, first, each.extents[0]), each);
        first += each.extents[0];
      }
    }
    return all;
  }

 private:
  struct pending_batch {
    std::vector<u64> seeds{};  ///< they identify the batch, as each is a position in the run
    std::deque<batch_rows> waiting{};
    std::vector<std::vector<array>> hidden{};  ///< of each pass of the micro-batches so far
  };

  pending_batch& ahead(const task_batch& batch) { return ahead_[batch.training ? 1 : 0]; }

  std::shared_ptr<const decoder_core> model_;
  std::vector<stage_site> sites_;
  attention_bounds bounds_;
  std::array<pending_batch, 2> ahead_;  ///< for evaluation, and for training
};

}  // namespace berth::detail
