// The functions behind parallel/, with element types and devices erased. Each is defined in the
// impl/ file of the public header that is named above it.
#pragma once

#include <berth/parallel/detail/connection.hpp>
#include <berth/parallel/detail/pass_costs.hpp>
#include <berth/tensor/detail/variable.hpp>

#include <memory>
#include <vector>

namespace berth {

struct pipeline_options;
struct plan_device;

namespace detail {

// communicator.hpp

/// A communicator with its device erased.
struct rank_group {
  connection* link = nullptr;  ///< null for a process that is alone
  double deadline = 0;

  int rank() const { return link != nullptr ? link->rank() : 0; }
  int size() const { return link != nullptr ? link->size() : 1; }

  array run(collective call, const array& x) const;

  /// The result of `forward`, whose gradient goes through `backward`. Either may be left out.
  variable recorded(const std::optional<collective>& forward,
                    const std::optional<collective>& backward, const variable& x) const;

  void barrier(device& place) const;
};

// pipeline.hpp

class pipeline_run;

using erased_value = std::shared_ptr<const void>;

/// With a plain function as its deleter, all types share one instantiation of the shared pointer.
template <class T>
erased_value erase_value(T value) {
  const void* owned = std::make_unique<T>(std::move(value)).release();
  return {owned, +[](const void* erased) { delete static_cast<const T*>(erased); }};
}

/// What a stage has returned.
struct stage_result {
  stage_result() = default;
  [[gnu::noinline]] explicit stage_result(const variable& only) : tensors{only} {}
  stage_result(stage_result&&) noexcept = default;
  stage_result& operator=(stage_result&&) noexcept = default;
  [[gnu::noinline]] ~stage_result() = default;

  std::vector<variable> tensors;
  erased_value whole;  ///< a struct that was returned, or what the next step needs besides
};

/// Plain functions, since `std::function` would cost dozens of instantiations for every stage.
struct erased_stage {
  device& (*place)();
  double cost;
  erased_value stage;
  /// Moves the batch to the stage; null if it needs no move.
  erased_value (*fetch)(const void* batch);
  stage_result (*call)(const void* stage, const stage_result& input, const void* batch);
  /// Takes the place of `cost` where that depends on the batch, which it gets as `call` does.
  pass_costs (*costs_for)(const void* stage, const void* batch) = nullptr;
  std::size_t backward_pieces = 1;  ///< see `step_estimate`
};

/// Out of line, so that typed code stays small.
struct stage_list {
  stage_list() = default;
  [[gnu::noinline]] stage_list(const stage_list&) = default;
  stage_list(const stage_list& earlier, erased_stage last);
  stage_list& operator=(const stage_list&) = default;
  [[gnu::noinline]] ~stage_list() = default;

  /// Each micro-batch's result.
  std::vector<stage_result> run(const std::vector<const void*>& batches,
                                const pipeline_options& options, bool train) const;

  std::vector<erased_stage> stages;
};

/// Added only now: a device that waited for each loss as it came would fall out of step.
array total_of(device& place, const std::vector<stage_result>& losses);

// plan.hpp

std::vector<plan_device> plan_devices_of(const std::vector<device*>& places,
                                         const std::vector<std::size_t>& limits);

}  // namespace detail
}  // namespace berth
