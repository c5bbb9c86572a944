// How a kernel reports bad input without the host waiting for it.
#pragma once

#include <berth/base/error.hpp>

#include <string>

namespace berth::detail {

enum class problem : std::uint8_t {
  label_outside,
  id_outside,
  index_outside,
  too_many_counted,
  no_items,
  shards_differ,
  scaled_after_accumulating
};

/// The record of one `queued_check`, in memory that both host and device can reach. The first fault
/// stays until the host has waited for it. Only one thread of one kernel writes at a time.
struct fault {
  const char* operation = nullptr;  ///< a host string, never read by kernels
  problem what{};
  i64 values[3] = {};
  int raised = 0;

  BERTH_HOST_DEVICE void raise(const char* in, problem which, i64 first = 0, i64 second = 0,
                               i64 third = 0) {
#ifdef __CUDA_ARCH__
    if (*static_cast<volatile int*>(&raised) != 0) return;
#else
    if (__atomic_load_n(&raised, __ATOMIC_ACQUIRE) != 0) return;
#endif
    operation = in;
    what = which;
    values[0] = first;
    values[1] = second;
    values[2] = third;
#ifdef __CUDA_ARCH__
    __threadfence_system();
    *static_cast<volatile int*>(&raised) = 1;
#else
    __atomic_store_n(&raised, 1, __ATOMIC_RELEASE);
#endif
  }

  bool is_raised() const { return __atomic_load_n(&raised, __ATOMIC_ACQUIRE) != 0; }

  /// Empty unless it is raised.
  std::string message() const { return is_raised() ? text(operation, ": ", description()) : ""; }

  std::string description() const {
    const auto& [first, second, third] = values;
    switch (what) {
      case problem::label_outside:
        return text("label ", first, " at row ", second, " is outside the vocabulary of ", third);
      case problem::id_outside:
        return text("token id ", first, " at position ", second, " is outside the vocabulary of ",
                    third);
      case problem::index_outside:
        return text("index ", first, " at position ", second, " must be at least 0 and below ",
                    third);
      case problem::too_many_counted:
        return text("counted_rows is ", first, ", but ", second, " labels count");
      case problem::no_items: return text("n_items is ", first, ", but ", second, " labels count");
      case problem::shards_differ:
        return text(
            "rank ", second,
            " has other sizes for the vocabulary's shards; unless all shards are equal, give "
            "every rank the same vocabulary_shards::sizes");
      default:
        return "with accumulate_into_grad the loss must not be scaled before backward; use n_items "
               "or loss_scale";
    }
  }
};

}  // namespace berth::detail
