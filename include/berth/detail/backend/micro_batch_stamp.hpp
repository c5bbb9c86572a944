// Catching a tensor that passes between a pipeline's stages in a captured variable.
#pragma once

#include <berth/base/error.hpp>

namespace berth::detail {

/// The micro-batch whose forward pass a thread is queueing. Memory keeps the one it was made under.
struct micro_batch_stamp {
  u64 run = 0;  ///< 0 outside a pipeline
  std::size_t index = 0;

  BERTH_SHARED static micro_batch_stamp& current() {
    thread_local micro_batch_stamp stamp;
    return stamp;
  }

  /// Earlier stages run ahead, so by the time that a later one reads a shared variable, it holds a
  /// later micro-batch's tensor. An earlier one's may be a cache, and is allowed.
  void check_read() const {
    if (run == 0 || run != current().run || index <= current().index) return;
    fail("pipeline: a stage read a tensor of micro-batch ", index, " while it ran micro-batch ",
         current().index,
         "; return a struct of tensors from the earlier stage, instead of sharing a variable");
  }
};

}  // namespace berth::detail
